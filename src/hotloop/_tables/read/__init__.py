"""Tables from text, workbooks, Parquet and DataFrames, and what their cells mean."""

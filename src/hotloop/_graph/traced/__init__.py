"""The model's graph: what tracing records, with NumPy's shapes and meanings, and no layout."""

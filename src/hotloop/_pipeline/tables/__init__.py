"""Between a table and the arrays of a model."""

"""Derivatives by a tensor, row by row. They are nodes like any other, so they nest and train."""

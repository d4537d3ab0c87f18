"""The default recipes, and their networks."""

"""The default recipe: many small networks, trained in folds, and the best as one model."""

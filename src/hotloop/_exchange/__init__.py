"""Layers and weights in other libraries' terms. Each module imports its library."""

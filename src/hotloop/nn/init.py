"""Initial weights. An `init` is any function of a shape and a NumPy generator.

A model file keeps the two here, so a model that was loaded can be seeded anew. Their values are
float32, so that every precision starts alike.
"""

from hotloop.nn._inits import Normal, Uniform

__all__ = ["Normal", "Uniform"]

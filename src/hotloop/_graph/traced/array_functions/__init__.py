"""NumPy's functions on arrays, on nodes. Their parameters have NumPy's names."""

from hotloop._graph.traced.array_functions import contractions, elementwise, reductions, shapes

ARRAY_FUNCTIONS = (
    elementwise.FUNCTIONS | shapes.FUNCTIONS | reductions.FUNCTIONS | contractions.FUNCTIONS
)

"""What every estimator does to an array before scikit-learn's checks, or after them."""

import math
from collections.abc import Iterator
from typing import Any

from scipy import sparse
from sklearn.utils import gen_batches

from hotloop._backends.memory import require_host_memory
from hotloop._foreign_arrays import as_numpy, require_unmasked, resolved

_DENSE_VALUES_AT_ONCE = 1 << 24


def unmasked(name: str, values: Any) -> Any:
    """scikit-learn's checks drop a mask, and fail on a tensor with the negative bit."""
    require_unmasked(name, values)
    if hasattr(values, "__array__") and not hasattr(values, "columns"):  # a frame has no mask
        as_numpy(name, values)
    return resolved(values)


def as_dense(x: Any) -> Any:
    if not sparse.issparse(x):
        return x
    require_host_memory(math.prod(x.shape) * x.dtype.itemsize, "the sparse X as a dense array")
    return x.toarray(order="C")


def dense_blocks(x: Any) -> Iterator[Any]:
    """Of rows, so that a sparse X need not fit in memory as a whole."""
    for rows in gen_batches(x.shape[0], max(1, _DENSE_VALUES_AT_ONCE // x.shape[1])):
        yield as_dense(x[rows])

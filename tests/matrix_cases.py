"""Arrays for the property tests of `Matrix` and `hl.ops`: empty, thin, prime-sized and strided."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hotloop as hl

SIZES = st.sampled_from([3, 1, 0, 2, 7, 16, 17, 31, 64, 67, 131])
DTYPES = st.sampled_from([np.float32, np.float64])
STRIDINGS = st.sampled_from(["plain", "transposed", "inner", "stepped", "reversed", "shifted"])


def examples(count):
    """Like given(st.data()). All the examples share the test's device."""
    quiet = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return lambda test: settings(max_examples=count, suppress_health_check=quiet)(
        given(data=st.data())(test)
    )


def draw_shape(data, fewest=0):
    count = data.draw(st.sampled_from([n for n in (2, 1, 3, 4, 0) if n >= fewest]))
    sizes = SIZES if count <= 2 else st.sampled_from([3, 1, 0, 2, 5, 19])
    return tuple(data.draw(sizes) for _ in range(count))


def draw_array(data, shape, dtype):
    generator = np.random.default_rng(data.draw(st.integers(0, 1000)))
    return generator.normal(size=shape).astype(dtype)


def draw_matrix(data, array, device):
    """The array's values as a view of some larger matrix, whose other values are NaN."""
    striding = data.draw(STRIDINGS) if array.ndim else "plain"
    if striding in ("plain", "transposed"):
        return hl.Matrix(array, device) if striding == "plain" else hl.Matrix(array.T, device).T
    if striding == "shifted":  # contiguous, and aligned for no vector
        flat = np.concatenate([[np.nan], array.ravel()], dtype=array.dtype)
        return hl.Matrix(flat, device)[1:].reshape(array.shape)
    margin, each = {
        "inner": (2, slice(1, -1)),
        "stepped": (None, slice(None, None, 2)),
        "reversed": (0, slice(None, None, -1)),
    }[striding]
    sizes = [2 * size if margin is None else size + margin for size in array.shape]
    whole, index = np.full(sizes, np.nan, array.dtype), (each,) * array.ndim
    whole[index] = array
    return hl.Matrix(whole, device)[index]


def assert_values(actual, expected, dtype, terms=1):
    """Each value is a sum of so many terms, of about 1."""
    actual = actual.numpy() if isinstance(actual, hl.Matrix) else actual
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * terms)


def assert_exact(actual, expected):
    actual = actual.numpy() if isinstance(actual, hl.Matrix) else actual
    np.testing.assert_array_equal(actual, expected, strict=True)

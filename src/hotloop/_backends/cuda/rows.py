"""How tensors and parameters lie in memory: as common.cuh's `Rows`."""

from hotloop._backends.layout import Arrangement
from hotloop._backends.memory import round_up
from hotloop._graph.values import Form, Parameter, Tensor


def stride(width: int) -> int:
    """`Rows::kStride`."""
    return round_up(width, 8)


def flat_width(tensor: Tensor) -> int:
    """With a row's pixels side by side, as a dense layer sees them."""
    return tensor.width if tensor.pixels == 1 else tensor.pixels * stride(tensor.width)


def arrange(parameter: Parameter) -> Arrangement:
    """A weight or a table has a row for each output, and a vector is one row."""
    if parameter.form is Form.VECTOR:
        return stride(parameter.size), 1, 1, 1
    channels = stride(parameter.channels)
    if _is_narrow_filter(parameter):
        channels = round_up(parameter.channels, 2)
    return parameter.outputs, stride(parameter.taps * channels), 1, channels


def stored_width(parameter: Parameter) -> int:
    """Its `Rows::kWidth`."""
    if parameter.form is Form.VECTOR:
        return parameter.size
    is_plain = parameter.taps == 1 and not _is_narrow_filter(parameter)
    return parameter.channels if is_plain else arrange(parameter)[1]


def has_whole_pieces(weight: Parameter) -> bool:
    """Whether each tap's channels can be copied 16 bytes at a time."""
    return not _is_narrow_filter(weight)


def _is_narrow_filter(parameter: Parameter) -> bool:
    """See `Windows` in convolution.cuh. A matmul may read a weight of two axes, so that is none."""
    return len(parameter.shape) > 2 and parameter.channels <= 4

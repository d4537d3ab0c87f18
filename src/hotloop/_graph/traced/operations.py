"""The closed set of operations that a model is made of, and the shapes that they take and give.

A model file names them and their fields, so each keeps its meaning for good.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import grid as grids
from hotloop._graph.primitives import PRIMITIVES
from hotloop._graph.traced import geometry
from hotloop._graph.traced.nodes import MOST_FEATURES, Node, Operation, Shape, ShapeError, text
from hotloop._graph.traced.operands import require_count, size_of_axis, stored_shape
from hotloop._graph.values import FrozenArray
from hotloop._graph.window import Window, pair, slide

UNLABELLED = -1


@dataclass(frozen=True)
class Input(Operation):
    index: int
    shape: Shape

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 0)
        return self.shape


@dataclass(frozen=True)
class Weight(Operation):
    name: str
    shape: tuple[int, ...]
    is_stored = True

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 0)
        if None in self.shape:
            raise InputError("a weight has no batch")
        return self.shape


@dataclass(frozen=True)
class Constant(Operation):
    values: FrozenArray  # float64
    is_stored = True

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 0)
        return self.values.array.shape


@dataclass(frozen=True)
class BatchSize(Operation):
    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 0)
        return ()


@dataclass(frozen=True)
class Sample(Operation):
    """Uniform in (0, 1); or 0 with `zero_probability`, and else 1.

    An operand's values are not read. It says what the sample will meet, and so how to store it.
    """

    shape: Shape
    zero_probability: float | None = None

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 0, 1)
        if self.zero_probability is not None:
            checks.number("a probability", self.zero_probability, 0, 1)
        if any(like.shape != self.shape for like in operands):
            raise ShapeError("a sample has the shape of its operand")
        return self.shape


@dataclass(frozen=True)
class Map(Operation):
    """A primitive, for each element of operands that are broadcast together."""

    primitive: str

    def result_shape(self, *operands: Node) -> Shape:
        name = checks.choice("a primitive", self.primitive, PRIMITIVES)
        require_count(self, operands, PRIMITIVES[name].arity)
        if name == "leaky_relu":
            slope = operands[1].operation
            if not isinstance(slope, Constant) or not (slope.values.array >= 0).all():
                raise InputError("leaky_relu's slope must be a constant of at least 0")
        return broadcast_shapes(*(operand.shape for operand in operands))


@dataclass(frozen=True)
class Broadcast(Operation):
    shape: Shape

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        if broadcast_shapes(operands[0].shape, self.shape) != self.shape:
            raise ShapeError(f"{text(operands[0].shape)} does not broadcast to {text(self.shape)}")
        return self.shape


@dataclass(frozen=True)
class Reshape(Operation):
    shape: Shape

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        (x,) = operands
        if x.has_batch != (None in self.shape) or x.size != math.prod(n or 1 for n in self.shape):
            rule = "; the batch stays the first axis, by itself" * x.has_batch
            raise ShapeError(f"{text(x.shape)} cannot be reshaped to {text(self.shape)}{rule}")
        return self.shape


@dataclass(frozen=True)
class Transpose(Operation):
    axes: tuple[int, ...]

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        (x,) = operands
        if sorted(self.axes) != list(range(len(x.shape))):
            raise ShapeError(f"{self.axes} is no order of the axes of {text(x.shape)}")
        return tuple(x.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Slice(Operation):
    """The positions `indices` along one axis."""

    axis: int
    indices: range | tuple[int, ...]

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        shape, indices = operands[0].shape, self.indices
        size = size_of_axis(shape, self.axis, "sliced")
        for index in (*indices[:1], *indices[-1:]) if isinstance(indices, range) else indices:
            if not 0 <= index < size:
                raise ShapeError(f"index {index} is outside axis {self.axis} of {text(shape)}")
        return (*shape[: self.axis], len(indices), *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Concat(Operation):
    axis: int

    def result_shape(self, *operands: Node) -> Shape:
        shapes, axis = [operand.shape for operand in operands], self.axis
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) != 1:
            listed = " and ".join(map(text, shapes)) or "nothing"
            raise ShapeError(f"{listed} cannot be joined along axis {axis}")
        size = sum(size_of_axis(shape, axis, "joined along") for shape in shapes)
        return (*shapes[0][:axis], size, *shapes[0][axis + 1 :])


@dataclass(frozen=True)
class Reduce(Operation):
    """The axes stay, with size 1. Equal maxima share the gradient."""

    kind: str
    axes: tuple[int, ...]

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        shape = operands[0].shape
        checks.choice("a reduction", self.kind, ("sum", "mean", "max"))
        if not self.axes or list(self.axes) != [a for a in range(len(shape)) if a in self.axes]:
            raise ShapeError(f"{self.axes} are not distinct axes of {text(shape)}, in order")
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Dense(Operation):
    """x @ weight.T + bias, along x's last axis; or x @ weight, unless `transposes`."""

    transposes: bool = True

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2, 2 + self.transposes)
        x, weight, *bias = operands
        units, features = stored_shape(weight, 2)[:: 1 if self.transposes else -1]
        if x.shape[-1:] != (features,):
            raise ShapeError(f"the weight takes {features} features, not shape {text(x.shape)}")
        if max(units, features) > MOST_FEATURES:
            raise InputError(f"a weight of {weight.shape} has a side over {MOST_FEATURES:,}")
        if any(stored_shape(each, 1) != (units,) for each in bias):
            raise ShapeError(f"the bias needs shape ({units},), not {bias[0].shape}")
        return (*x.shape[:-1], units)


@dataclass(frozen=True)
class Convolution(Operation):
    """Of (rows, C, H, W), by a weight of (channels, C / groups, height, width).

    With a weight of three axes it takes (rows, C, L), as an image of height 1.
    """

    stride: tuple[int, int]
    padding: tuple[int, int] | str
    dilation: tuple[int, int]
    groups: int = 1

    def window(self, x: Node, weight: Node) -> Window:
        return geometry.convolution_window(x, weight, self.stride, self.padding, self.dilation)

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2)
        x, weight = operands
        channels, *taps = stored_shape(weight, 3 if len(weight.shape) == 3 else 4)
        window = self.window(x, weight)
        geometry.check_filters(weight, self.groups)
        if x.shape[1] != (wanted := taps[0] * self.groups):
            raise ShapeError(f"the weight takes {wanted} channels, not shape {text(x.shape)}")
        shape = geometry.windows_of(x, channels, window)
        return shape if len(x.shape) == 4 else (*shape[:2], shape[3])


@dataclass(frozen=True)
class TransposedConvolution(Operation):
    """The gradient of a `Convolution` by its input. The weight is (C, channels / groups, h, w)."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    output_padding: tuple[int, int]
    groups: int = 1

    def window(self, x: Node, weight: Node) -> Window:
        """That convolution's, which has an output for each pixel of `x`."""
        options = self.stride, self.padding, self.dilation, self.output_padding
        return geometry.transposed_window(x, weight, *options)

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2)
        x, weight = operands
        wanted, channels, *_ = stored_shape(weight, 4)
        window = self.window(x, weight)
        geometry.check_filters(weight, self.groups)
        if x.shape[1] != wanted:
            raise ShapeError(f"the weight takes {wanted} channels, not shape {text(x.shape)}")
        return geometry.image_shape(x, channels * self.groups, window.y.size, window.x.size)


@dataclass(frozen=True)
class Resize(Operation):
    """An image in another `size`, as by PyTorch's `interpolate`."""

    size: tuple[int, int]
    mode: str
    align_corners: bool = False

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        return geometry.resized_shape(operands[0], self.size, self.mode, self.align_corners)


@dataclass(frozen=True)
class Pool(Operation):
    kind: str
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    counts_padding: bool = True

    def window(self, x: Node) -> Window:
        return slide(
            geometry.image_size(x), self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        )

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        checks.choice("a pooling", self.kind, ("max", "mean"))
        padding = pair("padding", self.padding, low=0)
        if any(2 * margin > size for margin, size in zip(padding, self.kernel_size, strict=True)):
            raise InputError(f"padding {padding} is over half the kernel_size {self.kernel_size}")
        (x,) = operands
        window = self.window(x)
        return geometry.windows_of(x, x.sizes[-3], window)


@dataclass(frozen=True)
class BatchNorm(Operation):
    """Of (x, weight, bias, running mean, running variance), along axis 1.

    It is an operation of its own since it writes to the model, unless it is frozen, and since it
    takes the mean and the variance in one pass.
    """

    eps: float
    momentum: float
    training: bool

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 5)
        x, *vectors = operands
        # Float32 must not round it to zero, or a constant feature would give 0 / 0.
        checks.number("eps", self.eps, low=1e-30)
        checks.number("momentum", self.momentum, 0, 1)
        if len(x.shape) < 2 or any(vector.shape != x.shape[1:2] for vector in vectors):
            raise ShapeError(f"its vectors need a value for each of axis 1 of {text(x.shape)}")
        mean, variance = (vector.operation for vector in vectors[2:])
        if not (isinstance(mean, Weight) and isinstance(variance, Weight)) or mean == variance:
            raise InputError("its running statistics must be two parameters that are not trainable")
        return x.shape

    @staticmethod
    def is_frozen(node: Node, frozen: Container[str]) -> bool:
        """Then it normalises by its running statistics in training too, and leaves them alone."""
        weight, bias, mean, _ = (
            isinstance(each.operation, Weight) and each.operation.name in frozen
            for each in node.operands[1:]
        )
        return mean or (weight and bias)


@dataclass(frozen=True)
class Index(Operation):
    """Its operand, which must be whole numbers from 0 to count - 1."""

    count: int

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        checks.integer("the count", self.count, high=MOST_FEATURES)
        return operands[0].shape


@dataclass(frozen=True)
class Lookup(Operation):
    """table[ids]"""

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2)
        table, ids = operands
        count, width = stored_shape(table, 2)
        if ids.operation != Index(count):
            raise InputError("a look-up's ids must be checked against its table")
        return (*ids.shape, width)


@dataclass(frozen=True)
class HashGrid(Operation):
    """Of points along x's last axis, and a table. The fields are as a `Grid`'s."""

    scales: tuple[float, ...]
    table_size: int
    smoothstep: bool
    orders: tuple[int, ...]

    def grid(self, features: int) -> grids.Grid:
        if not 1 <= len(self.orders) <= grids.MOST_DIMENSIONS:
            raise ShapeError(f"it takes points of 1 to 4 coordinates, not {len(self.orders)}")
        checks.integer("the number of levels", len(self.scales), high=grids.MOST_LEVELS)
        for scale in self.scales:
            if float(np.float32(checks.number("a scale", scale, 0, grids.MOST_SCALE))) != scale:
                raise InputError(f"a level's scale is a float32, which {scale} is not")
        checks.integer("table_size", self.table_size, high=grids.MOST_TABLE_VALUES)
        grid = grids.Grid(self.scales, self.table_size, features, self.smoothstep, self.orders)
        for order in self.orders:
            checks.integer("a derivative's order", order, 0, grid.highest_order)
        if (values := grid.entries * features) > grids.MOST_TABLE_VALUES:
            raise InputError(
                f"its table would have {values:,} values, and the limit is 2^30; lower table_size"
            )
        return grid

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2)
        x, table = operands
        entries, features = stored_shape(table, 2)
        grid = self.grid(features)
        if x.shape[-1:] != (grid.dimensions,):
            raise ShapeError(f"it takes {grid.dimensions} coordinates, not shape {text(x.shape)}")
        if entries != grid.entries:
            raise ShapeError(f"its levels have {grid.entries:,} entries, and its table {entries:,}")
        return (*x.shape[:-1], grid.width)


def grid_of(node: Node) -> grids.Grid:
    assert isinstance(node.operation, HashGrid)
    return node.operation.grid(node.operands[1].sizes[1])


@dataclass(frozen=True)
class Softmax(Operation):
    """Along the last axis. It has a name so that a cross-entropy can start from its operand."""

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 1)
        size_of_axis(operands[0].shape, len(operands[0].shape) - 1, "a softmax's axis")
        return operands[0].shape


@dataclass(frozen=True)
class CrossEntropy(Operation):
    """For each label, of (logits, labels) and perhaps constant class weights.

    The classes are axis 1 of the logits. The labels have all the other axes. If it
    `has_unlabelled` ones, those are UNLABELLED, and have no loss and no part in the accuracy.
    """

    smoothing: float
    has_unlabelled: bool = False

    def result_shape(self, *operands: Node) -> Shape:
        require_count(self, operands, 2, 3)
        logits, labels, *weights = operands
        checks.number("label_smoothing", self.smoothing, 0, 1)
        if len(logits.shape) < 2 or logits.shape[1] == 1:
            raise ShapeError(
                "cross_entropy needs one output for each of at least 2 classes, but the model's "
                f"output has shape {logits.shape[1:]}; for one output use binary_cross_entropy"
            )
        if logits.shape[2:]:
            _require_logits_on_axis_1(logits)
        if labels.shape != (wanted := (logits.shape[0], *logits.shape[2:])):
            rule = f"labels of shape {text(wanted)}" if wanted[1:] else "one label a row"
            raise ShapeError(f"cross_entropy takes {rule}, not shape {text(labels.shape)}")
        for each in weights:
            if not isinstance(each.operation, Constant) or each.shape != logits.shape[1:2]:
                raise InputError(
                    f"there are {each.size} class_weights, "
                    f"but the model has {logits.shape[1]} outputs"
                )
        return labels.shape


def _require_logits_on_axis_1(logits: Node) -> None:
    rule = f"cross_entropy takes the logits of the classes on axis 1 of {text(logits.shape)}"
    if isinstance(logits.operation, Dense):
        raise InputError(
            f"{rule}, and a Dense layer's units are the last axis; move them there, as "
            "x.transpose(0, 2, 1) does"
        )
    # `Softmax` is along the last axis. One along axis 1 is these steps, as is one written by hand.
    steps = [node.operation for node in (logits, *logits.operands)]
    if steps[0] == Softmax() or steps == [Map("divide"), Map("exp"), Reduce("sum", (1,))]:
        raise InputError(f"{rule}, not a Softmax of them; leave it out, and use predict_proba")


# They multiply their first operand by their second, which is stored.
Matmul = Dense | Convolution | TransposedConvolution
# They slide over an image, or resize it.
OnImages = Convolution | TransposedConvolution | Pool | Resize
OPERATIONS: dict[str, type[Operation]] = {
    kind.__name__: kind for kind in Operation.__subclasses__()
}


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int | None] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        result.insert(0, next((size for size in sizes if size != 1), 1))
        if any(size not in (1, result[0]) for size in sizes) or None in result[1:]:
            ranks = {len(shape) for shape in shapes if None in shape}
            hint = "; keep the batch first in each, with [:, None] or keepdims=True" * (
                len(ranks) > 1
            )
            listed = " and ".join(text(shape) for shape in shapes if shape)
            raise ShapeError(f"shapes {listed} do not broadcast together{hint}")
    return tuple(result)

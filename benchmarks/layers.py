"""A network's description, from which each library builds its own.

These are not hotloop's layers, since importing those would count towards a peer's memory.
Shapes leave out the batch, and images are (channels, height, width).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

Shape = tuple[int, ...]
ACTIVATIONS = ("tanh", "sigmoid", "silu", "gelu", "softplus", "snake")


@dataclass(frozen=True)
class Dense:
    units: int
    bias: bool = True


@dataclass(frozen=True)
class Conv:
    channels: int
    kernel: int
    stride: int = 1
    padding: int = 0
    bias: bool = True
    groups: int = 1
    frozen: bool = False


@dataclass(frozen=True)
class UpConv:
    """A transposed convolution whose kernel and stride are 2."""

    channels: int


@dataclass(frozen=True)
class MaxPool:
    kernel: int
    stride: int
    padding: int = 0


@dataclass(frozen=True)
class AvgPool:
    kernel: int
    stride: int


@dataclass(frozen=True)
class GlobalAvgPool:
    pass


@dataclass(frozen=True)
class BatchNorm:
    """With PyTorch's defaults."""

    scale: bool = True


@dataclass(frozen=True)
class GroupNorm:
    groups: int


@dataclass(frozen=True)
class LayerNorm:
    """Of flat rows, with PyTorch's defaults."""


@dataclass(frozen=True)
class Activation:
    """One of `ACTIVATIONS`. "snake" is x + sin(x)^2, written as a user would in each library."""

    name: str


@dataclass(frozen=True)
class ReLU:
    pass


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Dropout:
    p: float


@dataclass(frozen=True)
class Residual:
    body: "Layers"
    shortcut: "Layers" = ()


@dataclass(frozen=True)
class Skip:
    """The channels of its input, and then those of its body's result."""

    body: "Layers"


Layer = (
    Dense
    | Conv
    | UpConv
    | MaxPool
    | AvgPool
    | GlobalAvgPool
    | BatchNorm
    | GroupNorm
    | LayerNorm
    | Activation
    | ReLU
    | Flatten
    | Dropout
    | Residual
    | Skip
)
Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Placed:
    """A layer in its network. Names and weights' shapes are those of PyTorch's `state_dict`."""

    name: str
    layer: Layer
    input_shape: Shape

    @property
    def output_shape(self) -> Shape:
        channels, *sides = self.input_shape
        match self.layer:
            case Dense(units):
                return (units,)
            case Conv(channels, kernel, stride, padding):
                return channels, *((side + 2 * padding - kernel) // stride + 1 for side in sides)
            case MaxPool(kernel, stride, padding):
                return channels, *((side + 2 * padding - kernel) // stride + 1 for side in sides)
            case AvgPool(kernel, stride):
                return channels, *((side - kernel) // stride + 1 for side in sides)
            case UpConv(channels):
                return channels, *(2 * side for side in sides)
            case Skip():
                return channels + self.branches[0][-1].output_shape[0], *sides
            case GlobalAvgPool():
                return (channels,)
            case Flatten():
                return (math.prod(self.input_shape),)
            case Residual():
                return self.branches[0][-1].output_shape
            case BatchNorm() | GroupNorm() | LayerNorm() | Activation() | ReLU() | Dropout():
                return self.input_shape

    @property
    def branches(self) -> "list[list[Placed]]":
        """A residual block's body and shortcut, or a skip's body. Other layers have none."""
        if isinstance(self.layer, Skip):
            return [place(self.layer.body, self.input_shape, f"{self.name}.body.")]
        if not isinstance(self.layer, Residual):
            return []
        return [
            place(self.layer.body, self.input_shape, f"{self.name}.body."),
            place(self.layer.shortcut, self.input_shape, f"{self.name}.shortcut."),
        ]

    @property
    def parameter_shapes(self) -> dict[str, Shape]:
        inputs = self.input_shape[0]
        match self.layer:
            case Dense(units, bias=False):
                return {"weight": (units, inputs)}
            case Dense(units):
                return {"weight": (units, inputs), "bias": (units,)}
            case Conv(channels, kernel, bias=bias, groups=groups):
                weight: dict[str, Shape] = {"weight": (channels, inputs // groups, kernel, kernel)}
                return weight | {"bias": (channels,)} if bias else weight
            case UpConv(channels):
                return {"weight": (inputs, channels, 2, 2), "bias": (channels,)}
            case BatchNorm(scale=False):
                return {"bias": (inputs,)}
            case BatchNorm() | GroupNorm() | LayerNorm():
                return {"weight": (inputs,), "bias": (inputs,)}
        return {}

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.layer, Conv) and self.layer.frozen

    @property
    def fan_in(self) -> int:
        """The products that are summed into one output."""
        if isinstance(self.layer, UpConv):
            return self.input_shape[0]
        has_matmul = isinstance(self.layer, Dense | Conv)
        return math.prod(self.parameter_shapes["weight"][1:]) if has_matmul else 0


def place(layers: Layers, shape: Shape, prefix: str = "") -> list[Placed]:
    sequence = []
    for index, layer in enumerate(layers):
        sequence.append(Placed(f"{prefix}{index}", layer, shape))
        shape = sequence[-1].output_shape
    return sequence


def walk(sequence: list[Placed]) -> Iterator[Placed]:
    """Every layer, with those inside blocks."""
    for placed in sequence:
        yield placed
        for branch in placed.branches:
            yield from walk(branch)

import math
from dataclasses import KW_ONLY, dataclass
from typing import final

from hotloop import _checks as checks
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.values import Parameter, Role, Tensor
from hotloop.nn._layer import Layer, require_flat

# Labels travel as float32, which counts exactly this far.
MOST_FEATURES = 2**24
_MOST_PADDING = 1.25
INITS = ("uniform", "he", "glorot")


@final
@dataclass(frozen=True)
class Dense(Layer):
    """y = x @ weight.T + bias, from (features,) to (units,). `weight` is (units, features).

    Weights and biases start uniform in +-1/sqrt(features), as in PyTorch. With `init="he"` the
    weights' bound is sqrt(6/features), with `"glorot"` sqrt(6/(features + units)), and in both
    the biases start at zero.
    """

    units: int
    _: KW_ONLY
    bias: bool = True
    init: str = "uniform"

    def __post_init__(self) -> None:
        checks.assign(
            self,
            units=checks.integer("Dense's units", self.units, high=MOST_FEATURES),
            bias=checks.flag("Dense's bias", self.bias),
            init=checks.choice("Dense's init", self.init, INITS),
        )

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        require_flat(x)
        # An image's channels are padded to a multiple of 8, and so would the weights be.
        if math.ceil(x.width / 8) * 8 > _MOST_PADDING * x.width:
            x = builder.as_flat(x)
        weight = declare_weight(builder, (self.units, x.size), x.pixels, self.init)
        output = Tensor((self.units,))
        builder.ops.append(ops.Dense(x, weight, output))
        return add_bias(builder, output, weight, self.init) if self.bias else output


def declare_weight(builder: Builder, shape: tuple[int, ...], taps: int, init: str) -> Parameter:
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    bound = {
        "uniform": 1 / math.sqrt(fan_in),
        "he": math.sqrt(6 / fan_in),
        "glorot": math.sqrt(6 / (fan_in + fan_out)),
    }[init]
    return builder.parameter("weight", shape, Role.WEIGHT, bound, taps)


def add_bias(builder: Builder, output: Tensor, weight: Parameter, init: str) -> Tensor:
    bound = 1 / math.sqrt(math.prod(weight.shape[1:])) if init == "uniform" else 0.0
    bias = builder.parameter("bias", (output.width,), Role.BIAS, bound)
    return builder.map(lambda x, bias: x + bias, [output, bias], [lambda x, bias, y, dy: dy] * 2)


@final
@dataclass(frozen=True)
class Flatten(Layer):
    """From any shape to (features,), in C, H, W order."""

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        return builder.map(lambda x: x, [x], [lambda x, y, dy: dy], (x.size,))

"""What layers and losses emit their ops into."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hotloop._graph import ops
from hotloop._graph.formula import Scalar, trace
from hotloop._graph.values import Mask, Operand, Parameter, Role, Source, Tensor

# A bound b, for values drawn uniformly from (-b, b), or the values themselves.
Initial = float | NDArray[np.float64]
ScalarFunction = Callable[..., Scalar | Sequence[Scalar]]


class Builder:
    def __init__(self, training: bool) -> None:
        self.training = training
        self.scope = ""
        self.ops: list[ops.Op] = []
        # For the end of the stage, since a step whose loss is not finite must change nothing.
        self.closing_ops: list[ops.Op] = []
        self.parameters: dict[Parameter, Initial] = {}
        self._masks = 0

    def parameter(
        self, name: str, shape: tuple[int, ...], role: Role, initial: Initial, taps: int = 1
    ) -> Parameter:
        parameter = Parameter(f"{self.scope}.{name}", shape, role, taps)
        self.parameters[parameter] = initial
        return parameter

    def constant(self, name: str, values: NDArray[np.float64]) -> Parameter:
        return self.parameter(name, values.shape, Role.CONSTANT, values)

    def mask(self, zero_probability: float, x: Tensor) -> Mask:
        self._masks += 1
        threshold = min(round(zero_probability * 2**32), 2**32 - 1)
        return Mask(self._masks - 1, threshold, x.width, x.pixels)

    def gather(self, source: Source, shape: tuple[int, ...], pixels: int = 1) -> Tensor:
        output = Tensor(shape, pixels)
        self.ops.append(ops.Gather(source, "real", output))
        return output

    def with_pixels(self, x: Tensor, pixels: int) -> Tensor:
        if x.pixels == pixels:
            return x
        # Pixels are never regrouped: an image becomes a flat vector, or the reverse.
        x = x if 1 in (x.pixels, pixels) else self.with_pixels(x, 1)
        output = Tensor(x.shape, pixels)
        self.ops.append(ops.Reorder(x, output))
        return output

    def as_flat(self, x: Tensor) -> Tensor:
        return self.with_pixels(x, 1)

    def as_image(self, x: Tensor) -> Tensor:
        """With its first dimension as the columns."""
        return self.with_pixels(x, math.prod(x.shape[1:]))

    def map(
        self,
        function: ScalarFunction,
        inputs: Sequence[Operand],
        derivatives: Sequence[ScalarFunction],
        shape: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Emit a `Map` and return its first output. Further ones are for the derivatives to use."""
        formula, first = trace(function, len(inputs)), inputs[0]
        assert isinstance(first, Tensor)
        outputs = tuple(Tensor(shape or first.shape, first.pixels) for _ in formula.results)
        arity = len(inputs) + len(outputs) + 1
        traced = tuple(trace(derivative, arity) for derivative in derivatives)
        self.ops.append(ops.Map(formula, tuple(inputs), outputs, traced))
        return outputs[0]

"""What layers and losses emit their ops into."""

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
        self.parameters: dict[Parameter, Initial] = {}
        self._masks = 0

    def parameter(
        self, name: str, shape: tuple[int, ...], role: Role, initial: Initial
    ) -> Parameter:
        parameter = Parameter(f"{self.scope}.{name}", shape, role)
        self.parameters[parameter] = initial
        return parameter

    def constant(self, name: str, values: NDArray[np.float64]) -> Parameter:
        return self.parameter(name, values.shape, Role.CONSTANT, values)

    def mask(self, zero_probability: float, width: int) -> Mask:
        self._masks += 1
        return Mask(self._masks - 1, min(round(zero_probability * 2**32), 2**32 - 1), width)

    def gather(
        self, source: Source, dtype: str, shape: tuple[int, ...], is_aligned: bool = True
    ) -> Tensor:
        output = Tensor(shape)
        self.ops.append(ops.Gather(source, dtype, output, is_aligned))
        return output

    def map(
        self,
        function: ScalarFunction,
        inputs: Sequence[Operand],
        derivatives: Sequence[ScalarFunction],
        shape: tuple[int, ...],
    ) -> Tensor:
        """Emit a `Map` and return its first output. Further ones are for the derivatives to use."""
        formula = trace(function, len(inputs))
        outputs = tuple(Tensor(shape) for _ in formula.results)
        arity = len(inputs) + len(outputs) + 1
        traced = tuple(trace(derivative, arity) for derivative in derivatives)
        self.ops.append(ops.Map(formula, tuple(inputs), outputs, traced))
        return outputs[0]

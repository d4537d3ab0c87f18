"""The meaning of each op, in plain float64 NumPy. The other backends are tested against it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.host import HostBackend
from hotloop._backends.interface import Explanation, Program, Storage
from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.reference.interpreter import Interpreter
from hotloop._backends.reference.operations import ReferenceOperations
from hotloop._backends.view import View
from hotloop._graph.graph import Graph
from hotloop._graph.loss_scale import with_loss_scale
from hotloop._graph.ops import op_name
from hotloop._graph.values import Parameter, Tensor


class ReferenceBackend(HostBackend):
    name = "reference"
    precision = "float64"

    def arrange(self, parameter: Parameter) -> Arrangement:
        return parameter.outputs, parameter.size // parameter.outputs, 1, parameter.channels

    def compile(self, graph: Graph, capacity: int, storage: Storage) -> Program:
        self.require_memory(_working_bytes(graph, capacity), f"a batch of {capacity:,} rows")
        return ReferenceProgram(self, graph, capacity, storage)

    def operations(self) -> ReferenceOperations:
        return ReferenceOperations(self)

    def explain(self, graph: Graph, capacity: int, layout: Layout) -> Explanation:
        lines = ["NumPy runs one op at a time:", *(f"  {op_name(op)}" for op in graph.ops)]
        return Explanation("layered", "NumPy has no other.", lines, _working_bytes(graph, capacity))


def _working_bytes(graph: Graph, capacity: int) -> int:
    tensors = [value for op in graph.ops for value in op.writes if isinstance(value, Tensor)]
    return 8 * sum((tensor.rows or capacity) * tensor.size for tensor in tensors)


class ReferenceProgram(Program):
    def __init__(
        self, backend: ReferenceBackend, graph: Graph, capacity: int, storage: Storage
    ) -> None:
        super().__init__(backend, graph, capacity, storage)
        self._graph = with_loss_scale(graph) if backend.scales_loss else graph
        self._interpreter = Interpreter(self)
        self._exposed: dict[Tensor, NDArray[Any]] = {}

    def run(self, stage: str, steps: int) -> None:
        (feed,) = self.feeds
        values = self._interpreter.values
        values.update(self._exposed.items())
        with np.errstate(all="ignore"):
            for _ in range(steps):
                self._interpreter.run_batch(self._graph.stages[stage], feed)
        for tensor, matrix in self._exposed.items():
            matrix[...] = values[tensor]

    def expose(self, tensor: Tensor) -> View:
        matrix = self._exposed[tensor] = np.zeros((self.capacity * tensor.pixels, tensor.width))
        return View.of_array(matrix).reshaped(self.capacity, tensor.pixels, tensor.width)

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        return tensor.from_matrix(self._interpreter.values[tensor].reshape(-1, *tensor.extent[1:]))

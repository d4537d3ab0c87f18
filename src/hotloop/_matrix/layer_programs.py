"""One layer of `hotloop.nn` as a program of its own, with arrays copied in and out.

Images here are (rows, y, x, channels), of any strides.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.interface import Feed, Storage
from hotloop._backends.memory import Buffer
from hotloop._backends.records import COUNTERS
from hotloop._backends.view import Shape, View
from hotloop._graph.graph import Graph
from hotloop._graph.lowering.forms import suited_to
from hotloop._graph.lowering.layouts import Placed
from hotloop._graph.lowering.lowering import Lowering
from hotloop._graph.merging import merge
from hotloop._graph.pruning import prune
from hotloop._graph.values import Parameter, Tensor
from hotloop._graph.verifier import verified
from hotloop._graph.vjp import vjp
from hotloop._matrix import compute
from hotloop._matrix.queue import Queue
from hotloop.nn import Layer
from hotloop.nn._scope import Scope, as_vectors
from hotloop.nn._tree import ModuleTree

# Of the larger image. More rows than that take several iterations.
_BYTES_PER_ITERATION = 128 << 20
_KEPT_PROGRAMS = 64
_KEPT_BYTES = 1 << 30


class LayerGraph(NamedTuple):
    graph: Graph
    parameters: list[Parameter]
    inputs: tuple[Tensor, ...]
    result: Tensor


def trace_layer(layer: Layer, images: Shape, is_backward: bool = False) -> LayerGraph:
    """Backward, it goes from the input and the output's gradient to the input's gradient."""
    _, height, width, channels = images
    tree = ModuleTree(layer)
    scope = Scope(tree.paths, {}, training=False)
    function = scope.trace("the layer", tree.root, [(None, channels, height, width)])
    parameters = suited_to(as_vectors(scope.weights), [function])
    lowering = Lowering(parameters, (), function.outputs)
    inputs = [x := Tensor((channels, height, width), height * width)]
    lowering.placed[function.inputs[0]] = Placed(x, is_planar=True)
    lowering.lower(function.outputs)
    result = lowering.image(function.outputs[0])
    stage = merge(lowering.ops, [result])
    if is_backward:
        inputs.append(result.like())
        forward, backward, grads = vjp(stage, [x, *parameters.values()], {result: inputs[1:]})
        stage, result = [*forward, *backward], grads[x]
    graph = verified(prune(Graph({tasks.STAGE: tuple(stage)}, frozenset({result}))))
    return LayerGraph(graph, list(parameters.values()), tuple(inputs), result)


class LayerProgram:
    """For exactly so many rows, since a replay cannot tell a program of another number."""

    def __init__(
        self,
        queue: Queue,
        traced: LayerGraph,
        rows: int,
        dtype: np.dtype[Any],
        setting: tasks.Setting | None = None,
    ) -> None:
        self._queue, self._parameters = queue, traced.parameters
        backend = queue.operations.compiling_backend(dtype, setting)
        layout, real = backend.layout(traced.parameters), backend.real
        shapes = (layout.size,), (layout.trained_size,), (0, layout.trained_size)
        parameters, gradients, optimizer_state = (backend.zeros(shape, real) for shape in shapes)
        counters = backend.zeros((1,), COUNTERS)
        storage = Storage(layout, 1, parameters, lambda: gradients, optimizer_state, counters)
        self.program = backend.compile(traced.graph, rows, storage)
        self.program.bind(Feed({}, rows, rows, seed=0))
        *self._inputs, self.result = map(self._images, (*traced.inputs, traced.result))
        extents = [view.extent for view in (*self._inputs, self.result)]
        self.nbytes = 2 * parameters.nbytes + sum(stop - start for start, stop in extents)

    def _images(self, tensor: Tensor) -> View:
        view, (channels, height, width) = self.program.expose(tensor), tensor.shape
        row, pixel, channel = view.strides
        shape = (view.shape[0], height, width, channels)
        return view.strided(shape, (row, width * pixel, pixel, channel))

    def _pieces(self, flat: Buffer, arrays: Sequence[View]) -> Iterator[tuple[View, View]]:
        placements = self.program.storage.layout.placements
        for parameter, array in zip(self._parameters, arrays, strict=True):
            yield from placements[parameter].pieces(parameter, View.of_buffer(flat), array)

    def write(self, inputs: Sequence[View], parameters: Sequence[View]) -> None:
        """The parameters are contiguous."""
        stored_parameters = self._pieces(self.program.storage.parameters, parameters)
        for stored, given in (*stored_parameters, *zip(self._inputs, inputs, strict=True)):
            compute.copy(self._queue, given, stored)

    def run(self) -> None:
        self._queue.submit(tasks.RunProgram(self.program))

    def read(self, out: View) -> None:
        compute.copy(self._queue, self.result, out)

    def read_gradients(self, outs: Sequence[View]) -> None:
        for stored, out in self._pieces(self.program.storage.gradients, outs):
            compute.copy(self._queue, stored, out)


def _program(queue: Queue, layer: Layer, images: View, is_backward: bool) -> LayerProgram:
    kept, key = queue.programs, (layer, images.shape, images.dtype, is_backward)
    program: LayerProgram | None = kept.by_last_use.pop(key, None)
    if program is None:
        kept.trim(lambda ps: len(ps) < _KEPT_PROGRAMS and sum(p.nbytes for p in ps) <= _KEPT_BYTES)
        traced = trace_layer(layer, images.shape, is_backward)
        program = LayerProgram(queue, traced, images.shape[0], images.dtype)
    kept.by_last_use[key] = program
    return program


def run_layer(
    queue: Queue, layer: Layer, inputs: Sequence[View], parameters: Sequence[View], out: View
) -> list[View]:
    """With a second input it goes backward, and returns the gradients by the parameters."""
    is_backward, rows = len(inputs) > 1, range(out.shape[0])
    parameters = [compute.contiguous(queue, each) for each in parameters]

    def new_gradients() -> list[View]:
        return [queue.empty(each.shape, each.dtype) for each in parameters if is_backward]

    totals = new_gradients()
    if not rows:
        return [compute.fill(queue, each, 0.0) for each in totals]
    rows_per_iteration = max(
        1, _BYTES_PER_ITERATION * len(rows) // max(each.nbytes for each in (*inputs, out))
    )
    for first in rows[::rows_per_iteration]:
        some = rows[first : first + rows_per_iteration]
        program = _program(queue, layer, inputs[0].picked(some), is_backward)
        program.write([each.picked(some) for each in inputs], parameters)
        program.run()
        program.read(out.picked(some))
        if is_backward:
            program.read_gradients(parts := new_gradients() if first else totals)
            for total, part in zip(totals, parts, strict=True):
                if part is not total:
                    compute.apply(queue, compute.ADD, (total, part), total)
    return totals

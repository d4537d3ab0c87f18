"""What all lowerings share: sizes, storage types, and how a value is named in CUDA."""

import math
from collections.abc import Callable

from hotloop._backends.cuda import emitter, tiling
from hotloop._backends.cuda.job import Job, Scratch, Stored
from hotloop._backends.cuda.limits import THREADS, Limits
from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.memory import round_up
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.fusion import fuse
from hotloop._graph.values import Gradient, Mask, Operand, Parameter, Tensor

# Row numbers are 32-bit in the kernels, and have some rows added to them.
_MOST_BATCH_ROWS = 2**30
_MOST_BLOCKS_A_MULTIPROCESSOR = 8
# Without gradients, tiles are chosen for this many rows whatever the batch. So a new size
# compiles nothing, and a row's result does not depend on how many rows come with it.
_INFERENCE_ROWS = 8192
_PRODUCTS = (ops.Dense, ops.DenseInputGradient, ops.DenseWeightGradient)


# Gives an expression with `load(row, column)`, and for a tensor `store`.
Namer = Callable[[Operand | None], str]


def stride(width: int) -> int:
    """`Rows::kStride`."""
    return round_up(width, 8)


def arrange(parameter: Parameter) -> Arrangement:
    """As a `Rows`: a weight has a row for each output, and a vector is one row."""
    if len(parameter.shape) == 1:
        return stride(parameter.size), 1, 1, 1
    channels = stride(parameter.channels)
    if len(parameter.shape) == 4 and parameter.channels <= 4:  # see `Windows` in convolution.cuh
        channels = round_up(parameter.channels, 2)
    return parameter.shape[0], stride(parameter.taps * channels), 1, channels


class Context:
    def __init__(
        self, graph: ops.Graph, capacity: int, layout: Layout, precision: str, limits: Limits
    ) -> None:
        if capacity > _MOST_BATCH_ROWS:
            raise InputError(f"a batch on a GPU has at most {_MOST_BATCH_ROWS:,} rows")
        graph = fuse(graph)
        has_gradients = any(isinstance(value, Gradient) for op in graph.ops for value in op.writes)
        self.graph = graph
        self.users: dict[Tensor, list[ops.Op]] = {}  # that read it or write it
        for op in graph.ops:
            for tensor in op.tensors:
                self.users.setdefault(tensor, []).append(op)
        self.precision = precision
        self.update = next((op for op in graph.ops if isinstance(op, ops.Update)), None)
        # Whether each gradient goes straight into its parameter's update.
        self.updates_directly = self.update is not None and not graph.keeps_gradients
        self.capacity = capacity  # what grids cover
        self.tiled_rows = capacity if has_gradients else _INFERENCE_ROWS  # what tiles suit
        self.layout = layout
        self.limits = limits
        self.unit = tiling.unit_for(precision, limits)
        self._coefficients = len(self.update.coefficients.results) if self.update else 0
        # The sizes of step.cuh's `Coefficients` and `Prepared`.
        self.coefficient_bytes = round_up(self._coefficients * self.unit.sum_itemsize, 16)
        self.prepared = Scratch(16 + self.coefficient_bytes)
        # The current stage's partial sums, once an op has made them.
        self.mass_sums: Scratch | None = None
        self.loss_sums: Scratch | None = None
        # In bfloat16, what the products read is rounded in memory, and everything else is float32.
        self.rounded_tensors: set[Tensor] = set()
        self.rounded_weights: Scratch | None = None  # once a job reads them
        if precision == "bfloat16":
            products = [op for op in map(ops.unfused, graph.ops) if isinstance(op, _PRODUCTS)]
            self.rounded_tensors = {v for op in products for v in op.reads if isinstance(v, Tensor)}

    def preamble(self, threads: int = THREADS, admits_next: bool = False) -> str:
        return emitter.preamble(
            self.precision, self.limits, threads, self._coefficients, admits_next
        )

    def nbytes(self, value: Tensor) -> int:
        itemsize = 2 if value in self.rounded_tensors else self.unit.sum_itemsize
        return self.capacity * stride(value.width) * itemsize

    def blocks_for(self, threads: int) -> int:
        """For a job whose threads loop until the work is done."""
        most = _MOST_BLOCKS_A_MULTIPROCESSOR * self.limits.multiprocessors
        return max(1, min(math.ceil(threads / THREADS), most))

    def blocks_for_quads(self, width: int) -> int:
        return self.blocks_for(self.capacity * stride(width) // 4)

    def operand(self, job: Job, value: Operand | None) -> str:
        """With `job` bound, the `Namer` for values in memory."""
        if value is None:
            return "Absent{}"
        if isinstance(value, Mask):
            stream, threshold = (job.argument("uint32", n) for n in (value.stream, value.threshold))
            return f"Mask{{run->seed, clock->draws, {stream}, {threshold}}}"
        if isinstance(value, Parameter):
            stored = Stored("parameters", self.layout.placements[value].offset)
            return f"Rows<Real, {value.shape[-1]}>{{{job.argument('Real*', stored)}}}"
        kind = "Bfloat16" if value in self.rounded_tensors else "Real"
        return f"Rows<{kind}, {value.width}>{{{job.argument(f'{kind}*', value)}}}"

    def operands(self, job: Job, *values: Operand | None) -> list[str]:
        return [self.operand(job, value) for value in values]

    def weight(self, job: Job, weight: Parameter) -> str:
        """A weight as the products read it."""
        if self.precision != "bfloat16":
            return self.operand(job, weight)
        self.rounded_weights = self.rounded_weights or Scratch(2 * self.layout.trained_size)
        offset = 2 * self.layout.placements[weight].offset
        pointer = job.argument("Bfloat16*", self.rounded_weights, offset)
        return f"Rows<Bfloat16, {weight.shape[1]}>{{{pointer}}}"


def done_with(weight: Parameter) -> tuple[str, Parameter]:
    """Orders a weight's update after the input gradient, which needs its old values."""
    return "done with", weight


def job_for(op: ops.Op, header: str, blocks: int = 1) -> Job:
    return Job(ops.op_name(op), header, blocks, reads=list(op.reads), writes=list(op.writes))

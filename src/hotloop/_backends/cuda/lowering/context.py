"""What all lowerings share: sizes, storage types, and how a value is named in CUDA."""

import math
from collections.abc import Callable

from hotloop._backends.cuda import emitter, tiling
from hotloop._backends.cuda.job import Job, Scratch, Stored
from hotloop._backends.cuda.limits import THREADS, Limits
from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.memory import round_up
from hotloop._backends.tasks import Setting
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.fusion import fuse
from hotloop._graph.pooling import average_by_axes
from hotloop._graph.values import Gradient, Mask, Operand, Parameter, PartialSums, Statistic, Tensor

# Pixel indices are 32-bit in the kernels, and have small offsets added to them.
_MOST_BATCH_PIXELS = 2**30
_MOST_BLOCKS_A_MULTIPROCESSOR = 8
# Without gradients, tiles are chosen for this many rows whatever the batch. So a new size
# compiles nothing, and a row's result does not depend on how many rows come with it.
_INFERENCE_ROWS = 8192
_INFERENCE_IMAGES = 64
_MOST_BYTE_CHOICES = 256
_LARGE_WINDOW_TAPS = 100


# Gives an expression with `load(row, column)`, and for a tensor `store`.
Namer = Callable[[Operand | None], str]


def stride(width: int) -> int:
    """`Rows::kStride`."""
    return round_up(width, 8)


def flat_width(tensor: Tensor) -> int:
    return tensor.width if tensor.pixels == 1 else tensor.pixels * stride(tensor.width)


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
        self,
        graph: ops.Graph,
        capacity: int,
        layout: Layout,
        precision: str,
        limits: Limits,
        tile: Setting | None = None,
    ) -> None:
        pixels = max((tensor.pixels for op in graph.ops for tensor in op.tensors), default=1)
        if capacity > (most_rows := _MOST_BATCH_PIXELS // pixels):
            raise InputError(f"on a GPU, a batch of this model has at most {most_rows:,} rows")
        graph = fuse(average_by_axes(graph, _LARGE_WINDOW_TAPS))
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
        self.has_gradients = has_gradients
        # Whether the caller looks inside a pass, at its tensors or at gradients beside an update.
        self.is_watched = graph.keeps_gradients and bool(self.update or graph.lasting)
        self.capacity = capacity  # what grids cover
        self.tiled_rows = capacity if has_gradients else _INFERENCE_ROWS  # what tiles suit
        self._tiled_images = capacity if has_gradients else _INFERENCE_IMAGES
        self.layout = layout
        self.limits = limits
        self.unit = tiling.unit_for(precision, limits)
        self._wanted_tile = tile
        self.tilings: list[tiling.Tiling] = []  # as they are chosen
        self._coefficients = len(self.update.coefficients.results) if self.update else 0
        # The sizes of step.cuh's `Coefficients` and `Prepared`.
        self.coefficient_bytes = round_up(self._coefficients * self.unit.sum_itemsize, 16)
        self.prepared = Scratch(16 + self.coefficient_bytes)
        # The current stage's partial sums, once an op has made them.
        self.weight_sums: Scratch | None = None
        self.loss_sums: Scratch | None = None
        self.partial_sums: dict[PartialSums, Scratch] = {}
        self._choice_kinds = {
            op.output_choices: "uint8" if op.window.taps <= _MOST_BYTE_CHOICES else "int"
            for op in map(ops.unfused, graph.ops)
            if isinstance(op, ops.MaxPool) and op.output_choices
        }
        self.rounded_tensors = self._rounded() if precision == "bfloat16" else set()
        self.rounded_weights: Scratch | None = None  # once a job reads them

    def _rounded(self) -> set[Tensor]:
        """What the matmuls read; and images, unless they are the caller's data or results."""
        multiplied, exact = set(), {*self.graph.kept, *self._choice_kinds}
        for op in self.graph.ops:
            producer = ops.unfused(op)
            if isinstance(producer, ops.Matmul | ops.Convolution | ops.WeightGradient):
                multiplied |= {value for value in producer.reads if isinstance(value, Tensor)}
            elif isinstance(producer, ops.Reorder):
                exact.add(producer.input)
            elif isinstance(producer, ops.Gather):
                exact.update(op.tensors)
        return multiplied | {tensor for tensor in self.users if tensor.pixels > 1} - exact

    def choose_tile(self, matmul: tiling.MatmulShape) -> tuple[tiling.Tiling, int]:
        tile, part_depth = tiling.choose(matmul, self.unit, self.limits, self._wanted_tile)
        self.tilings.append(tile)
        return tile, part_depth

    def tiled_matrix_rows(self, pixels: int) -> int:
        """`tiled_rows`, for the stored matrix of a tensor of so many pixels."""
        return max(self.tiled_rows, self._tiled_images * pixels)

    def _kind(self, tensor: Tensor) -> str:
        return self._choice_kinds.get(
            tensor, "Bfloat16" if tensor in self.rounded_tensors else "Real"
        )

    def preamble(self, threads: int = THREADS, admits_next: bool = False) -> str:
        return emitter.preamble(
            self.precision, self.limits, threads, self._coefficients, admits_next
        )

    def nbytes(self, value: Tensor | Statistic) -> int:
        if isinstance(value, Statistic):
            return stride(value.width) * self.unit.sum_itemsize
        itemsizes = {"uint8": 1, "Bfloat16": 2, "int": 4, "Real": self.unit.sum_itemsize}
        return self.capacity * value.pixels * stride(value.width) * itemsizes[self._kind(value)]

    def blocks_for(self, threads: int) -> int:
        """For a job whose threads loop until the work is done."""
        most = _MOST_BLOCKS_A_MULTIPROCESSOR * self.limits.multiprocessors
        return max(1, min(math.ceil(threads / THREADS), most))

    def blocks_for_vec4s(self, width: int) -> int:
        return self.blocks_for(self.capacity * stride(width) // 4)

    def operand(self, job: Job, value: Operand | None) -> str:
        """With `job` bound, the `Namer` for values in memory."""
        if value is None:
            return "Absent{}"
        if isinstance(value, Mask):
            stream, threshold = (job.argument("uint32", n) for n in (value.stream, value.threshold))
            return f"Mask{{run->seed, counters->draws, {stream}, {threshold}}}"
        if isinstance(value, Parameter):
            stored = Stored("parameters", self.layout.placements[value].offset)
            return f"Rows<Real, {self._width(value)}>{{{job.argument('Real*', stored)}}}"
        kind = self._kind(value) if isinstance(value, Tensor) else "Real"
        return f"Rows<{kind}, {value.width}>{{{job.argument(f'{kind}*', value)}}}"

    def flattened(self, job: Job, tensor: Tensor) -> str:
        """With a row's pixels side by side, as a dense layer sees them."""
        kind = self._kind(tensor)
        return f"Rows<{kind}, {flat_width(tensor)}>{{{job.argument(f'{kind}*', tensor)}}}"

    def _width(self, parameter: Parameter) -> int:
        is_plain = len(parameter.shape) <= 2 and parameter.taps == 1
        return parameter.shape[-1] if is_plain else self.layout.placements[parameter].inputs

    def operands(self, job: Job, *values: Operand | None) -> list[str]:
        return [self.operand(job, value) for value in values]

    def weight(self, job: Job, weight: Parameter) -> str:
        """A weight as the matmuls read it."""
        if self.precision != "bfloat16":
            return self.operand(job, weight)
        self.rounded_weights = self.rounded_weights or Scratch(2 * self.layout.trained_size)
        offset = 2 * self.layout.placements[weight].offset
        pointer = job.argument("Bfloat16*", self.rounded_weights, offset)
        return f"Rows<Bfloat16, {self._width(weight)}>{{{pointer}}}"


def done_with(weight: Parameter) -> tuple[str, Parameter]:
    """Orders a weight's update after the input gradient, which needs its old values."""
    return "done with", weight


def job_for(op: ops.Op, header: str, blocks: int = 1) -> Job:
    return Job(ops.op_name(op), header, blocks, reads=list(op.reads), writes=list(op.writes))

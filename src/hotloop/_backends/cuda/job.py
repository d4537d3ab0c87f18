"""Jobs, and the kernel that runs several independent ones in one launch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.estimates import KernelPlan
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.tiling import Tiling
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.values import Gradient, Parameter, PartialSums

# Enough for `sum_block` and `sum_down`.
_LEAST_SHARED_BYTES = 8192
# Keeps a kernel's arguments under CUDA's 4 KB.
MOST_ARGUMENTS = 500
# A fused region is straight-line code, and 1,000 instructions take about 0.5 s to compile.
QUICK_TO_COMPILE = 4200
SMALL_JOBS = 4  # the blocks on a multiprocessor of a job that needs few registers
# Stands for run->diverged among a job's reads and writes: an update waits for every loss.
DIVERGED = "diverged"


@dataclass(frozen=True)
class Stored:
    """An address in the model's storage or a program's own; `offset` counts elements."""

    buffer: Literal[
        "parameters", "gradients", "optimizer_state", "counters", "record", "history", "constants"
    ]
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Scratch:
    """A working buffer that is no tensor."""

    nbytes: int


class TensorMap(NamedTuple):
    """The sizes of an array in half precision, from the contiguous axis on, for tma.cuh."""

    columns: int
    pixels: int  # or a weight's taps
    rows: int


@dataclass(frozen=True)
class Argument:
    """An integer, a `Stored`, a `FrozenArray`, or a tensor or `Scratch` with an offset in bytes."""

    kind: str
    value: Hashable
    offset: int = 0
    tensor_map: TensorMap | None = None  # whose address is passed, instead of the array's


class GradientParts(NamedTuple):
    """Arrays of a parameter's stored size, which are to be added to its gradient."""

    gradient: Gradient
    scratch: Scratch
    length: int


class LossSums(NamedTuple):
    """A (loss, hits) from each warp."""

    op: ops.Loss
    by_warp: Scratch
    warps: int


@dataclass(eq=False)
class Job:
    """One call of a function in `header`, on `blocks` blocks. `reads` and `writes` order jobs.

    It is all that a lowering makes: the plan learns from it what later jobs have to finish.
    """

    title: str
    header: str
    blocks: int = 1
    shared_bytes: int = _LEAST_SHARED_BYTES
    threads: int = THREADS
    blocks_a_multiprocessor: int = 2  # which limits its registers
    function: str = ""
    call: str = ""
    prelude: str = ""  # loads parameters, perhaps while the launch before still runs
    # All that the call reads before it waits for the launch before, if it can do that waiting.
    early_reads: list[Hashable] | None = None
    arguments: list[Argument] = field(default_factory=list)
    operand_headers: list[str] = field(default_factory=list)  # that its operands' types need
    reads: list[Hashable] = field(default_factory=list)
    writes: list[Hashable] = field(default_factory=list)
    # As soon as its inputs are ready; in the last launch so far; or in a new one, after all.
    placement: Literal["early", "late", "last"] = "early"
    runs_alone: bool = False
    cluster: int = 1  # of blocks. Such jobs come first in their launch
    takes_any_threads: bool = False  # so it can run beside a job that has its own count
    block_cycles: float = 0  # roughly, where they may be many
    instructions: int = 0  # likewise
    covers: Sequence[ops.Op] = ()  # the graph's ops that it runs, or finishes
    tiling: Tiling | None = None
    gradient_parts: list[GradientParts] = field(default_factory=list)
    partial_sums: dict[PartialSums, Scratch] = field(default_factory=dict)
    loss_sums: list[LossSums] = field(default_factory=list)

    def argument(self, kind: str, value: Hashable, offset: int = 0) -> str:
        """Add a run-time argument, and return its name in the source."""
        self.arguments.append(Argument(kind, value, offset))
        return f"a{len(self.arguments) - 1}"

    def tensor_map(self, shape: TensorMap, value: Hashable, offset: int = 0) -> str:
        self.arguments.append(Argument("const TensorMap*", value, offset, shape))
        return f"a{len(self.arguments) - 1}"

    def reading(self, kind: str, scratch: Scratch) -> str:
        """An argument for what another job writes."""
        self.reads.append(scratch)
        return self.argument(kind, scratch)

    def run_alone(self, threads: int) -> None:
        """In a launch of its own, with one block on each multiprocessor."""
        self.threads, self.blocks_a_multiprocessor, self.runs_alone = threads, 1, True

    def calling(self, function: str, template: Sequence[object], *arguments: object) -> Self:
        self.function, self.call = function, emitter.call(function, template, *arguments)
        return self


class Candidate(NamedTuple):
    """One of the kernels that could run an op."""

    plan: KernelPlan
    lower: Callable[[], Job]
    saved_cycles: float = 0  # of a neighbouring op that it runs too


def job_for(op: ops.Op, header: str, blocks: int = 1) -> Job:
    reads: list[Hashable] = list(op.reads)
    return Job(ops.op_name(op), header, blocks, reads=reads, writes=list(op.writes), covers=[op])


def threads_of(jobs: Sequence[Job]) -> int:
    return next((job.threads for job in jobs if job.threads != THREADS), THREADS)


@dataclass(frozen=True)
class Launch:
    preamble: str
    jobs: Sequence[Job]
    record: Stored | Scratch  # one that starts with the batch's rows
    rows_are_settled: bool  # the launch before does not write them
    written_before: frozenset[Hashable]  # by that launch
    least_shared_bytes: int = 0

    @property
    def threads(self) -> int:
        return threads_of(self.jobs)

    @property
    def cluster(self) -> int:
        return self.jobs[0].cluster

    @property
    def blocks(self) -> int:
        return round_up(sum(job.blocks for job in self.jobs), self.cluster)

    @property
    def shared_bytes(self) -> int:
        return max(
            _LEAST_SHARED_BYTES, self.least_shared_bytes, *(j.shared_bytes for j in self.jobs)
        )

    @property
    def name(self) -> str:
        """What a profiler shows."""
        return "hotloop_" + "_".join(dict.fromkeys(job.function for job in self.jobs))

    def _starts_early(self, job: Job) -> bool:
        reads = job.early_reads
        return self.rows_are_settled and reads is not None and self.written_before.isdisjoint(reads)

    @property
    def arguments(self) -> list[Argument]:
        arguments = [Argument("Run*", Stored("record")), Argument("Counters*", Stored("counters"))]
        arguments.append(Argument("int64*", self.record))
        for job in self.jobs:
            arguments += [Argument("int", job.blocks), *job.arguments]
        return arguments

    def _body(self, job: Job) -> str:
        parameters = (value for value in job.reads if isinstance(value, Parameter))
        assert not job.prelude or self.written_before.isdisjoint(parameters)
        starts_early = self._starts_early(job)
        lines = [job.prelude, "" if starts_early else "follow_previous_kernel();"]
        if self.rows_are_settled:
            lines.insert(0, "const int rows = read_rows_early(stored_rows);")
        else:
            lines.append("const int rows = *stored_rows;")
        lines += [f"constexpr bool kStartsEarly = {str(starts_early).lower()};", f"{job.call};"]
        return "\n".join(filter(None, lines))

    @cached_property
    def source(self) -> str:
        """Block counts are arguments, so the same kernel serves any number of rows.

        Jobs that differ only in their arguments share their code.
        """
        needed = (header for job in self.jobs for header in (*job.operand_headers, job.header))
        headers = dict.fromkeys(("random.cuh", *needed))
        parts = [self.preamble, *(f'#include "{header}"' for header in headers)]
        parameters = ["Run* run", "Counters* counters", "const int64* stored_rows"]
        records = ", ".join(parameters)
        alike: dict[tuple[str, ...], list[int]] = {}
        for number, job in enumerate(self.jobs):
            parameters += [f"{kind} job{number}_{name}" for kind, name in _variables(job)]
            alike.setdefault((self._body(job), *(a.kind for a in job.arguments)), []).append(number)
        body = ["int index = blockIdx.x;"]
        for first, *others in alike.values():
            variables = _variables(self.jobs[first])
            own = "".join(f", {kind} {name}" for kind, name in variables[1:])
            head = f"\nINLINE void job{first}(Block block, {records}{own})"
            parts.append(emitter.braced(head, [self._body(self.jobs[first])]))
            lines = [f"{kind} {name} = job{first}_{name};" for kind, name in variables]
            for number in others:
                taken = " ".join(f"{name} = job{number}_{name};" for _, name in variables)
                lines.append(f"if (index >= blocks) {{ index -= blocks; {taken} }}")
            passed = ", ".join(["run", "counters", "stored_rows", *(n for _, n in variables[1:])])
            lines += [
                f"if (index < blocks) return job{first}({{index, blocks}}, {passed});",
                "index -= blocks;",
            ]
            body.append(emitter.braced("", lines))
        blocks = min(job.blocks_a_multiprocessor for job in self.jobs)
        cluster = f" __cluster_dims__({self.cluster})" * (self.cluster > 1)
        head = (
            f'\nextern "C" __global__ __launch_bounds__(kThreads, {blocks}){cluster}\n'
            f"void {self.name}({', '.join(parameters)})"
        )
        return "\n".join([*parts, emitter.braced(head, body), ""])


def _variables(job: Job) -> list[tuple[str, str]]:
    """The type and the name of its block count, and of each argument."""
    return [("int", "blocks"), *((a.kind, f"a{index}") for index, a in enumerate(job.arguments))]

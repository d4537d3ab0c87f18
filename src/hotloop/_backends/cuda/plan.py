"""The layered and the fused plan: jobs, and a launch for each set of independent ones.

The layered plan has a job for each op. In the fused plan, one job runs a whole fused region.
Planning needs no GPU, only its `Limits`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from hotloop._backends.cuda.fused.job import lower_region
from hotloop._backends.cuda.fused.layout import FusedRegion
from hotloop._backends.cuda.job import Job, Launch, Scratch, Stored, schedule, threads_of
from hotloop._backends.cuda.limits import Limits
from hotloop._backends.cuda.lowering import lower_op
from hotloop._backends.cuda.lowering.ahead import gather_ahead
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.step import round_weights
from hotloop._backends.cuda.tiling import Tiling
from hotloop._graph import ops
from hotloop._graph.buffers import BufferPlan, plan_buffers
from hotloop._graph.values import Statistic, Tensor

_LONG_CYCLES = 2000
_VERY_LONG_CYCLES = 5000
_NEARLY_ALL = 0.85
_MOST_WAVES = 4  # of short blocks, which then run one at a time


@dataclass(frozen=True)
class Plan:
    stages: Mapping[str, Sequence[Launch]]
    # Runs before each series of steps, since the weights or the data may have changed.
    prologue: Sequence[Launch]
    buffers: BufferPlan
    rounded_tensors: frozenset[Tensor]
    tilings: Sequence[Tiling]

    @property
    def launches(self) -> list[Launch]:
        return [*self.prologue, *(launch for stage in self.stages.values() for launch in stage)]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(launch.source for launch in self.launches))


def make_plan(context: Context, region: FusedRegion | None = None) -> Plan:
    stages, first_jobs = {}, []
    for name, stage in context.graph.stages.items():
        stage, before, ahead = gather_ahead(context, stage, region.ops if region else ())
        *jobs, last = _lower(context, stage, region)
        last.reads += [value for job in ahead for value in job.writes]  # with any, it advances
        sets = schedule([*jobs, *ahead, last])
        for job in ahead:
            _move_to_idle_launch(sets, job, context.limits.multiprocessors)
        stages[name] = _launches(context, sets)
        first_jobs += before
    if context.rounded_weights:
        first_jobs.append(round_weights(context))
    prologue = _launches(context, [first_jobs] if first_jobs else [])

    launches = [*prologue, *(launch for stage in stages.values() for launch in stage)]
    timeline = [[argument.value for argument in launch.arguments] for launch in launches]
    sizes: dict[Hashable, int] = {
        value: context.nbytes(value) if not isinstance(value, Scratch) else value.nbytes
        for in_use in timeline
        for value in in_use
        if isinstance(value, Tensor | Statistic | Scratch)
    }
    lasting = {*context.graph.lasting, *(a.value for job in first_jobs for a in job.arguments)}
    buffers = plan_buffers(timeline, sizes, lasting)
    return Plan(stages, prologue, buffers, frozenset(context.rounded_tensors), context.tilings)


def _move_to_idle_launch(sets: list[list[Job]], job: Job, multiprocessors: int) -> None:
    """To the first before the last in which its blocks get multiprocessors of their own."""
    first = next(index for index, jobs in enumerate(sets) if job in jobs)
    sets[first].remove(job)
    fitting = (
        jobs
        for jobs in sets[first:-1]
        if job.blocks + sum(other.blocks for other in jobs) <= multiprocessors
    )
    next(fitting, sets[first]).append(job)


def _launches(context: Context, sets: Sequence[Sequence[Job]]) -> list[Launch]:
    """The last launch writes the record, and a step's first launch the prepared copy of it."""
    launches, limits = [], context.limits
    for index, jobs in enumerate(sets):
        is_last = index == len(sets) - 1
        # After an update, a kernel could read nothing early, and its blocks would crowd onto the
        # multiprocessors that come free first.
        admits_next = not (context.update if is_last else _would_crowd(sets[index + 1], limits))
        preamble = context.preamble(threads_of(jobs), admits_next)
        is_prepared = context.updates_directly and is_last and index > 0
        record = context.prepared if is_prepared else Stored("record")
        written = frozenset(value for job in sets[index - 1] for value in job.writes)
        least_bytes = _bytes_to_spread(jobs, limits)
        launches.append(Launch(preamble, jobs, record, index > is_prepared, written, least_bytes))
    return launches


def _bytes_to_spread(jobs: Sequence[Job], limits: Limits) -> int:
    """Over half of an SM's shared memory, to keep two long blocks off one SM while another idles.

    They would pair up if they start early, on those that come free first; or if they are nearly
    as many as the multiprocessors, and only short blocks follow.
    """
    blocks, count = sum(job.blocks for job in jobs), limits.multiprocessors
    long, very_long = (_blocks_over(cycles, jobs) for cycles in (_LONG_CYCLES, _VERY_LONG_CYCLES))
    start_early = limits.overlaps_launches and long > 0 and blocks <= count
    nearly_fill = _NEARLY_ALL * count < very_long == long <= count < blocks <= _MOST_WAVES * count
    return limits.room_for_each_of(2) + 1 if start_early or nearly_fill else 0


def _would_crowd(jobs: Sequence[Job], limits: Limits) -> bool:
    """Whether long blocks could have a multiprocessor each, but must leave room for short ones."""
    long_blocks, blocks = _blocks_over(_LONG_CYCLES, jobs), sum(job.blocks for job in jobs)
    return 0 < long_blocks <= limits.multiprocessors < blocks and not _bytes_to_spread(jobs, limits)


def _blocks_over(cycles: int, jobs: Sequence[Job]) -> int:
    return sum(job.blocks for job in jobs if job.block_cycles > cycles)


def _lower(context: Context, stage: Sequence[ops.Op], region: FusedRegion | None) -> list[Job]:
    """Each job comes after all that it must wait for."""
    fused_ops = set(region.all_ops if region else ())

    def rank(op: ops.Op) -> int:
        if ops.needs_only_parameters(op):  # even a gather's epilogue may read its result
            return -1
        if isinstance(op, ops.ConvolveWeightGradient):
            return 1
        if isinstance(ops.unfused(op), ops.Gather | ops.SumWeights):  # a region may need them
            return int(op in fused_ops)
        if isinstance(op, ops.Update):  # prepares the updates that gradients go straight into
            return 0 if context.updates_directly else 3
        if isinstance(op, ops.GradientOp):  # such an update waits for the input gradient
            return 2
        return 3 if isinstance(op, ops.Advance) else 1

    context.weight_sums = context.loss_sums = None
    jobs = []
    # A convolution's weight gradient directly follows its input gradient, which frees `grad`.
    places = {
        op: i + 1.5 * isinstance(op, ops.ConvolveWeightGradient) for i, op in enumerate(stage)
    }
    for op in sorted(stage, key=lambda op: (rank(op), places[op])):
        if region and op == region.ops[0]:
            jobs += lower_region(context, region)
        elif op not in fused_ops:
            jobs += lower_op(context, op)
    return jobs

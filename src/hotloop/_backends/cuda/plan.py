"""The layered and the fused plan: jobs, and a launch for each set of independent ones.

The layered plan has a job for each op or row group. In the fused plan, one job runs a whole region.
Planning needs no GPU, only its `Limits`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from hotloop._backends.cuda import placement
from hotloop._backends.cuda.job import Job, Launch, Scratch, Stored, threads_of
from hotloop._backends.cuda.lowering.ahead import gather_ahead, gather_next_batch
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.dispatch import lower_op
from hotloop._backends.cuda.lowering.gradients import with_sums
from hotloop._backends.cuda.lowering.pointwise import gather
from hotloop._backends.cuda.lowering.row_groups import (
    find_groups,
    lower_group,
    with_light_epilogues,
    with_rounded_rows,
)
from hotloop._backends.cuda.lowering.step import advance
from hotloop._backends.cuda.lowering.update import round_weights
from hotloop._backends.cuda.schedule import schedule
from hotloop._backends.cuda.tiling import Tiling
from hotloop._graph import ops
from hotloop._graph.buffers import BufferPlan, plan_buffers
from hotloop._graph.fusion import from_weights_alone
from hotloop._graph.values import Parameter, Tensor
from hotloop._graph.verifier import verify_plan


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

    @property
    def stores_gradients(self) -> bool:
        """In the model's storage."""
        values = (argument.value for launch in self.launches for argument in launch.arguments)
        return any(isinstance(value, Stored) and value.buffer == "gradients" for value in values)

    def most_shared_bytes(self, source: str) -> int:
        """Launches of one kernel differ in how much they ask for to keep their blocks apart."""
        return max(launch.shared_bytes for launch in self.launches if launch.source == source)


def make_plan(context: Context, regions: Sequence[Job] = ()) -> Plan:
    """`regions` are the jobs of fused regions. The ops that none covers run layered."""
    context = with_light_epilogues(_covered_by(context, regions))
    covered = [job.covers for job in regions]
    all_ops = context.graph.stages.values()
    groups = [each for stage in all_ops for each in find_groups(stage, covered)]
    context = with_rounded_rows(context, groups)
    regions = [*regions, *(lower_group(context, group) for group in groups)]
    context = _covered_by(context, regions)
    context, ahead = gather_ahead(context)
    stages, all_jobs = {}, []
    for name, stage in context.graph.stages.items():
        jobs = _lower(context, stage, regions, ahead)
        sets = schedule(jobs)
        for job in (job for job in jobs if ahead in job.covers):
            placement.move_to_idle_launch(sets, job, context.limits)
        placement.defer_from_full_launches(sets, jobs, context.limits)
        stages[name] = _launches(context, sets)
        all_jobs += jobs
    written = (value for job in all_jobs for value in job.writes if isinstance(value, Parameter))
    updated = [parameter for parameter in written if parameter.is_trained]
    verify_plan(context.graph, [op for job in all_jobs for op in job.covers], updated)

    first_jobs = [gather(context, ahead)] if ahead else []
    copies = dict.fromkeys(copy for copy, _ in context.rounded_weights.values())
    first_jobs += [round_weights(context, copy) for copy in copies]
    prologue = _launches(context, [first_jobs] if first_jobs else [])

    launches = [*prologue, *(launch for stage in stages.values() for launch in stage)]
    timeline = [[argument.value for argument in launch.arguments] for launch in launches]
    sizes: dict[Hashable, int] = {
        value: context.nbytes(value)
        for in_use in timeline
        for value in in_use
        if isinstance(value, Tensor | Scratch)
    }
    lasting = {*context.graph.lasting, *(a.value for job in first_jobs for a in job.arguments)}
    buffers = plan_buffers(timeline, sizes, lasting)
    tilings = [job.tiling for job in all_jobs if job.tiling]
    return Plan(stages, prologue, buffers, context.rounded_tensors, tilings)


def _covered_by(context: Context, jobs: Sequence[Job]) -> Context:
    return replace(context, fused_ops=frozenset(op for job in jobs for op in job.covers))


def _launches(context: Context, sets: Sequence[Sequence[Job]]) -> list[Launch]:
    """The last launch writes the record, and a step's first launch the prepared copy of it."""
    launches, limits = [], context.limits
    for index, jobs in enumerate(sets):
        is_last = index == len(sets) - 1
        following = sets[(index + 1) % len(sets)]
        if is_last and context.update:
            # The next step's first blocks have nothing to load, so may start only if kept apart.
            admits_next = placement.bytes_to_spread(following, limits) > 0
        else:
            admits_next = is_last or not placement.would_crowd(following, limits)
        preamble = context.preamble(threads_of(jobs), admits_next)
        is_prepared = context.updates_directly and is_last and index > 0
        record = context.rules.prepared if is_prepared else Stored("record")
        written = frozenset(value for job in sets[index - 1] for value in job.writes)
        least_bytes = placement.bytes_to_spread(jobs, limits)
        are_settled = index > 0 and record not in written
        launches.append(Launch(preamble, jobs, record, are_settled, written, least_bytes))
    return launches


def _lower(
    context: Context, stage: Sequence[ops.Op], regions: Sequence[Job], ahead: ops.Fused | None
) -> list[Job]:
    """In the order in which they get their places in the launches."""
    from_weights = set(from_weights_alone(stage))

    def rank(op: ops.Op) -> int:
        if isinstance(op, ops.Update):  # so that the first launch prepares it
            return -2
        if op in from_weights:
            return -1
        if op in context.fused_ops or isinstance(op, ops.ConvolveWeightGradient):
            return 1
        if op is ahead:
            return 3
        if isinstance(ops.unfused(op), ops.Gather | ops.SumWeights):
            return 0
        return 2 if isinstance(op, ops.GradientOp) else 1

    # A convolution's weight gradient directly follows its input gradient, which frees `grad`.
    places = {
        op: i + 1.5 * isinstance(op, ops.ConvolveWeightGradient) for i, op in enumerate(stage)
    }
    by_first_op = {job.covers[0]: job for job in regions}
    partial_sums = {sums: parts for job in regions for sums, parts in job.partial_sums.items()}
    jobs: list[Job] = []
    covered: set[ops.Op] = set()
    for op in sorted(stage, key=lambda op: (rank(op), places[op])):
        if op in context.fused_ops:
            jobs += [by_first_op[op]] if op in by_first_op else []
        elif ahead and op is ahead:
            jobs.append(gather_next_batch(context, ahead))
        elif not isinstance(op, ops.Advance) and op not in covered:
            jobs += (new := lower_op(context, op, partial_sums))
            covered.update(each for job in new for each in job.covers)
            partial_sums.update(each for job in new for each in job.partial_sums.items())
    jobs = with_sums(context, jobs)
    return jobs + [advance(context, op, jobs) for op in stage if isinstance(op, ops.Advance)]

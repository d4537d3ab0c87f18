"""The jobs that sum an update's squared norms, and how later ones read those and the loss scale."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch, Stored
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph.values import Gradient, Parameter

_SQUARES_A_THREAD = 16


@dataclass(frozen=True, eq=False)
class NormParts(Scratch):
    """A double for each block of its jobs. Each warp that needs the norm adds those itself."""

    index: int  # among the update's norms


def spans_of(
    context: Context, parameters: Iterable[Parameter]
) -> Iterator[tuple[range, list[Parameter]]]:
    placements = context.layout.placements
    ordered = sorted(parameters, key=lambda parameter: placements[parameter].offset)
    offsets = [placements[parameter].offset for parameter in ordered]
    for span in context.layout.spans(ordered):
        first, end = (bisect.bisect_left(offsets, each) for each in (span.start, span.stop))
        yield span, ordered[first:end]


def summing_blocks(context: Context, size: int) -> int:
    return min(context.limits.multiprocessors, math.ceil(size / (THREADS * _SQUARES_A_THREAD)))


def sum_squares(
    context: Context, index: int, parameters: Iterable[Parameter]
) -> tuple[NormParts, list[Job]]:
    spans = list(spans_of(context, parameters))
    counts = [summing_blocks(context, len(span)) for span, _ in spans]
    squares, jobs, first = NormParts(8 * sum(counts), index), [], 0
    for (span, members), blocks in zip(spans, counts, strict=True):
        job = Job("SumSquares", "update.cuh", blocks, blocks_a_multiprocessor=SMALL_JOBS)
        job.reads, job.writes = [*map(Gradient, members)], [squares]
        arguments = [
            job.argument("Real*", Stored("gradients", span.start)),
            job.argument("int64", len(span)),
            job.argument("double*", squares, 8 * first),
        ]
        jobs.append(job.calling("sum_squares", [], "block", *arguments))
        first += blocks
    return squares, jobs


def unscale(context: Context, job: Job) -> str:
    """What makes true gradients of the stored ones."""
    if not context.loss_scale:
        return "Real(1)"
    return job.reading("Prepared*", context.rules.prepared) + "->unscale"


def declare_norms(context: Context, job: Job, norms: Sequence[NormParts]) -> list[str]:
    """As norm0, norm1, ..."""
    lines = []
    for own, norm in enumerate(norms):
        arguments = [job.reading("double*", norm), job.argument("int", norm.nbytes // 8)]
        arguments += [unscale(context, job)] if context.loss_scale else []
        lines.append(f"const Real norm{own} = {emitter.call('squared_norm', [], *arguments)};")
    return lines

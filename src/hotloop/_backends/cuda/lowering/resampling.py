"""The job of resampling.cuh."""

import numpy as np

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.operands import InMemory
from hotloop._backends.cuda.lowering.row_loop import loop_over_rows
from hotloop._graph import ops
from hotloop._graph.resampling import Stencil
from hotloop._graph.values import FrozenArray


def resample(context: Context, op: ops.Fused) -> Job:
    producer, job = op.producer, job_for(op, "resampling.cuh")
    assert isinstance(producer, ops.Resample)
    stencils = (_stencil(context, job, each) for each in (producer.y, producer.x))
    call = emitter.call("resample", [], InMemory(context, job)(producer.input), *stencils)
    loads = producer.y.taps * producer.x.taps
    return loop_over_rows(context, job, op.epilogue, "resample", call, loads)


def _stencil(context: Context, job: Job, stencil: Stencil) -> str:
    sizes = f"<{stencil.sources}, {stencil.positions}, {stencil.taps}>"
    repeats = -(-stencil.positions // stencil.sources)
    even_firsts = np.arange(stencil.positions) // repeats * stencil.taps
    if (stencil.weights.array == 1).all() and (stencil.firsts.array == even_firsts).all():
        return f"EvenStencil{sizes}{{}}"
    weights = FrozenArray(stencil.weights.array, f"f{context.unit.sum_itemsize}")
    tables = job.argument("const int*", stencil.firsts), job.argument("const Real*", weights)
    return f"StoredStencil{sizes}{{{{}}, {', '.join(tables)}}}"

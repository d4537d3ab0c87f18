"""The loop that each thread of the pool runs, in Numba. It reads the network from tables.

A phase's work is cut into fixed partitions. A thread claims its own first, then steals any that
nobody has started. So a descheduled thread holds nobody up, and the bits depend only on the number
of partitions. Whoever finishes a phase's last partition closes the phase and opens the next.
"""

import math

import numba
from numba import uint64

from hotloop._backends.cpu import intrinsics as cpu
from hotloop._backends.cpu.records import CHUNK, CLAIM_STRIDE, JOB, PHASE, STOPPED, PhaseKind
from hotloop._backends.records import COUNTERS, HISTORY_LENGTH, RUN, field_offset
from hotloop._graph.ops import WEIGHT_SUM

_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_job_at, _phase_at, _chunk_at, _run_at, _counters_at = map(
    cpu.record_reader, (JOB, PHASE, CHUNK, RUN, COUNTERS)
)
_PHASE, _FINISHED, _CANCELLED = (
    field_offset(JOB, name) for name in ("phase", "finished_partitions", "cancelled")
)
_JOB_TOTALS, _CHUNK_TOTALS, _RUN_TOTALS = (field_offset(r, "totals") for r in (JOB, CHUNK, RUN))
_CHUNK_BYTES, _PHASE_BYTES = CHUNK.itemsize, PHASE.itemsize
_MEAN_WEIGHTS, _OWN_ROWS, _ALL_ROWS, _ONCE = map(int, PhaseKind)
# A few microseconds. After that a waiting thread looks for work, and gives its core away.
_SPINS_BEFORE_STEALING = 200


def thread_main_ir() -> tuple[str, str]:
    function = numba.cfunc("void(int64, int64)", error_model="numpy")(thread_main)
    return function.inspect_llvm(), function.native_name


def thread_main(address: int, thread: int) -> None:
    job = _job_at(address)
    float_mode = cpu.flush_denormals()
    is_stealing = False  # from a thread that missed the last phase, and is likely still absent
    while True:
        phase = cpu.load_acquire(address + _PHASE)
        if phase == STOPPED:
            break
        _try_partitions(address, phase, thread, job.threads)
        spins = _SPINS_BEFORE_STEALING if is_stealing else 0
        is_stealing = False
        while cpu.load_acquire(address + _PHASE) == phase:
            if spins < _SPINS_BEFORE_STEALING:
                cpu.pause()
            elif spins == _SPINS_BEFORE_STEALING:
                is_stealing = _try_partitions(address, phase, 0, 1)
            else:
                cpu.call(job.yield_processor, 0, 0)
            spins += 1
    cpu.restore_float_mode(float_mode)


@_compiled
def _try_partitions(address: int, phase: int, partition: int, step: int) -> bool:
    """Do the unclaimed ones of partition, partition + step, ... Returns whether there was one."""
    job = _job_at(address)
    did_any = False
    while partition < job.partitions:
        claim = job.claims + 8 * CLAIM_STRIDE * partition
        if cpu.load_acquire(claim) == phase and cpu.increment_from(claim, phase):
            did_any = True
            _do_partition(address, phase % job.phase_count, partition)
            if cpu.increment(address + _FINISHED) == (phase + 1) * job.partitions:
                goes_on = _close_phase(address, phase)
                cpu.store_release(address + _PHASE, phase + 1 if goes_on else STOPPED)
        partition += step
    return did_any


@_compiled
def _do_partition(address: int, number: int, partition: int) -> None:
    job = _job_at(address)
    run, counters = _run_at(job.run), _counters_at(job.counters)
    phase = _phase_at(job.phases + number * _PHASE_BYTES)
    chunk_address = job.chunks + partition * _CHUNK_BYTES
    chunk = _chunk_at(chunk_address)
    chunk.seed, chunk.draws, chunk.step = run.seed, counters.draws, counters.step

    first, last = 0, phase.rows if phase.rows else run.rows
    if phase.kind <= _OWN_ROWS:
        first, last = last * partition // job.partitions, last * (partition + 1) // job.partitions
        weight_sum = _weight_sum(address)
        chunk.inverse_weight_sum = 1 / weight_sum if weight_sum > 0 else 0.0
        for slot in range(job.total_count):
            cpu.floats_at(chunk_address + _CHUNK_TOTALS)[slot] = 0.0
    first_calls, calls = cpu.table_at(job.first_calls), cpu.table_at(job.calls)
    entry = number * job.partitions + partition
    chunk.accumulates = 0
    # A partition without rows still makes its calls once, to clear its gradients.
    while True:
        chunk.rows = last - first if phase.kind == _ONCE else min(phase.chunk_rows, last - first)
        chunk.batch_row = first
        chunk.tensor_row = first if phase.is_whole else 0
        index = first_calls[entry]
        while index < first_calls[entry + 1]:
            cpu.call(calls[2 * index], calls[2 * index + 1], chunk_address)
            index += 1
        first += chunk.rows
        chunk.accumulates = 1
        if first == last or cpu.load_acquire(address + _CANCELLED):
            return


@_compiled
def _weight_sum(address: int) -> float:
    job = _job_at(address)
    if _phase_at(job.phases).kind == _MEAN_WEIGHTS:
        return float(cpu.floats_at(address + _JOB_TOTALS)[WEIGHT_SUM])
    return float(_run_at(job.run).rows)


@_compiled
def _close_phase(address: int, phase: int) -> bool:
    """The work between phases, which one thread does. Returns whether to go on."""
    job = _job_at(address)
    run, totals = _run_at(job.run), cpu.floats_at(address + _JOB_TOTALS)
    kind = _phase_at(job.phases + phase % job.phase_count * _PHASE_BYTES).kind
    if kind != _ONCE and cpu.load_acquire(address + _CANCELLED):
        return False  # before the update, so the step has changed nothing
    if kind <= _OWN_ROWS:
        for slot in range(job.total_count):
            total = totals[slot]
            for partition in range(job.partitions):
                total += cpu.floats_at(job.chunks + partition * _CHUNK_BYTES + _CHUNK_TOTALS)[slot]
            totals[slot] = total
            if job.training_slots >> uint64(slot) & uint64(1) and not math.isfinite(total):
                run.diverged = 1
                return False
    if (phase + 1) % job.phase_count:
        return True
    if job.advances:
        _advance(address)
    for slot in range(job.total_count):
        totals[slot] = 0.0
    return bool(phase + 1 < job.steps * job.phase_count and not run.overflowed)


@_compiled
def _advance(address: int) -> None:
    job = _job_at(address)
    run, counters = _run_at(job.run), _counters_at(job.counters)
    counters.step += job.counts_steps
    counters.draws += job.counts_draws
    run.steps += 1
    of_step, of_pass = cpu.floats_at(address + _JOB_TOTALS), cpu.floats_at(job.run + _RUN_TOTALS)
    of_step[WEIGHT_SUM] = _weight_sum(address)
    for slot in range(job.total_count):
        of_pass[slot] += of_step[slot]
    run.position += run.rows
    if run.position == run.dataset_rows:
        row = cpu.floats_at(job.history + run.passes % HISTORY_LENGTH * job.total_count * 8)
        for slot in range(job.total_count):
            row[slot], of_pass[slot] = of_pass[slot], 0.0
        run.position = 0
        run.passes += 1
        counters.epoch += run.shuffle
    run.rows = min(run.batch_size, run.dataset_rows - run.position)

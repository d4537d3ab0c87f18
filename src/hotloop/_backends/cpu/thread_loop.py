"""The loop that each thread of the pool runs, in Numba. It reads the network from tables.

A phase's work is cut into fixed partitions. A thread claims its own first, then steals any that
nobody has started. So a descheduled thread holds nobody up, and the bits depend only on the number
of partitions. Whoever finishes a phase's last partition closes the phase and opens the next.
"""

import math
from typing import Any

import numba
from numba import uint64

from hotloop._backends.cpu import intrinsics as cpu
from hotloop._backends.cpu.kernel import CHUNK
from hotloop._backends.cpu.thread_pool import CLAIM_STRIDE, JOB, STOPPED, PhaseKind
from hotloop._backends.records import COUNTERS, HISTORY_LENGTH, RUN, TOTALS, field_offset
from hotloop._graph import random

_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_job_at, _chunk_at, _run_at, _counters_at, _totals_at = map(
    cpu.record_reader, (JOB, CHUNK, RUN, COUNTERS, TOTALS)
)
_PHASE, _FINISHED, _CANCELLED = (
    field_offset(JOB, name) for name in ("phase", "finished_partitions", "cancelled")
)
_CHUNK_BYTES, _TOTALS_BYTES = CHUNK.itemsize, TOTALS.itemsize
_MEAN_WEIGHTS, _OWN_ROWS, _ALL_ROWS, _ONCE = map(int, PhaseKind)
# A few microseconds. After that a waiting thread looks for work, and gives its core away.
_SPINS_BEFORE_STEALING = 200

_WORD, _ONE, _HALF = uint64(random.WORD), uint64(1), uint64(32)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(uint64, random.PHILOX_MULTIPLIERS)
_LOW_KEY_STEP, _HIGH_KEY_STEP = map(uint64, random.PHILOX_KEY_STEPS)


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
            _do_partition(address, phase % job.phases, partition)
            if cpu.increment(address + _FINISHED) == (phase + 1) * job.partitions:
                goes_on = _close_phase(address, phase)
                cpu.store_release(address + _PHASE, phase + 1 if goes_on else STOPPED)
        partition += step
    return did_any


@_compiled
def _do_partition(address: int, phase: int, partition: int) -> None:
    job = _job_at(address)
    run, counters = _run_at(job.run), _counters_at(job.counters)
    kind = cpu.table_at(job.kinds)[phase]
    chunk_address = job.chunks + partition * _CHUNK_BYTES
    chunk = _chunk_at(chunk_address)
    chunk.seed, chunk.draws, chunk.step = run.seed, counters.draws, counters.step
    chunk.loss = chunk.hits = chunk.weight_sum = 0.0
    weight_sum = job.weight_sum if cpu.table_at(job.kinds)[0] == _MEAN_WEIGHTS else float(run.rows)
    chunk.inverse_weight_sum = 1 / weight_sum if weight_sum > 0 else 0.0

    takes_own_rows = kind <= _OWN_ROWS
    first = run.rows * partition // job.partitions if takes_own_rows else 0
    last = run.rows * (partition + 1) // job.partitions if takes_own_rows else run.rows
    first_calls, calls = cpu.table_at(job.first_calls), cpu.table_at(job.calls)
    entry = phase * job.partitions + partition
    chunk.accumulates = 0
    # A partition without rows still makes its calls once, to clear its gradients.
    while True:
        chunk.rows = last - first if kind == _ONCE else min(job.chunk_rows, last - first)
        chunk.batch_row = first
        chunk.tensor_row = first if job.holds_whole_batch else 0
        if takes_own_rows:
            _compute_row_indices(
                run, counters.epoch, run.position + first, chunk.rows, chunk.indices
            )
        index = first_calls[entry]
        while index < first_calls[entry + 1]:
            cpu.call(calls[2 * index], calls[2 * index + 1], chunk_address)
            index += 1
        first += chunk.rows
        chunk.accumulates = 1
        if first == last or cpu.load_acquire(address + _CANCELLED):
            return


@_compiled
def _close_phase(address: int, phase: int) -> bool:
    """The work between phases, which one thread does. Returns whether to go on."""
    job = _job_at(address)
    run = _run_at(job.run)
    kind = cpu.table_at(job.kinds)[phase % job.phases]
    if kind != _ONCE and cpu.load_acquire(address + _CANCELLED):
        return False  # before the update, so the step has changed nothing
    if kind <= _OWN_ROWS:
        loss = hits = weight_sum = 0.0
        for partition in range(job.partitions):
            chunk = _chunk_at(job.chunks + partition * _CHUNK_BYTES)
            loss, hits, weight_sum = (
                loss + chunk.loss,
                hits + chunk.hits,
                weight_sum + chunk.weight_sum,
            )
        if kind == _MEAN_WEIGHTS:
            job.weight_sum = weight_sum
        job.loss, job.hits = job.loss + loss, job.hits + hits
        if job.counts_steps and not math.isfinite(loss):
            run.diverged = 1
            return False
    if (phase + 1) % job.phases:
        return True
    _advance(job, run)
    return bool(phase + 1 < job.steps * job.phases and not run.overflowed)


@_compiled
def _advance(job: Any, run: Any) -> None:
    counters = _counters_at(job.counters)
    counters.step += job.counts_steps
    counters.draws += job.counts_draws
    run.steps += 1
    run.loss += job.loss
    run.hits += job.hits
    job.loss = job.hits = 0.0
    run.weight_sum += job.weight_sum if cpu.table_at(job.kinds)[0] == _MEAN_WEIGHTS else run.rows
    run.position += run.rows
    if run.position == run.dataset_rows:
        totals = _totals_at(job.history + run.passes % HISTORY_LENGTH * _TOTALS_BYTES)
        totals.loss, totals.weight_sum, totals.hits = run.loss, run.weight_sum, run.hits
        run.loss = run.weight_sum = run.hits = 0.0
        run.position = 0
        run.passes += 1
        counters.epoch += run.shuffle
    run.rows = min(run.batch_size, run.dataset_rows - run.position)


@_compiled
def _compute_row_indices(run: Any, epoch: int, position: int, count: int, address: int) -> None:
    """`random.shuffled`."""
    indices = cpu.table_at(address)
    if not run.shuffle:
        for row in range(count):
            indices[row] = position + row
        return
    keys = _shuffle_keys(run.seed, uint64(epoch))
    bits = 0
    while (run.dataset_rows - 1) >> bits:
        bits += 1
    low_bits = uint64(max(1, bits // 2))
    highs = (uint64(run.dataset_rows - 1) >> low_bits) + _ONE
    # The first loop has no branch, so that it runs in vectors.
    for row in range(count):
        indices[row] = _permute(uint64(position + row), low_bits, highs, keys)
    for row in range(count):
        while indices[row] >= run.dataset_rows:
            indices[row] = _permute(uint64(indices[row]), low_bits, highs, keys)


@_compiled
def _shuffle_keys(seed: Any, epoch: Any) -> Any:
    a, b, c, d = (
        uint64(0),
        uint64(0),
        epoch & _WORD,
        uint64(random.SHUFFLE_STREAM << 16) | epoch >> _HALF,
    )
    low_key, high_key = seed & _WORD, seed >> _HALF
    for _ in range(random.PHILOX_ROUNDS):
        first, second = a * _FIRST_MULTIPLIER, c * _SECOND_MULTIPLIER
        a, b = (second >> _HALF) ^ b ^ low_key, second & _WORD
        c, d = (first >> _HALF) ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + _LOW_KEY_STEP) & _WORD, (high_key + _HIGH_KEY_STEP) & _WORD
    return a, b, c, d


@_compiled
def _permute(position: Any, low_bits: Any, highs: Any, keys: Any) -> Any:
    lows = _ONE << low_bits
    high, low = position >> low_bits, position & (lows - _ONE)
    for key in keys:
        low = (low + (_scramble(high, key) << low_bits >> _HALF)) & (lows - _ONE)
        high += _scramble(low, key ^ _WORD) * (highs & _WORD) >> _HALF
        high = high - highs if high >= highs else high
    return high << low_bits | low


@_compiled
def _scramble(value: Any, key: Any) -> Any:
    mixed = ((value + key) & _WORD) * _FIRST_MULTIPLIER & _WORD
    return (mixed ^ (mixed >> uint64(15))) * _SECOND_MULTIPLIER & _WORD

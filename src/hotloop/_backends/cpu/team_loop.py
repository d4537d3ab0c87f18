"""The loop that each thread of the team runs, in Numba. The network is data to it.

A phase's work is cut into fixed shares. A thread claims its own share first, then any that nobody
has started. So a thread that the system has set aside holds nobody up, and the bits depend on the
number of shares alone. Whoever finishes a phase's last share closes it and opens the next.
"""

import math
from typing import Any

import numba
from numba import uint64

from hotloop._backends.cpu import intrinsics as cpu
from hotloop._backends.cpu.kernel import CHUNK
from hotloop._backends.cpu.team import CLAIM_STRIDE, STOPPED, TEAM, PhaseKind
from hotloop._backends.records import COUNTERS, HISTORY_LENGTH, RUN, TOTALS, field_offset
from hotloop._graph import random

_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_team_at, _chunk_at, _run_at, _counters_at, _totals_at = map(
    cpu.record_reader, (TEAM, CHUNK, RUN, COUNTERS, TOTALS)
)
_PHASE, _FINISHED, _CANCELLED = (
    field_offset(TEAM, name) for name in ("phase", "finished_shares", "cancelled")
)
_CHUNK_BYTES, _TOTALS_BYTES = CHUNK.itemsize, TOTALS.itemsize
_MEAN_WEIGHTS, _OWN_ROWS, _ALL_ROWS, _ONCE = map(int, PhaseKind)
# A few microseconds. After that a waiting thread looks for work, and gives its core away.
_PATIENT_SPINS = 200

_WORD, _ONE, _HALF = uint64(random.WORD), uint64(1), uint64(32)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(uint64, random.PHILOX_MULTIPLIERS)
_LOW_KEY_STEP, _HIGH_KEY_STEP = map(uint64, random.PHILOX_KEY_STEPS)


def member_ir() -> tuple[str, str]:
    function = numba.cfunc("void(int64, int64)", error_model="numpy")(member)
    return function.inspect_llvm(), function.native_name


def member(address: int, thread: int) -> None:
    team = _team_at(address)
    float_mode = cpu.flush_denormals()
    is_covering = False  # for a thread that was absent in the last phase, and likely still is
    while True:
        phase = cpu.load_acquire(address + _PHASE)
        if phase == STOPPED:
            break
        _try_shares(address, phase, thread, team.threads)
        spins = _PATIENT_SPINS if is_covering else 0
        is_covering = False
        while cpu.load_acquire(address + _PHASE) == phase:
            if spins < _PATIENT_SPINS:
                cpu.pause()
            elif spins == _PATIENT_SPINS:
                is_covering = _try_shares(address, phase, 0, 1)
            else:
                cpu.call(team.yield_processor, 0, 0)
            spins += 1
    cpu.restore_float_mode(float_mode)


@_compiled
def _try_shares(address: int, phase: int, share: int, step: int) -> bool:
    """Do the unclaimed ones of share, share + step, ... Returns whether there was one."""
    team = _team_at(address)
    did_any = False
    while share < team.shares:
        claim = team.claims + 8 * CLAIM_STRIDE * share
        if cpu.load_acquire(claim) == phase and cpu.increment_from(claim, phase):
            did_any = True
            _do_share(address, phase % team.phases, share)
            if cpu.increment(address + _FINISHED) == (phase + 1) * team.shares:
                goes_on = _close_phase(address, phase)
                cpu.store_release(address + _PHASE, phase + 1 if goes_on else STOPPED)
        share += step
    return did_any


@_compiled
def _do_share(address: int, phase: int, share: int) -> None:
    team = _team_at(address)
    run, counters = _run_at(team.run), _counters_at(team.counters)
    kind = cpu.table_at(team.kinds)[phase]
    chunk_address = team.chunks + share * _CHUNK_BYTES
    chunk = _chunk_at(chunk_address)
    chunk.seed, chunk.draws, chunk.step = run.seed, counters.draws, counters.step
    chunk.loss = chunk.hits = chunk.weight_sum = 0.0
    weight_sum = (
        team.weight_sum if cpu.table_at(team.kinds)[0] == _MEAN_WEIGHTS else float(run.rows)
    )
    chunk.inverse_weight_sum = 1 / weight_sum if weight_sum > 0 else 0.0

    takes_own_rows = kind <= _OWN_ROWS
    first = run.rows * share // team.shares if takes_own_rows else 0
    last = run.rows * (share + 1) // team.shares if takes_own_rows else run.rows
    first_calls, calls = cpu.table_at(team.first_calls), cpu.table_at(team.calls)
    entry = phase * team.shares + share
    chunk.accumulates = 0
    # A share without rows still makes its calls once, to clear its gradients.
    while True:
        chunk.rows = last - first if kind == _ONCE else min(team.chunk_rows, last - first)
        chunk.batch_row = first
        chunk.tensor_row = first if team.holds_whole_batch else 0
        if takes_own_rows:
            _find_rows(run, counters.epoch, run.position + first, chunk.rows, chunk.indices)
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
    team = _team_at(address)
    run = _run_at(team.run)
    kind = cpu.table_at(team.kinds)[phase % team.phases]
    if kind != _ONCE and cpu.load_acquire(address + _CANCELLED):
        return False  # before the update, so the step has changed nothing
    if kind <= _OWN_ROWS:
        loss = hits = weight_sum = 0.0
        for share in range(team.shares):
            chunk = _chunk_at(team.chunks + share * _CHUNK_BYTES)
            loss, hits, weight_sum = (
                loss + chunk.loss,
                hits + chunk.hits,
                weight_sum + chunk.weight_sum,
            )
        if kind == _MEAN_WEIGHTS:
            team.weight_sum = weight_sum
        team.loss, team.hits = team.loss + loss, team.hits + hits
        if team.counts_steps and not math.isfinite(loss):
            run.diverged = 1
            return False
    if (phase + 1) % team.phases:
        return True
    _advance(team, run)
    return bool(phase + 1 < team.steps * team.phases and not run.overflowed)


@_compiled
def _advance(team: Any, run: Any) -> None:
    counters = _counters_at(team.counters)
    counters.step += team.counts_steps
    counters.draws += team.counts_draws
    run.steps += 1
    run.loss += team.loss
    run.hits += team.hits
    team.loss = team.hits = 0.0
    run.weight_sum += team.weight_sum if cpu.table_at(team.kinds)[0] == _MEAN_WEIGHTS else run.rows
    run.position += run.rows
    if run.position == run.dataset_rows:
        totals = _totals_at(team.history + run.passes % HISTORY_LENGTH * _TOTALS_BYTES)
        totals.loss, totals.weight_sum, totals.hits = run.loss, run.weight_sum, run.hits
        run.loss = run.weight_sum = run.hits = 0.0
        run.position = 0
        run.passes += 1
        counters.epoch += run.shuffle
    run.rows = min(run.batch_size, run.dataset_rows - run.position)


@_compiled
def _find_rows(run: Any, epoch: int, position: int, count: int, address: int) -> None:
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

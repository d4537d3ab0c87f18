"""Formulas, buffer planning and randomness."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotloop._graph import random
from hotloop._graph.buffers import plan_buffers
from hotloop._graph.expr import exp
from hotloop._graph.formula import trace
from hotloop._graph.numpy_emitter import evaluate


def test_tracing_drops_dead_and_repeated_steps():
    formula = trace(lambda x, y: (exp(y), exp(x) * exp(x))[1], 2)
    assert [step.operation for step in formula.steps] == ["exp", "multiply"]
    assert formula.uses(0) and not formula.uses(1)
    assert evaluate(trace(lambda x: formula(x + 1, x), 1), -1.0) == [1]
    with pytest.raises(TypeError, match="use where"):
        trace(lambda x: max(x, 0), 1)


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=12),
    st.sets(st.integers(0, 9)),
    st.booleans(),
)
def test_values_in_use_together_never_share_memory(timeline, lasting, equal_sizes_only):
    sizes = {value: (1, 512, 700, 3000)[value % 4] for in_use in timeline for value in in_use}
    plan = plan_buffers(timeline, sizes, lasting, equal_sizes_only=equal_sizes_only)
    uses = {value: [i for i, in_use in enumerate(timeline) if value in in_use] for value in sizes}
    for value, (slot, start, stop) in plan.places.items():
        assert start % 512 == 0 <= start and start + sizes[value] == stop <= plan.slot_bytes[slot]
    for a, b in itertools.combinations(sizes, 2):
        first, second = sorted(map(plan.places.get, (a, b)))
        if first.slot == second.slot and first.stop > second.start:
            assert (uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0]) and not {a, b} & lasting
            assert first == second or not equal_sizes_only


def test_small_values_lie_side_by_side_where_a_large_one_was():
    sizes = {"large": 4096, "a": 2048, "b": 1024, "c": 1024}
    assert plan_buffers([["large"], ["a", "b", "c"]], sizes, ()).nbytes == 4096


def test_a_sequence_of_ops_needs_two_slots():
    assert (
        plan_buffers([(i, i + 1) for i in range(9)], dict.fromkeys(range(10), 5), ()).nbytes == 10
    )


def test_philox_gives_the_published_answers():
    """From the known-answer vectors of its authors' Random123 library."""
    assert random.philox(0, 0, 0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits_of_pi = random.philox(
        0x299F31D0_A4093822, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344
    )
    assert digits_of_pi == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@given(st.integers(1, 70_000), st.integers(0, 2**64 - 1), st.integers(0, 2**40))
def test_the_shuffle_visits_every_row_once(rows, seed, epoch):
    np.testing.assert_array_equal(
        np.sort(random.shuffled(np.arange(rows), rows, seed, epoch)), np.arange(rows)
    )


@pytest.mark.parametrize("rows", [3, 10, 33])
def test_the_shuffle_favours_no_pair_of_neighbours(rows):
    epochs, pairs = 3000, rows * (rows - 1)
    firsts = np.array([random.shuffled([0, 1], rows, 7, epoch) for epoch in range(epochs)])
    counts = np.bincount(firsts @ [rows, 1], minlength=rows**2)[~np.eye(rows, dtype=bool).ravel()]
    chi_squared = np.sum((counts - epochs / pairs) ** 2) / (epochs / pairs)
    assert chi_squared < pairs + 4 * np.sqrt(2 * pairs)

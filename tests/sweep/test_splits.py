"""Copies stay on one side of a split, and the cases of a small input space do not."""

import numpy as np
import pytest

import hotloop as hl
from hotloop._graph import random
from hotloop._sweep.splits import copy_groups, fold_rows, holdout_rows


def groups_of(x, y):
    """Arrays and columns must agree."""
    groups = copy_groups(x, y)
    columns = (column.astype(np.float64) for column in x.reshape(len(x), -1).T)
    np.testing.assert_array_equal(copy_groups(columns, [y.astype(np.float64)]), groups)
    return groups


RESAMPLINGS = {
    "twice": np.tile(np.arange(300), 2),
    "thirty times": np.repeat(np.arange(300), 30),
    "oversampled": np.concatenate([np.arange(300), np.tile(np.arange(6), 48)]),
    "bootstrap": np.random.default_rng(0).integers(0, 300, 900),
}
INPUTS = {
    "measurements": lambda rng: rng.normal(size=(300, 3)),
    "images": lambda rng: rng.integers(0, 256, (300, 1, 5, 5), np.uint8),
    "signs": lambda rng: rng.choice(np.float32([-1, 1]), (300, 41)),
    "categories": lambda rng: rng.integers(0, 6, (300, 12)),
}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("resampling", RESAMPLINGS)
def test_copies_stay_on_one_side(inputs, resampling):
    rng, origin = np.random.default_rng(1), RESAMPLINGS[resampling]
    x, y = INPUTS[inputs](rng)[origin], (origin < 6).astype(int)
    groups = groups_of(x, y)
    assert len(set(groups)) == len(set(origin)) == len(set(zip(groups, origin, strict=True)))
    folds = list(fold_rows(len(x), 5, 0, y, 0, groups))
    for trained, held in [holdout_rows("x", len(x), 0.2, 0, y, groups), *folds]:
        assert not set(origin[trained]) & set(origin[held])
        assert len(trained) + len(held) == len(x)
        assert 0.15 < len(held) / len(x) < 0.3
        assert set(y[trained]) == set(y[held]) == {0, 1}
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(len(x)))


def small_spaces():
    rng = np.random.default_rng(0)
    bits = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (5, 1))
    yield pytest.param(bits, bits[:, 0] ^ bits[:, 1], id="xor")
    people = rng.integers(0, [2, 3, 3], (900, 3))
    yield pytest.param(people, rng.random(900) < 0.3 + 0.4 * people[:, 0], id="sex and class")
    bits = rng.integers(0, 2, (4000, 8))
    yield pytest.param(bits, bits.sum(axis=1) % 2, id="parity")
    codes = rng.integers(0, 200, 4000)
    yield pytest.param(codes[:, None], codes % 7, id="lookup")
    yield pytest.param(np.eye(200)[codes], codes % 7, id="one-hot lookup")
    towns = rng.normal(size=(200, 4))
    yield pytest.param(towns[codes % 20], codes % 2, id="twenty towns")
    yield pytest.param(towns[codes % 100], rng.integers(0, 2, 4000), id="towns with noisy labels")


@pytest.mark.parametrize(("x", "y"), list(small_spaces()))
def test_the_cases_of_a_small_input_space_are_no_copies(x, y):
    assert len(set(groups_of(x, y))) == len(x)


def test_what_counts_as_identical():
    boxed = (np.uint64(0x7FF8 << 48) + np.uint64([1, 2, 1, 1, 1])).view(np.float64)
    x, y = np.stack([boxed, [0.0, 0.0, -0.0, 0.0, 5e-324]], axis=1), np.array([0, 0, 0, 1, 0])
    assert groups_of(x, y).tolist() == [0, 1, 0, 3, 4]
    for dtype in (str, object):
        assert copy_groups(x, np.array(list("aaaba"), dtype)).tolist() == [0, 1, 0, 3, 4]


@pytest.mark.parametrize("groups", [None, np.arange(103)[::-1]])
def test_without_copies_the_rows_are_those_that_checkpoints_were_made_with(groups):
    labels = np.random.default_rng(0).integers(0, 7, 103)
    order = random.split_order(103, 3, labels)
    for fold, (_, held) in enumerate(fold_rows(103, 4, 3, labels, 0, groups)):
        assert held.tolist() == sorted(order[fold::4])
    held = [order[i] for i in range(2, 103, 5) if labels[order[i]] == labels[order[i - 1]]]
    assert holdout_rows("x", 103, 0.2, 3, labels, groups)[1].tolist() == sorted(held)


def test_too_few_distinct_rows_are_refused():
    groups = np.arange(4) % 2
    with pytest.raises(hl.InputError, match=r"too few rows \(2, not counting copies\)"):
        holdout_rows("x", 4, 0.2, 0, None, groups)
    with pytest.raises(hl.InputError, match="there are 2, not counting copies"):
        next(fold_rows(4, 3, 0, None, 0, groups))


def test_no_row_is_a_copy_where_the_inputs_have_no_column():
    targets = np.array([0.0, 0, 1, 2, 3])
    assert copy_groups(iter(()), targets).tolist() == [0, 1, 2, 3, 4]
    assert copy_groups(iter(()), iter([targets])).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("ones", "is_copy"), [(1, False), (8, True)])
def test_empty_rows_of_sparse_data_are_copies_if_chance_gives_few(ones, is_copy):
    generator = np.random.default_rng(0)
    x = (generator.random((300, 200)) < ones / 200).astype(np.uint8)
    x[:2] = 0
    assert (groups_of(x, np.arange(300).clip(1))[1] == 0) == is_copy

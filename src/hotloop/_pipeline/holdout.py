"""Which of a data set's rows train, which choose the epoch, and which are only scored."""

import numbers
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._data.dataset import Dataset, Part
from hotloop._data.targets import labels, real_targets
from hotloop._images.read.images import Images
from hotloop._pipeline.raw_data import as_dataset
from hotloop._sweep.splits import copy_groups, holdout_rows

_USUAL_FRACTION = 0.2
# Rows that only choose the epoch, beside a test part, can be fewer than those that give a score.
_CHOOSING_FRACTION, _FEWEST_CHOOSING_ROWS, _MOST_CHOOSING_ROWS = 0.1, 500, 5000


def is_fraction(validation: Any) -> bool:
    return validation is None or isinstance(validation, numbers.Real)


def held_fraction(validation: Any) -> float:
    """0 where `validation` is other data."""
    if validation is None:
        return _USUAL_FRACTION
    return checks.fraction("validation", validation) if is_fraction(validation) else 0


def split_dataset(
    dataset: Dataset[Part | Images],
    whole: Part,
    validation: Any,
    seed: int,
    is_stratified: bool,
    as_format_1: bool,
    chooses_epoch: bool = True,
) -> tuple[Part, Part | Images | None, Part | Images | None]:
    """The training, validation and test rows. `whole` is the main part, decoded."""
    if not is_fraction(validation):
        other = as_dataset(validation, "the validation data")
        return whole, other.to_validate or other.to_score, None
    test, fraction, rows = None, held_fraction(validation), len(whole.x)
    if validation is None and (test := dataset.to_validate):
        if test is dataset.validation or as_format_1:
            return whole, test, None
        if not chooses_epoch:
            return whole, None, test
        wanted = min(max(_CHOOSING_FRACTION * rows, _FEWEST_CHOOSING_ROWS), _MOST_CHOOSING_ROWS)
        fraction = min(fraction, wanted / rows)
    if not fraction:
        return whole, None, None
    y = whole.targets
    y = np.unique(labels(y), return_inverse=True)[1] if is_stratified else real_targets(y)
    if test and is_stratified and 2 * (y.max() + 1) > rows:  # no class has a row to spare
        return whole, None, test
    groups = None if as_format_1 else copy_groups(whole.x, y)
    strata = y if is_stratified else None
    trained, held = holdout_rows(whole.name, rows, fraction, seed, strata, groups)
    return whole.take(trained), whole.take(held), test

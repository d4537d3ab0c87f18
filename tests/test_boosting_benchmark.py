"""The benchmark of tables measures what it says."""

import sys

import numpy as np
import pytest

from benchmarks.boosting import comparison
from benchmarks.boosting.generated import COLUMNS, generated_table


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_log_loss_is_of_the_right_classes():
    table = generated_table(900)
    assert table.shape == (900, COLUMNS)
    # As text, 10 sorts before 9.
    table = table[["x0", "colour"]].assign(y=np.where(table["x0"] > 0, 9, 10))
    results = comparison.race(
        table[:600], table[600:], "y", "classification", "cpu", ["hotloop"], 1
    )
    assert results["hotloop"].error < 0.1 and results["hotloop"].coverage is None

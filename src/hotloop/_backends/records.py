"""The records that let a loop run without Python. Every backend reads them in these layouts."""

import numpy as np

from hotloop._graph.values import Source

MOST_SETTINGS = 16
HISTORY_LENGTH = 1024

# A model's counters. With the seed, they are all of its random state.
COUNTERS = np.dtype(
    [
        ("step", "i8"),  # optimizer updates
        ("draws", "i8"),  # forward passes in training mode
        ("epoch", "i8"),  # shuffled passes over a data set
    ]
)

# The sums over one pass.
TOTALS = np.dtype([("loss", "f8"), ("weight_sum", "f8"), ("hits", "f8")])

# One program's way through one data set. The host writes it once, and the device advances it.
RUN = np.dtype(
    [
        ("rows", "i8"),  # in the current batch
        ("position", "i8"),  # of the batch's first row, in this pass
        ("dataset_rows", "i8"),
        ("batch_size", "i8"),
        ("shuffle", "i8"),
        ("seed", "u8"),
        ("sources", "u8", (len(Source),)),  # addresses
        ("steps", "i8"),  # finished batches
        ("passes", "i8"),  # finished passes; pass p is at history[p % HISTORY_LENGTH]
        ("diverged", "i8"),  # sticky: a loss was not finite, and no update follows
        ("overflowed", "i8"),  # sticky: an update was not finite, and no later one follows
        ("loss", "f8"),  # the totals of the current pass so far
        ("weight_sum", "f8"),
        ("hits", "f8"),
        ("settings", "f8", (MOST_SETTINGS,)),
    ]
)


def field_offset(record: np.dtype[np.void], name: str) -> int:
    assert record.fields is not None
    return record.fields[name][1]

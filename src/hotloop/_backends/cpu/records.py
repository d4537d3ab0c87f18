"""The records that the thread pool, its loop and the kernels share."""

from enum import IntEnum

import numpy as np

from hotloop._graph.ops import MOST_TOTALS

# For `TileEpilogue`: the address of a tile's values, and its place in the chunk.
TILE_FIELDS = ("tile_values", "tile_top", "tile_left", "tile_height", "tile_width")
# The rows that one partition is working on. The pool fills it in before each call.
CHUNK = np.dtype(
    [
        ("rows", "i8"),  # may be 0
        ("batch_row", "i8"),  # the first one's place among the phase's rows
        ("tensor_row", "i8"),  # and in the tensors
        ("accumulates", "i8"),  # whether an earlier chunk has written the gradients
        ("indices", "i8"),  # the address of the rows' numbers in the data set, as int64
        ("seed", "u8"),
        ("draws", "i8"),
        ("step", "i8"),
        ("inverse_weight_sum", "f8"),  # of the whole batch
        ("claimed", "i8"),  # for `matrix.threads`, whose threads share one record
        ("totals", "f8", (MOST_TOTALS,)),  # the partition's, in this phase; kernels add to them
        *((name, "i8") for name in TILE_FIELDS),
        ("padding", "i8", (1,)),  # to whole pairs of cache lines
    ]
)


class PhaseKind(IntEnum):
    """What a partition does in a phase. There is a barrier between phases."""

    MEAN_WEIGHTS = 0  # its calls on each chunk of its own rows, to compute the batch's weight sum
    OWN_ROWS = 1  # likewise, for any other work
    ALL_ROWS = 2  # its calls on each chunk of all the rows
    ONCE = 3  # its calls on all the rows at once


PHASE = np.dtype(
    [
        ("kind", "i8"),
        ("rows", "i8"),  # 0 for the batch's
        ("chunk_rows", "i8"),
        ("is_whole", "i8"),  # or else the tensors hold one chunk for each partition
    ]
)

# One run of a `thread_pool.Job`. Addresses are of int64 tables, unless they name a record.
JOB = np.dtype(
    [
        ("phase", "i8"),  # the phase now open, counted over all steps; STOPPED at the end
        ("finished_partitions", "i8"),  # counted over all phases
        ("cancelled", "i8"),
        ("arrivals", "i8"),  # of threads
        ("totals", "f8", (MOST_TOTALS,)),  # the step's
        ("padding", "i8", (12,)),  # keeps the fields that change apart from those that do not
        ("steps", "i8"),
        ("threads", "i8"),
        ("partitions", "i8"),
        ("phase_count", "i8"),
        ("total_count", "i8"),
        ("training_slots", "u8"),  # a bit for each total that stops the run unless it is finite
        ("advances", "i8"),
        ("counts_draws", "i8"),
        ("counts_steps", "i8"),
        ("phases", "i8"),  # PHASE[phase]
        ("first_calls", "i8"),  # [phase * partitions + partition], and the end
        ("calls", "i8"),  # [call][kernel's address, arguments' address]
        ("chunks", "i8"),  # CHUNK[partition]
        ("run", "i8"),
        ("counters", "i8"),
        ("history", "i8"),
        ("yield_processor", "i8"),  # a C function
        ("end_padding", "i8", (15,)),  # and from the claims
    ]
)
# A claim for each partition follows the record: the next phase of it that nobody has started.
CLAIM_STRIDE = 16
STOPPED = 2**62

"""Times recorded work on the device's own clock."""

import math
import statistics
from collections.abc import Callable
from functools import partial

from hotloop._matrix.queue import Queue
from hotloop._matrix.recording import Recording, capture

_SAMPLES = 5
_SECONDS_A_SAMPLE = 0.005
_MOST_REPLAYS = 200


def recorded(queue: Queue, work: Callable[[], object]) -> Recording:
    with capture(queue.name) as recording:
        work()
    return recording


def seconds_each(queue: Queue, recording: Recording) -> float:
    """The median of several samples, after a warm-up."""
    recording.replay()
    seconds = queue.operations.seconds
    times = min(_MOST_REPLAYS, math.ceil(_SECONDS_A_SAMPLE / seconds(recording.replay)))
    samples = [seconds(partial(recording.replay, times)) for _ in range(_SAMPLES)]
    return statistics.median(samples) / times

"""The processor: its vectors, and how many of its cores this process may use."""

import functools
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from hotloop._backends import cgroups, forks
from hotloop._backends.memory import round_up
from hotloop._graph.values import Extent, Sample, Tensor

CACHE_LINE = 64


@dataclass(frozen=True)
class Vectors:
    """A vector width, and how many vectors wide a tile can be and still fit the registers."""

    name: str
    nbytes: int
    widest_tile: int


AVX512 = Vectors("AVX-512", 64, 4)
AVX2 = Vectors("AVX2", 32, 2)
GENERIC = Vectors("128-bit vectors", 16, 2)


@dataclass(frozen=True)
class Processor:
    """LLVM's names for a processor, and the vectors to use on it."""

    triple: str
    model: str
    features: str
    vectors: Vectors


@functools.cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm

    with forks.llvm_lock:
        triple, model = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    vectors = AVX512 if features.get("avx512f") else AVX2 if features.get("avx2") else GENERIC
    return Processor(triple, model, features.flatten(), vectors)


def usable_cores(cgroup: Path = cgroups.ROOT) -> int:
    """The cores in the affinity mask, within the quota of a container or a job."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return max(1, math.floor(min(cores, cgroups.cpu_quota(cgroup))))


def describe_processor() -> str:
    processor = host_processor()
    return (
        f"{platform.machine()} ({processor.model}), {processor.vectors.name}, "
        f"{usable_cores()} threads"
    )


@functools.lru_cache(maxsize=4096)
def _panel(width: int, lanes: int, widest: int) -> int:
    panel = widest
    while round_up(width, panel) > 1.15 * round_up(width, lanes):
        panel //= 2
    return panel


@dataclass(frozen=True)
class Target:
    """What kernels are compiled for, and the padding that follows from it."""

    processor: Processor
    itemsize: int

    @functools.cached_property
    def lanes(self) -> int:
        return self.processor.vectors.nbytes // self.itemsize

    @functools.cached_property
    def tile_width(self) -> int:
        """The columns of the widest tile."""
        return self.lanes * self.processor.vectors.widest_tile

    @property
    def tile_widths(self) -> list[int]:
        """From the widest down to one vector."""
        halvings = range(self.processor.vectors.widest_tile.bit_length())
        return [self.tile_width >> each for each in halvings]

    @property
    def in_float32(self) -> "Target":
        """For a kernel without real numbers, so that both precisions share it."""
        return Target(self.processor, 4)

    def panel(self, width: int) -> int:
        """The columns that a weight stores together: the most that waste little on padding."""
        return _panel(width, self.lanes, self.tile_width)

    def padded(self, width: int) -> int:
        """The columns that kernels write. Those past `width` hold zero."""
        return round_up(width, self.panel(width))

    def stride(self, width: int) -> int:
        """An odd number of cache lines, so that a walk down a column uses all the cache's sets."""
        padded, line = self.padded(width), CACHE_LINE // self.itemsize
        return padded + line if padded % (2 * line) == 0 and padded > 2 * line else padded

    def odd_cache_lines(self, size: int) -> int:
        line = CACHE_LINE // self.itemsize
        return (math.ceil(size / line) | 1) * line

    def row_stride(self, value: Tensor | Sample | Extent) -> int:
        stride = self.stride(value.width)
        return stride if value.pixels == 1 else self.odd_cache_lines(value.pixels * stride)

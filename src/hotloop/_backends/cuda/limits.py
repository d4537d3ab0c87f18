"""What plans may assume of a GPU. Tests replace it, to imitate a lesser card."""

from dataclasses import dataclass

THREADS = 256
WARP = 32


@dataclass(frozen=True)
class Limits:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have

    @property
    def has_tensor_unit(self) -> bool:
        """For tf32, bfloat16 and float64."""
        return self.capability >= 80

    @property
    def has_warpgroups(self) -> bool:
        """Hopper's `wgmma`, which later GPUs have dropped."""
        return self.capability == 90

    @property
    def has_large_cache(self) -> bool:
        """An L2 of tens of megabytes. Most older cards have a few."""
        return self.capability >= 89

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90


def resolve_precision(wanted: str, limits: Limits) -> str:
    if wanted in ("float64", "float32"):
        return wanted
    if not limits.has_tensor_unit:
        return "float32"
    return "tf32" if wanted == "auto" else wanted

"""The forms in which each library runs a workload."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.workloads import Workload

PLANS = ("auto", "layered", "fused", "resident")


@dataclass(frozen=True)
class Form:
    library: str
    name: str
    one_core: bool = False
    empty_cache: bool = False

    def __str__(self) -> str:
        title = self.library if self.name == "auto" else f"{self.library} {self.name}"
        return title + ", one core" * self.one_core + ", empty cache" * self.empty_cache


AUTO = Form("hotloop", "auto")
# It runs only twice, to time the compiling.
FIRST_USE = Form("hotloop", "auto", empty_cache=True)


def hotloop_forms(workload: Workload, plans: Sequence[str]) -> list[Form]:
    # The layered plan trains a sweep's members one after another, which takes too long.
    skipped = "layered" if workload.task == "sweep" else None
    return [*(Form("hotloop", plan) for plan in plans if plan != skipped), FIRST_USE]


def peer_forms(workload: Workload, device: str) -> list[Form]:
    if workload.task == "inference":
        return [Form("torch", "graph"), Form("torch", "compiled"), Form("jax", "jit")]
    names = {"torch": ["eager", "compiled"], "jax": ["scan", "unrolled"]}
    if device == "cuda":
        names["torch"].insert(1, "graph")
    cores = [False, True] if device == "cpu" else [False]
    return [
        Form(library, name, one) for library in names for name in names[library] for one in cores
    ]

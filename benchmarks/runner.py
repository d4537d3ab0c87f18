"""What `prepare(workload, device, form)` returns, in each `with_<library>` module."""

from abc import ABC, abstractmethod


class UnfitError(Exception):
    """The plan that was asked for cannot run this workload."""


class Runner(ABC):
    steps_a_repeat = 1

    @abstractmethod
    def run(self, repeats: int) -> None:
        """Returns once the device has finished. In inference, a step is one batch of rows."""

    @abstractmethod
    def peak_gpu_bytes(self) -> int: ...

    def plan(self) -> str | None:
        """The name of the plan that runs, where the library tells."""
        return None

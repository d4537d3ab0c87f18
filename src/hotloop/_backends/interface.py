"""What a backend offers. Nothing above this asks which device it is on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH, RUN, TOTALS
from hotloop._backends.view import View
from hotloop._graph.ops import Graph
from hotloop._graph.values import Parameter, Source, Tensor

if TYPE_CHECKING:
    from hotloop._backends.tasks import Operations


@dataclass(frozen=True)
class Storage:
    """Everything that a model keeps on its device. Its programs share it."""

    layout: Layout
    members: int  # in a sweep, the buffers of so many models start here, one after another
    parameters: Buffer  # [layout.size]
    gradients: Buffer  # [layout.trained_size]
    optimizer_state: Buffer  # [arrays of state, layout.trained_size]
    counters: Buffer


@dataclass(frozen=True)
class Feed:
    """The run-time values of a program: a data set, how to go through it, and hyperparameters."""

    sources: Mapping[Source, Buffer]
    rows: int
    batch_size: int
    seed: int
    shuffle: bool = False
    settings: tuple[float, ...] = ()
    position: int = 0  # of the first batch, with the `TOTALS` of those before it
    totals: tuple[float, ...] = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Explanation:
    plan: str
    reason: str
    lines: list[str]
    working_bytes: int


class Backend(ABC):
    """One device, at one precision. Work runs in order, and perhaps after the call returns."""

    name: str
    precision: str

    @property
    def real(self) -> np.dtype[Any]:
        """The type of weights, sums and results."""
        return np.dtype(np.float64 if self.precision == "float64" else np.float32)

    @abstractmethod
    def arrange(self, parameter: Parameter) -> Arrangement:
        """How this device's kernels want a parameter stored: see `Layout`."""

    @abstractmethod
    def require_memory(self, nbytes: int, what: str) -> None:
        """Raise `OutOfMemoryError`, naming `what`, unless this much is free."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Buffer:
        """Uninitialised bytes, aligned for any vector."""

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int) -> None: ...

    @abstractmethod
    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """Copy a C-ordered array, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, into: NDArray[Any] | None = None) -> NDArray[Any]:
        """Wait for earlier work and copy the buffer, to a new array or to a C-ordered one."""

    @abstractmethod
    def borrow(self, name: str, array: object) -> View | None:
        """The caller's own device array, ordered after its pending work; None for host data."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def compile(self, graph: Graph, capacity: int, storage: Storage) -> "Program":
        """A program for batches of up to `capacity` rows, with activations of its own."""

    @abstractmethod
    def explain(self, graph: Graph, capacity: int, layout: Layout) -> Explanation:
        """What `compile` would run."""

    @abstractmethod
    def operations(self) -> "Operations":
        """For single operations, outside any graph."""

    def sweep_workers(
        self, graph: Graph, capacity: int, layout: Layout, members: int
    ) -> tuple[list["Backend"], int]:
        """A backend for each worker of a sweep, and how many members each program takes."""
        return [self], 1

    def room_for(self, nbytes: int) -> float:
        """How much of a data set of this size `place` can take."""
        return math.inf

    def beside(self) -> "Backend":
        """One whose copies run beside this one's work."""
        return self

    def staging_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised host array that uploads at the full speed of the bus."""
        return np.empty(shape, dtype)

    def layout(self, parameters: Iterable[Parameter]) -> Layout:
        return Layout(parameters, self.arrange)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return self.reserve(math.prod(shape) * np.dtype(dtype).itemsize).view(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        buffer = self.allocate(shape, dtype)
        self.fill(buffer, 0)
        return buffer

    def place(self, array: NDArray[Any]) -> Buffer:
        """A C-ordered array where the kernels can read it. It must not change meanwhile."""
        self.require_memory(array.nbytes, "the data set")
        buffer = self.allocate(array.shape, array.dtype)
        self.upload(buffer, array)
        return buffer


class Program(ABC):
    """A compiled graph with its buffers. `bind` gives it data, and `run` goes through it."""

    def __init__(self, backend: Backend, capacity: int, storage: Storage) -> None:
        self.backend = backend
        self.capacity = capacity
        self.storage = storage
        self.record = backend.zeros((storage.members,), RUN)
        self.history = backend.zeros((storage.members * HISTORY_LENGTH,), TOTALS)
        self.feeds: tuple[Feed, ...] = ()

    @abstractmethod
    def run(self, stage: str, steps: int) -> None:
        """Run a stage on each of the next `steps` batches."""

    def run_batch(self, stage: str, rows: int, addresses: Sequence[int], stream: int) -> None:
        """Run a stage that has no `Advance` once, on arrays with an address for each `Source`.

        A GPU queues it on another library's `stream`, with no copy from the host and no wait.
        """
        raise NotImplementedError("only compiled kernels can work from addresses")

    @abstractmethod
    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        """A copy of one of the graph's kept tensors."""

    def expose(self, tensor: Tensor) -> View:
        """(capacity, pixels, width) of a tensor that is kept, or that no op writes. Clears it."""
        raise NotImplementedError("only the layered plan has its tensors in memory")

    def bind(self, *feeds: Feed) -> None:
        """There is a feed for each member that is to run."""
        records = np.zeros(self.storage.members, RUN)
        for record, feed in zip(records[: len(feeds)], feeds, strict=True):
            assert 0 < feed.batch_size <= self.capacity and feed.rows > 0
            record["rows"] = min(feed.batch_size, feed.rows - feed.position)
            record["position"] = feed.position
            record["loss"], record["weight_sum"], record["hits"] = feed.totals
            record["dataset_rows"] = feed.rows
            record["batch_size"] = feed.batch_size
            record["shuffle"] = feed.shuffle
            record["seed"] = feed.seed
            record["settings"][: len(feed.settings)] = feed.settings
            for source, buffer in feed.sources.items():
                record["sources"][source.value] = buffer.address
        self.backend.upload(self.record, records)
        self.feeds = feeds

    def unbind(self) -> None:
        """Wait for the work, and let go of the data."""
        self.backend.synchronize()
        self.feeds = ()

    def status(self) -> Any:
        return self.statuses()[0]

    def statuses(self) -> NDArray[Any]:
        """Each member's `RUN` record, once the work is done."""
        return self.backend.download(self.record)

    def totals(self, passes: range) -> NDArray[Any]:
        """The `TOTALS` of finished passes, among the last `HISTORY_LENGTH`."""
        history = self.backend.download(self.history.rows(0, min(passes.stop, HISTORY_LENGTH)))
        return history[np.arange(passes.start, passes.stop) % HISTORY_LENGTH]

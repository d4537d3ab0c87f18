"""Images that are not decoded yet, since their size is the model's to decide."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu.machine import usable_cores
from hotloop._backends.workers import workers
from hotloop._data.dataset import Part
from hotloop._data.large_arrays import large_array
from hotloop._data.wording import abridged
from hotloop._errors import FileError, InputError
from hotloop._images.read.listing import File, warn_of_unused
from hotloop._images.read.pixel_format import USUAL, PixelFormat

if TYPE_CHECKING:
    from PIL.Image import Image

_SIZES_SAMPLED = 101
_MOST_THREADS = 16
_FILE_BYTES_A_THREAD = 4096
_LONGEST_TASK = 32  # in images. Ctrl-C waits for the tasks that have begun


@dataclass(frozen=True)
class Survey:
    """What decoding found out about the files, which their pixels do not tell."""

    peaks_16: dict[int, int] = field(default_factory=dict)  # by place, of those with 16 bits
    hidden: dict[int, NDArray[Any]] = field(default_factory=dict)  # see decoding.Decoded
    invisible: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Images:
    """Like a `Part`. `strays` are the places of those that have no target, though others do."""

    name: str
    sources: Sequence["File | Image"]
    y: NDArray[Any] | None
    strays: frozenset[int] = frozenset()
    _usual_sizes: dict[int, tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        images = len(self.sources) - len(self.strays)
        if self.y is not None and self.y.shape[:1] != (images,):
            raise InputError(
                f"{self.name} has {images:,} images, but targets of shape {self.y.shape}"
            )

    @property
    def names(self) -> list[str]:
        return [
            source.name if isinstance(source, File) else f"image {index}"
            for index, source in enumerate(self.sources)
        ]

    @property
    def targets(self) -> NDArray[Any]:
        if self.y is None:
            raise InputError(
                f"{self.name} has images but no classes, which this needs; "
                "put each class's images in a subfolder with its name"
            )
        return self.y

    def with_targets(self) -> "Images":
        """Those that can be trained on or scored."""
        targets, names = self.targets, self.names
        if not self.strays:
            return self
        warn_of_unused([names[i] for i in sorted(self.strays)], "they are in no class's folder")
        kept = [source for i, source in enumerate(self.sources) if i not in self.strays]
        return Images(self.name, kept, targets)

    def usual_size(self, longest: int) -> tuple[int, int]:
        """The median height and width of a sample, each image scaled down to `longest` first."""
        if longest not in self._usual_sizes:
            self._usual_sizes[longest] = self._median_size(longest)
        return self._usual_sizes[longest]

    def _median_size(self, longest: int) -> tuple[int, int]:
        from hotloop._images.read import decoding

        sizes = []
        sample = range(0, len(self.sources), math.ceil(len(self.sources) / _SIZES_SAMPLED))
        faults = self._each(
            sample, lambda i: sizes.append(decoding.size_within(self.sources[i], longest))
        )
        if not sizes:  # otherwise `decode` names these, with all the others
            raise self._unreadable(faults)
        height, width = np.sort(sizes, axis=0)[len(sizes) // 2].tolist()
        return height, width

    def decode(self, shape: tuple[int, ...], format: PixelFormat = USUAL) -> Part:
        """Pixels of shape (images, channels, height, width)."""
        return self.decode_and_survey(shape, format)[0]

    def decode_and_survey(self, shape: tuple[int, ...], format: PixelFormat) -> tuple[Part, Survey]:
        from hotloop._images.read import decoding

        count, survey = len(self.sources), Survey()
        what = f"the {count:,} images of {self.name} at {shape[1]}x{shape[2]}"
        x = large_array((count, *shape), np.float32 if format.is_float else np.uint8, what)

        def decode_one(index: int) -> None:
            decoded = decoding.decode(self.sources[index], shape, format)
            x[index] = decoded.pixels
            if decoded.peak_16 is not None:
                survey.peaks_16[index] = decoded.peak_16
            if decoded.hidden is not None:
                survey.hidden[index] = decoded.hidden
            if decoded.is_invisible:
                survey.invisible.append(index)

        if faults := self._each(range(count), decode_one):
            raise self._unreadable(faults)
        return Part(self.name, x, None if self.strays else self.y, self.names), survey

    def _each(self, indices: range, work: Callable[[int], None]) -> dict[int, str]:
        """Work on these images in parallel. Returns what is wrong with those that failed."""
        from hotloop._images.read import decoding

        faults = {}

        def run(task: range) -> None:
            for index in task:
                try:
                    work(index)
                except Exception as error:  # Pillow raises nearly any kind for a damaged file
                    faults[index] = getattr(error, "strerror", None) or str(error) or repr(error)

        # Pillow's own images may be one object many times, which threads cannot share.
        if not isinstance(typical := self.sources[len(self.sources) // 2], File):
            with decoding.without_pillows_warnings():
                run(indices)
            return faults
        threads, futures = _threads_for(typical), []
        length = min(_LONGEST_TASK, math.ceil(len(indices) / threads / 4))
        with decoding.without_pillows_warnings():
            try:
                for start in range(0, len(indices), length):
                    task = partial(run, indices[start : start + length])
                    futures.append(workers(f"decoding by {threads}").submit(task, threads))
                for future in futures:
                    future.result()
            finally:
                for future in futures:
                    future.cancel()
        return faults

    def _unreadable(self, faults: dict[int, str]) -> FileError:
        names = self.names
        lines = [f"{names[index]}: {faults[index]}" for index in sorted(faults)]
        if len(lines) == 1:
            return FileError(f"cannot read {lines[0]}")
        return FileError(
            f"cannot read {len(lines):,} images; mend or remove them:\n  " + abridged(lines, "\n  ")
        )


def _threads_for(typical: File) -> int:
    """A thumbnail's time is mostly Python's, so more threads would only queue for its lock."""
    useful = _MOST_THREADS
    with contextlib.suppress(OSError):  # decoding reports it
        useful = 2 + len(typical.read()) // _FILE_BYTES_A_THREAD
    return min(useful, usable_cores(), _MOST_THREADS)

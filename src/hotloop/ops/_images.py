"""How a call's images lie: their layout, and whether there is an axis for the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotloop import _checks as checks
from hotloop._backends.view import Shape, View
from hotloop._errors import InputError


@dataclass(frozen=True)
class ImageForm:
    channels_last: bool
    is_single: bool

    @staticmethod
    def of(name: str, shape: Shape, layout: str, axes: int = 4) -> "ImageForm":
        """With a batch, it has so many `axes`: four for images, and three for columns."""
        channels_last = checks.choice("layout", layout, ("nchw", "nhwc")) == "nhwc"
        names = {
            4: ("C, H, W", "H, W, C"),
            3: ("C * kh * kw, positions", "positions, kh * kw * C"),
        }[axes][channels_last]
        if len(shape) not in (axes, axes - 1):
            raise InputError(f"{name} has shape {shape}, but must be (N, {names}) or ({names})")
        if 0 in shape[1 - axes :]:
            raise InputError(f"{name} has shape {shape}, but none of ({names}) may be 0")
        return ImageForm(channels_last, len(shape) < axes)

    def shape(self, rows: int, height: int, width: int, channels: int) -> Shape:
        image = (height, width, channels) if self.channels_last else (channels, height, width)
        return self.with_rows(rows, image)

    def with_rows(self, rows: int, shape: Shape) -> Shape:
        return shape if self.is_single else (rows, *shape)

    def batch(self, view: View) -> View:
        return view.strided((1, *view.shape), (0, *view.strides)) if self.is_single else view

    def pixels(self, images: View) -> View:
        """As (rows, y, x, channels)."""
        batch = self.batch(images)
        return batch if self.channels_last else batch.permuted(0, 2, 3, 1)


@contextmanager
def fitting(operation: str, shape: Shape) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{operation} does not fit an image of shape {shape}: {error}") from None

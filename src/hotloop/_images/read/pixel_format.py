"""How the images of a data set become numbers."""

from dataclasses import dataclass

WHITE = 255
WHITE_16 = 65535
# In order of preference. The last two are for strokes in every shade of grey.
BACKGROUNDS = ((255, 255, 255), (0, 0, 0), (128, 128, 128), (255, 0, 255), (0, 255, 0))


@dataclass(frozen=True)
class PixelFormat:
    white: int = WHITE  # files of the other depth are converted to this one
    background: tuple[int, ...] = BACKGROUNDS[0]  # behind transparent pixels, from 0 to 255
    is_float: bool = False  # bytes would round a narrow range of values away
    is_version_1: bool = False  # as the models in files of that format version were trained
    crop: float | None = None  # how much of the centre is kept. Without it, all is stretched


# For 8-bit images that are opaque, or that show well on white.
USUAL = PixelFormat()
VERSION_1 = PixelFormat(is_version_1=True)

"""Image files for the tests."""

import io

import numpy as np
from PIL import Image

CLASSES = ["across", "down"]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def stripes(label, seed):
    """A noisy 16x16 picture in colour, with stripes as CLASSES[label] says."""
    generator = np.random.default_rng(seed)
    waves = (np.indices((16, 16))[label] + generator.integers(8)) // 4 % 2
    return (180 * waves[..., None] + generator.integers(60, size=(16, 16, 3))).astype(np.uint8)


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def write_classes(folder, count, names=CLASSES):
    for label, name in enumerate(names):
        write_files(folder / name, {f"{n}.png": encoded(stripes(label, n)) for n in range(count)})

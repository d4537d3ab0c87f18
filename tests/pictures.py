"""Image files for the tests."""

import io
import shutil
import struct
import zlib

import numpy as np
from PIL import Image

from hotloop._pipeline.recipe import Recipe

CLASSES = ["across", "down"]
CAT_AND_DOG = ["cat", "dog"]
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [90, 90, 90]]], np.uint8)
PICTURE = COLOURS.repeat(16, axis=0).repeat(24, axis=1)  # 32 high and 48 wide
GREY = PICTURE[..., :1].repeat(3, axis=2)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


PNG = encoded(PICTURE)


def png_16(samples, transparent=None):
    """Pillow writes no colour or alpha with 16 bits. Each row is filtered against the one above."""
    height, width, channels = samples.shape
    rows = samples.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.c_[np.full(height, 2, np.uint8), np.diff(rows, axis=0, prepend=rows[:1] * 0)]
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1]),
        *([b"tRNS" + np.array(transparent, ">u2").tobytes()] if transparent else []),
        b"IDAT" + zlib.compress(filtered.tobytes()),
        b"IEND",
    ]
    return PNG[:8] + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def tiff(samples, order="<", is_packed=False, is_planar=False, tags=None):
    """In any of the forms that Pillow cannot write. `tags` have lists of numbers, by number."""
    height, width, channels = samples.shape
    values = samples.astype(samples.dtype.newbyteorder(order))
    strips = [each.tobytes() for each in (np.moveaxis(values, 2, 0) if is_planar else [values])]
    strips = [zlib.compress(strip) if is_packed else strip for strip in strips]
    lengths = list(map(len, strips))
    tags = {
        256: [width],
        257: [height],
        258: [8 * samples.itemsize] * channels,
        259: [8 if is_packed else 1],
        262: [2 if channels > 2 else 1],
        273: np.cumsum([8, *lengths[:-1]]).tolist(),
        277: [channels],
        278: [height],
        279: lengths,
        284: [1 + is_planar],
        339: [1 + (samples.dtype.kind == "i")] * channels,
    } | (tags or {})
    body, entries = b"".join(strips), b""
    for tag, numbers in sorted(tags.items()):
        value = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        entries += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + value
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def netpbm(samples, white, is_plain=False):
    height, width, channels = samples.shape
    kind = 2 + (channels == 3) + 3 * (not is_plain)
    body = samples.astype(">u2" if white > 255 else "u1").tobytes()
    if is_plain:
        body = b"# a comment\n" + " ".join(map(str, samples.ravel())).encode()
    return f"P{kind}\n{width} {height}\n{white}\n".encode() + body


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


def prepared(data, model="mlp:4", validation=None, **options):
    recipe = Recipe(None, model, 1, None, 1e-3, "cosine", "reference", "auto", 0, **options)
    return recipe.prepare(data, validation)


def packed(folder, ending):
    if not ending:
        return folder
    kind = {".zip": "zip", ".tar": "tar", ".tar.gz": "gztar"}[ending]
    return shutil.make_archive(folder, kind, folder)

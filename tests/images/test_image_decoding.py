"""Every form of image file gives the pixels that a viewer shows, or is named in an error."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from pictures import (
    GREY,
    PICTURE,
    PNG,
    encoded,
    netpbm,
    png_16,
    prepared,
    stripes,
    tiff,
    write_classes,
    write_files,
)
from PIL import Image

import hotloop as hl
from hotloop._images.read.decoding import decode
from hotloop._images.read.images import Images
from hotloop._images.read.pixel_format import PixelFormat
from hotloop._reading import read_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def decoded(tmp_path, name, contents, shape=(3, 32, 48)):
    (tmp_path / name).write_bytes(contents)
    return np.moveaxis(read_dataset(tmp_path / name).main.decode(shape).x[0], 0, -1).astype(int)


def picture(mode):
    return Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE)


DEEP = GREY[..., 0].astype(np.uint16) * 257
FORMS = {
    "a.PNG": (PNG, PICTURE),
    "png named.jpg": (PNG, PICTURE),
    "a.bmp": (encoded(PICTURE, "BMP"), PICTURE),
    "a.tiff": (encoded(PICTURE, "TIFF", compression="tiff_lzw"), PICTURE),
    "a.webp": (encoded(PICTURE, "WEBP", lossless=True), PICTURE),
    "a.ppm": (encoded(PICTURE, "PPM"), PICTURE),
    "a.gif": (encoded(picture("P"), "GIF", save_all=True, append_images=[picture("L")]), PICTURE),
    "palette.png": (encoded(picture("P")), PICTURE),
    "opaque.png": (encoded(picture("RGBA")), PICTURE),
    "cmyk.tif": (encoded(picture("CMYK"), "TIFF"), PICTURE),
    "grey.png": (encoded(GREY[..., 0]), GREY),
    "grey with alpha.png": (encoded(Image.fromarray(GREY[..., 0]).convert("LA")), GREY),
    "one bit.png": (encoded(GREY[..., 0] > 100), (GREY > 100) * 255),
    "16 bits.png": (encoded(DEEP), GREY),
    "16 bits.pgm": (encoded(DEEP, "PPM"), GREY),
    "16 bits.tif": (encoded(DEEP, "TIFF"), GREY),
    "big-endian.tif": (encoded(DEEP.astype(">u2"), "TIFF"), GREY),
    "white is zero.tif": (tiff(~DEEP[..., None], tags={262: [0]}), GREY),
    "signed.tif": (tiff((GREY[..., :1].astype(int) - 128).astype(np.int8)), GREY),
    "16 bits of colour.png": (png_16(PICTURE * np.uint16(257)), PICTURE),
    "planes.tif": (tiff(PICTURE * np.uint16(257), is_packed=True, is_planar=True), PICTURE),
    "white at 85.pgm": (netpbm(GREY[..., :1] // 3, 85), GREY // 3 * 3),
    "alpha left at zero.png": (encoded(np.dstack([PICTURE, 0 * GREY[..., 0]])), PICTURE),
    "no extension": (PNG, PICTURE),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_lossless_form_gives_the_same_pixels(tmp_path, name):
    contents, expected = FORMS[name]
    np.testing.assert_array_equal(decoded(tmp_path, name, contents), expected)
    luminance = expected @ [0.299, 0.587, 0.114]
    assert abs(decoded(tmp_path, name, contents, (1, 32, 48))[..., 0] - luminance).max() < 1


NOISE = np.random.default_rng(0).integers(4096, size=(5, 7, 3), dtype=np.uint16)
ONE, OPAQUE = NOISE[..., :1], np.full((5, 7, 1), 65535, np.uint16)
FIFTH, KEYED = OPAQUE // 5, np.where(NOISE[0, 0] == NOISE, 65535, NOISE)
DEEP_FORMS = {
    "grey png": (png_16(ONE), ONE),
    "grey and alpha png": (png_16(np.dstack([ONE, FIFTH])), ONE / 5 + 4 * FIFTH),
    "png": (png_16(NOISE), NOISE),
    "alpha png": (png_16(np.dstack([NOISE, FIFTH])), NOISE / 5 + 4 * FIFTH),
    "transparent colour": (png_16(NOISE, NOISE[0, 0].tolist()), KEYED),
    **{
        f"tiff {samples.shape} {order} {options}": (tiff(samples, order, *options), samples)
        for samples in (ONE, NOISE)
        for order in "<>"
        for options in ([], [True], [False, True])[: 2 + (samples is NOISE)]
    },
    "turned tiff": (tiff(np.rot90(NOISE), tags={274: [6]}), NOISE),
    "padded tiff": (tiff(np.dstack([NOISE, FIFTH]), tags={338: [0]}), NOISE),
    "premultiplied": (tiff(np.dstack([NOISE, FIFTH]), tags={338: [1]}), NOISE + 4 * FIFTH),
    "cmyk": (tiff(np.dstack([~NOISE, ~OPAQUE]), tags={262: [5]}), NOISE),
    **{
        f"netpbm {samples.shape} {white} {is_plain}": (
            netpbm(samples, white, is_plain),
            np.rint(samples * (65535 / white)),
        )
        for samples in (ONE, NOISE)
        for white in (4095, 65535)
        for is_plain in (False, True)
    },
}


@pytest.mark.parametrize("name", DEEP_FORMS)
def test_all_16_bits_are_kept(tmp_path, name):
    contents, expected = DEEP_FORMS[name]
    (tmp_path / "a").write_bytes(contents)
    opened = Images("opened", [Image.open(io.BytesIO(contents))], None)
    for images in (read_dataset(tmp_path / "a").main, opened):
        assert images.usual_size(64) == (5, 7)
        x = images.decode((3, 5, 7), PixelFormat(65535, is_float=True)).x[0]
        np.testing.assert_allclose(np.moveaxis(x, 0, -1), expected + 0 * NOISE, atol=0.02)


@pytest.mark.parametrize(
    ("name", "mode", "kind"),
    [("a.JPEG", "RGB", "JPEG"), ("cmyk.jpg", "CMYK", "JPEG"), ("a.avif", "RGB", "AVIF")],
)
@pytest.mark.parametrize("size", [(48, 32), (1600, 1600)])
def test_lossy_forms_of_any_size_come_close(tmp_path, name, mode, kind, size):
    image = picture(mode).resize(size, Image.Resampling.NEAREST)
    assert abs(decoded(tmp_path, name, encoded(image, kind, quality=95)) - PICTURE).mean() < 4


def test_what_is_transparent_is_white(tmp_path):
    is_hidden = (PICTURE[..., 0] == 200)[..., None]
    palette = picture("P")
    for contents, shown in (
        (encoded(np.dstack([PICTURE, np.where(is_hidden, 0, 255).astype(np.uint8)])), PICTURE),
        (encoded(PICTURE, transparency=(200, 30, 30)), PICTURE),
        (encoded(palette, transparency=palette.getpixel((0, 0))), PICTURE),
        (encoded(DEEP, transparency=200 * 257), GREY),
    ):
        expected = np.where(is_hidden, 255, shown)
        np.testing.assert_array_equal(decoded(tmp_path, "a.png", contents), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photograph_is_turned_upright(tmp_path, kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    contents = encoded(
        np.rot90(PICTURE, turns), kind, exif=exif, **{"quality": 95} if kind != "TIFF" else {}
    )
    assert abs(decoded(tmp_path, f"a.{kind}", contents) - PICTURE).mean() < 4
    assert read_dataset(tmp_path / f"a.{kind}").main.usual_size(64) == (32, 48)


TURN = (274, 3, 1, b"\6\0\0\0")
INCHES = (296, 3, 1, b"\2\0\0\0")
ODD_TAGS = {
    "resolution as text": [TURN, (282, 2, 3, b"72\0\0")],
    "resolution as a letter": [TURN, (282, 2, 2, b"7\0\0\0"), INCHES],
    "a value outside the data": [(271, 2, 40, b"\0\xff\0\0"), TURN],
    "a directory outside the data": [TURN, (34665, 4, 1, b"\0\xff\0\0")],
    "an unknown type": [(271, 99, 1, bytes(4)), TURN],
    "orientation as text": [(274, 2, 2, b"6\0\0\0")],
    "orientation as a byte": [(274, 1, 1, TURN[3])],
    "orientation twice": [(274, 3, 2, b"\6\0\6\0")],
}


def exif_of(tags):
    entries = b"".join(struct.pack("<HHI", *tag[:3]) + tag[3] for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("name", ODD_TAGS)
def test_odd_exif_still_turns_a_photograph(tmp_path, kind, name):
    for exif in (exif_of(ODD_TAGS[name]), exif_of(ODD_TAGS[name])[:-4]):
        contents = encoded(np.rot90(PICTURE), kind, exif=exif, quality=95)
        assert abs(decoded(tmp_path, f"a.{kind}", contents) - PICTURE).mean() < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_damage_to_exif_stops_a_photograph(tmp_path, kind):
    generator = np.random.default_rng(0)
    for _ in range(100):
        exif = bytearray(exif_of([(271, 2, 2, b"a\0\0\0"), TURN, (282, 5, 1, TURN[3]), INCHES]))
        for place in generator.integers(6, len(exif), 3):
            exif[place] = generator.choice([0, 1, 2, 7, 255])
        contents = encoded(GREY * 0, kind, exif=bytes(exif[: generator.integers(6, 120)]))
        assert not decoded(tmp_path, f"a.{kind}", contents).any()


def test_a_model_of_format_version_1_reads_images_as_it_did(tmp_path):
    turned = encoded(GREY, exif=exif_of(ODD_TAGS["orientation as text"]))
    for contents, expected in (
        (encoded(DEEP // 16), DEEP >> 12),
        (FORMS["white is zero.tif"][0], 255 - GREY[..., 0]),
        (FORMS["big-endian.tif"][0], GREY[..., 0]),
        (FORMS["alpha left at zero.png"][0], 255),
        (turned, GREY[..., 0]),
    ):
        (tmp_path / "a").write_bytes(contents)
        part = read_dataset(tmp_path / "a").main.decode((1, 32, 48), PixelFormat(is_version_1=True))
        assert (part.x == expected).all()


def png_claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


UNREADABLE = [
    ("it is empty", b""),
    ("it is damaged, or is not an image", b"<html>Not Found</html>"),
    ("it is damaged, or is not an image", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"),
    (".*truncated", encoded(stripes(0, 0), "JPEG")[:-40]),
    ("its format is not supported; convert", b"\0\0\0\x18ftypheic" + bytes(20)),
    ("it is truncated", netpbm(NOISE, 4095)[:-1]),
    ("its colours are compressed in separate planes", tiff(NOISE, "<", True, True)),
    ("its values are signed or of 32 bits", encoded(np.ones((4, 4), np.float32), "TIFF")),
    *(("it has more than the limit of 80,000,000", png_claiming(n)) for n in (9000, 10**4, 10**5)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("message", "contents"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_an_unreadable_image_is_named(tmp_path, message, contents):
    write_classes(tmp_path, 3)
    (tmp_path / "across" / "bad.png").write_bytes(contents)
    with pytest.raises(hl.FileError, match=rf"^cannot read \S*across.bad.png: {message}"):
        prepared(tmp_path)


@pytest.mark.posix
def test_all_unreadable_images_are_counted_at_once(tmp_path):
    write_classes(tmp_path, 100)
    write_files(tmp_path / "down", {f"bad{n}.jpg": b"" for n in range(5)})
    (tmp_path / "across" / "link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "across" / "pipe.png")
    message = r"(?s)7 images.*link.png: No such.*pipe.png: it is not a regular.*and 2 more"
    with pytest.raises(hl.FileError, match=message):
        prepared(tmp_path)


def test_images_that_outgrow_memory_are_refused_undecoded(tmp_path):
    (tmp_path / "a.png").write_bytes(b"never opened")
    images = read_dataset(tmp_path / "a.png").main
    many = type(images)("many", images.sources * 10**6, None)
    with pytest.raises(hl.OutOfMemoryError, match="1,000,000 images of many at 2048x2048"):
        many.decode((3, 2048, 2048))


@pytest.mark.parametrize("crop", [None, 0.95])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("size", "mode"),
    [((101, 105), "L"), ((201, 233), "L"), ((201, 233), "CMYK"), ((417, 801), "RGB")],
)
def test_a_jpeg_agrees_with_its_png(tmp_path, size, mode, orientation, crop):
    """A reduced decoding may neither alias nor shift, though it rounds the size up."""
    rows, columns = np.indices(size) * 48 / size[0]
    waves = 128 + 60 * np.sin(1.5 * rows) + 60 * np.sin(1.5 * columns)
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = Image.fromarray(waves.astype(np.uint8)).convert(mode)
    picture.save(tmp_path / "a.jpg", quality=95, exif=exif)
    with Image.open(tmp_path / "a.jpg") as whole:
        whole.convert("RGB").save(tmp_path / "a.png", exif=exif)
    jpeg, png = (
        decode(read_dataset(path).main.sources[0], (3, 40, 48), PixelFormat(crop=crop)).pixels
        for path in (tmp_path / "a.jpg", tmp_path / "a.png")
    )
    assert np.abs(jpeg.astype(int) - png).max() <= 6

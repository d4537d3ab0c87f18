"""Image files and CIFAR-10's batches: how they are found, decoded, trained on and answered for."""

import gzip
import io
import os
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import CLASSES, encoded, stripes, write_classes, write_files
from PIL import Image

import hotloop as hl
from hotloop._data import listing
from hotloop._data.reading import read_dataset
from hotloop._pipeline.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [90, 90, 90]]], np.uint8)
PICTURE = COLOURS.repeat(16, axis=0).repeat(24, axis=1)  # 32 high and 48 wide
GREY = PICTURE[..., :1].repeat(3, axis=2)
PNG = encoded(PICTURE)


def decoded(tmp_path, name, contents, shape=(3, 32, 48)):
    (tmp_path / name).write_bytes(contents)
    return np.moveaxis(read_dataset(tmp_path / name).main.decode(shape).x[0], 0, -1).astype(int)


def prepared(data, model="mlp:4", validation=None, **options):
    recipe = Recipe(None, model, 1, None, 1e-3, "cosine", "reference", "auto", 0, **options)
    return recipe.prepare(data, validation)


def packed(folder, ending):
    if not ending:
        return folder
    kind = {".zip": "zip", ".tar": "tar", ".tar.gz": "gztar"}[ending]
    return shutil.make_archive(folder, kind, folder)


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
}


@pytest.mark.parametrize("name", FORMS)
def test_every_lossless_form_gives_the_same_pixels(tmp_path, name):
    contents, expected = FORMS[name]
    np.testing.assert_array_equal(decoded(tmp_path, name, contents), expected)
    luminance = expected @ [0.299, 0.587, 0.114]
    assert abs(decoded(tmp_path, name, contents, (1, 32, 48))[..., 0] - luminance).max() < 1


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


def png_claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


UNREADABLE = [
    ("it is empty", b""),
    ("it is damaged, or is not an image", b"<html>Not Found</html>"),
    ("it is damaged, or is not an image", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"),
    (".*truncated", encoded(stripes(0, 0), "JPEG")[:-40]),
    ("its values are signed or of 32 bits", encoded(np.ones((4, 4), np.float32), "TIFF")),
    *(("it has more than the limit of 80,000,000", png_claiming(n)) for n in (9000, 10**4, 10**5)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("message", "contents"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_an_unreadable_image_is_named(tmp_path, message, contents):
    write_classes(tmp_path, 3)
    (tmp_path / "across" / "bad.png").write_bytes(contents)
    with pytest.raises(hl.FileError, match=rf"^cannot read \S*across/bad.png: {message}"):
        prepared(tmp_path)


def test_all_unreadable_images_are_counted_at_once(tmp_path):
    write_classes(tmp_path, 100)
    write_files(tmp_path / "down", {f"bad{n}.jpg": b"" for n in range(5)})
    (tmp_path / "across" / "link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "across" / "pipe.png")
    message = r"(?s)7 images.*link.png: No such.*pipe.png: it is not a regular.*and 2 more"
    with pytest.raises(hl.FileError, match=message):
        prepared(tmp_path)


CAT_AND_DOG = ["cat", "dog"]
# The files, and the classes of the main, the validation and the test part.
LAYOUTS = {
    "cat/a dog/b": (CAT_AND_DOG, None, None),
    "pets/2024/cat/a pets/2024/dog/b": (CAT_AND_DOG, None, None),
    "cat/old/a cat/new/a dog/b": (["cat", "cat", "dog"], None, None),
    "train/cat/a train/dog/b": (CAT_AND_DOG, None, None),
    "Train/cat/a Train/dog/b TEST/dog/c": (CAT_AND_DOG, None, ["dog"]),
    "x/train/cat/a x/train/dog/b x/Val/cat/c x/test/dog/d": (CAT_AND_DOG, ["cat"], ["dog"]),
    "training/cat/a training/dog/b validation/cat/c": (CAT_AND_DOG, ["cat"], None),
    "train/cat/a train/dog/b test/c": (CAT_AND_DOG, None, "unlabelled"),
    "train/cat/a train/dog/b test/test/c": (CAT_AND_DOG, None, "unlabelled"),
    "a_train/a_train/cat/a a_train/a_train/dog/b test_set/dog/c": (CAT_AND_DOG, None, ["dog"]),
    "car/a train/b": (["car", "train"], None, None),
    "bullet_train/a test_tube/b": (["bullet_train", "test_tube"], None, None),
    "train/car/a train/train/b test/car/c test/train/d": (["car", "train"], None, ["car", "train"]),
    "cat/a": (["cat"], None, None),
    "a b": ("unlabelled", None, None),
}


@pytest.mark.parametrize("ending", ["", ".zip", ".tar", ".tar.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_are_wrappings_parts_or_classes(tmp_path, layout, ending):
    files = {f"{name}.png": PNG for name in layout.split()}
    litter = (".DS_Store", "__MACOSX/cat/._a.png", "cat/._a.png", "cat/Thumbs.db", ".git/a.png")
    write_files(tmp_path / "data", files | dict.fromkeys(litter, b"litter"))
    dataset = read_dataset(packed(tmp_path / "data", ending))
    parts = (dataset.main, dataset.validation, dataset.test)
    found = [part and ("unlabelled" if part.y is None else part.y.tolist()) for part in parts]
    assert tuple(found) == LAYOUTS[layout]
    assert (dataset.main.decode((3, 32, 48)).x == np.moveaxis(PICTURE, -1, 0)).all()


@pytest.mark.parametrize(
    ("stray", "reason"),
    [
        ("README.md", "hidden, or are not named like images"),
        ("train/down/IMG_1.HEIC", "hidden, or are not named like images"),
        ("train/.cache/a.png", "hidden, or are not named like images"),
        ("cover.png", "outside test and train"),
        ("samples/a.png", "outside test and train"),
        ("train/cover.png", "in no class's folder"),
        ("test/cover.png", "in no class's folder"),
    ],
)
def test_a_stray_file_is_named_and_changes_nothing(tmp_path, stray, reason):
    write_classes(tmp_path / "train", 3)
    write_classes(tmp_path / "test", 2)
    clean = prepared(tmp_path)
    write_files(tmp_path, {stray: PNG})
    with pytest.warns(UserWarning, match=f"not used, as they are {reason}.*{stray}") as caught:
        found = prepared(tmp_path)
    assert len(caught) == 1
    for part, expected in ((found.rows, clean.rows), (found.held_out, clean.held_out)):
        np.testing.assert_array_equal(part.x, expected.x)
        np.testing.assert_array_equal(part.y, expected.y)


def test_zips_from_windows_and_macos(tmp_path):
    path = tmp_path / "DATA.ZIP"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("pets\\cat\\", b"")
        archive.writestr("pets\\cat\\a.png", PNG)
        archive.writestr("pets/cafe##/a.png", PNG)
    contents = path.read_bytes()
    # macOS writes decomposed UTF-8, without the flag that says so.
    path.write_bytes(contents.replace(b"cafe##", "cafe\u0301".encode()))
    assert read_dataset(path).main.y.tolist() == ["caf\xe9", "cat"]
    path.write_bytes(contents.replace(b"cafe##", "caf\xe9ss".encode("cp437")))
    with pytest.raises(hl.FileError, match="names that are not UTF-8; unpack it"):
        read_dataset(path)


def test_a_damaged_zip_directory_hides_no_file(tmp_path):
    path = tmp_path / "pets.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("cat/a.png", "dog/a.png", "dog/b.png"):
            archive.writestr(name, PNG)
    contents = bytearray(path.read_bytes())
    contents[contents.index(b"PK\x01\x02") + 33] = 1  # the first comment's length
    path.write_bytes(contents)
    with pytest.raises(hl.FileError, match="damaged"):
        read_dataset(path)


BAD_LAYOUTS = {
    "has images but no classes.*subfolder": "a.png b.png",
    "train has images but no classes": "train/cat.1.png test/1.png",
    "needs 2 to 100,000 different labels": "cat/a.png cat/b.png",
    "both val and valid as its validation part": "train/a/a.png val/a/a.png valid/a/a.png",
    "test, the label 'eel' is not one of": "train/cat/a.png train/dog/a.png test/eel/a.png",
    "no data that hotloop reads.*It found cat/a.heic": "cat/a.heic",
    "Python version, whose pickles": "cifar-10-batches-py/data_batch_1",
}


@pytest.mark.parametrize("message", BAD_LAYOUTS)
def test_a_bad_layout(tmp_path, message):
    write_files(tmp_path, dict.fromkeys(BAD_LAYOUTS[message].split(), PNG))
    with pytest.raises(hl.InputError, match=message):
        prepared(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, {"data/cat/a.png": PNG, "elsewhere/a.png": PNG})
    (tmp_path / "data" / "dog").symlink_to(tmp_path / "elsewhere")
    assert read_dataset(tmp_path / "data").main.y.tolist() == CAT_AND_DOG
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "data")
    with pytest.raises(hl.FileError, match="back is a link to a folder that holds it"):
        read_dataset(tmp_path / "data")


@pytest.mark.parametrize("ending", ["", ".zip", ".tar.gz"])
@pytest.mark.parametrize(
    ("limit", "message"), [("MOST_FILES", "more than 5 files"), ("MOST_FILE_BYTES", "1 GiB")]
)
def test_the_limits_on_files(tmp_path, monkeypatch, ending, limit, message):
    write_classes(tmp_path / "data", 3)
    monkeypatch.setattr(listing, limit, 5)
    with pytest.raises(hl.FileError, match=message):
        prepared(packed(tmp_path / "data", ending))


def test_what_an_archive_claims_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", PNG)
        archive.getinfo("a.png").file_size = 1 << 40
    member = tarfile.TarInfo("a.png")
    member.size = 1 << 40
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    for name in ("a.zip", "a.tar"):
        with pytest.raises(hl.FileError, match="unpacks to over 64 GiB"):
            read_dataset(tmp_path / name)


def test_images_that_outgrow_memory_are_refused_undecoded(tmp_path):
    (tmp_path / "a.png").write_bytes(b"never opened")
    images = read_dataset(tmp_path / "a.png").main
    many = type(images)("many", images.sources * 10**6, None)
    with pytest.raises(hl.OutOfMemoryError, match="1,000,000 images of many at 2048x2048"):
        many.decode((3, 2048, 2048))


def timeless_archives():
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as zip_file, tarfile.open(None, "w", tarred) as tar_file:
        for name in ("cat/a.png", "dog/a.png"):
            zip_file.writestr(zipfile.ZipInfo(name), PNG, zipfile.ZIP_DEFLATED)
            member = tarfile.TarInfo(name)
            member.size = len(PNG)
            tar_file.addfile(member, io.BytesIO(PNG))
    tar = tarred.getvalue()
    return {"a.zip": zipped.getvalue(), "a.tar": tar, "a.tgz": gzip.compress(tar, mtime=0)}


ARCHIVES = timeless_archives()
WHOLE_FILES = ARCHIVES | {
    f"a.{kind}": encoded(PICTURE, kind) for kind in ("png", "jpeg", "gif", "tiff", "webp")
}


@pytest.mark.filterwarnings("ignore")
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("damaged") / data.draw(st.sampled_from(list(WHOLE_FILES)))
    contents = bytearray(WHOLE_FILES[path.name])
    start = data.draw(st.integers(0, len(contents)))
    length = data.draw(st.sampled_from([1, 4, 10**6]))
    contents[start : start + length] = data.draw(st.binary(max_size=4))
    path.write_bytes(contents)
    try:
        x = read_dataset(path).main.decode((3, 8, 8)).x
    except hl.FileError as error:
        assert path.name in str(error)
    else:
        assert len(x) == (2 if path.name in ARCHIVES else 1)


def test_a_tar_cut_between_two_files_is_refused(tmp_path):
    write_files(tmp_path / "a", {"cat/a.png": PNG, "dog/a.png": PNG})
    path = packed(tmp_path / "a", ".tar")
    with tarfile.open(path) as archive:
        os.truncate(path, archive.getmembers()[-1].offset)
    with pytest.raises(hl.FileError, match="is truncated"):
        read_dataset(path)


PIXELS = np.random.default_rng(0).integers(200, size=(6, 3, 32, 32), dtype=np.uint8)


def batch(rows):
    return b"".join(bytes([row % 3]) + PIXELS[row].tobytes() for row in rows)


BATCHES = {
    "data_batch_1.bin": batch([0, 1]),
    "data_batch_2.bin": batch([2, 3]),
    "test_batch.bin": batch([4, 5]),
    "batches.meta.txt": b"\xef\xbb\xbfship\r\nfrog\r\npickup truck\r\n\r\n",
    "readme.html": b"<html>",
}


@pytest.mark.parametrize("ending", ["", ".zip", ".tar.gz"])
def test_cifars_batches(tmp_path, ending):
    write_files(tmp_path / "data" / "cifar-10-batches-bin", BATCHES)
    training = prepared(packed(tmp_path / "data", ending), model=None)
    np.testing.assert_array_equal(training.rows.x, PIXELS[:4])
    np.testing.assert_array_equal(training.held_out.x, PIXELS[4:])
    assert training.rows.y.tolist() == ["ship", "frog", "pickup truck", "ship"]
    assert training.model_name == "cifar"
    assert training.pipeline.model.layers[0] == hl.nn.Normalize(0, 255)


def test_one_batch_with_or_without_its_names(tmp_path):
    write_files(tmp_path, BATCHES)
    assert read_dataset(tmp_path / "test_batch.bin").main.y.tolist() == ["frog", "pickup truck"]
    (tmp_path / "batches.meta.txt").unlink()
    assert read_dataset(tmp_path / "test_batch.bin").main.y.tolist() == [1, 2]


BAD_BATCHES = {
    "data_batch_2.bin is truncated": {"data_batch_2.bin": batch([0])[:-1]},
    "label 2, but batches.meta.txt has 2 classes": {"batches.meta.txt": b"a\nb"},
    "must name each class once": {"batches.meta.txt": b"a\nb\na"},
    "has both .*copy/test_batch.bin": {"copy/test_batch.bin": batch([0])},
}


@pytest.mark.parametrize("message", BAD_BATCHES)
def test_a_bad_batch(tmp_path, message):
    write_files(tmp_path, BATCHES | BAD_BATCHES[message])
    with pytest.raises(hl.FileError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("sizes", "mode", "image_size", "shape", "model"),
    [
        ([(28, 28)], "L", None, (1, 28, 28), "lenet"),
        ([(28, 28)], "P", None, (1, 28, 28), "lenet"),
        ([(20, 30), (24, 36), (90, 90)], "RGB", None, (3, 24, 36), "cifar"),
        ([(300, 400)], "RGB", None, (3, 48, 64), "cifar"),
        ([(300, 400)], "L", 40, (1, 40, 40), "cifar"),
        ([(8, 8)], "RGB", None, (3, 8, 8), "mlp"),
        ([(8, 8)], "RGB", (16, 20), (3, 16, 20), "cifar"),
    ],
)
def test_the_default_size_channels_and_model(tmp_path, sizes, mode, image_size, shape, model):
    colour = (200, 30, 30) if mode == "RGB" else (90, 90, 90)
    for name in CAT_AND_DOG:
        for height, width in sizes:
            image = Image.new("RGB", (width, height), colour)
            contents = encoded(image.convert(mode, palette=Image.Palette.ADAPTIVE))
            write_files(tmp_path, {f"{name}/{height}.png": contents})
    training = prepared(tmp_path, None, 0, image_size=image_size)
    assert (training.pipeline.model.input_shape, training.model_name) == (shape, model)
    assert training.pipeline.model.layers[0] == hl.nn.Normalize(0, 255)


def test_one_colour_image_keeps_the_colours(tmp_path):
    write_files(tmp_path, {f"cat/{n}.png": encoded(GREY) for n in range(300)} | {"dog/a.png": PNG})
    assert prepared(tmp_path).pipeline.model.input_shape == (3, 32, 48)


def test_a_saved_pipeline_takes_images_in_every_way(device, tmp_path):
    write_classes(tmp_path / "data", 20)
    options = {"epochs": 12, "lr": 1e-2, "augment": ["flip"], "device": device}
    hl.train(tmp_path / "data", model="lenet", **options).save(tmp_path / "model")
    pipeline = hl.load(tmp_path / "model", device)
    assert pipeline.classes == CLASSES and pipeline.model.input_shape == (3, 16, 16)

    arrays, expected = np.stack([stripes(1, 900), stripes(0, 901)]), CLASSES[::-1]
    images = [Image.fromarray(array) for array in arrays]
    paths = [tmp_path / "new" / name for name in ("a.png", "b.png")]
    write_files(tmp_path / "new", {"a.png": encoded(images[0]), "b.png": encoded(images[1])})
    probabilities = pipeline.predict_proba(np.moveaxis(arrays, -1, 1))
    for data in (arrays, images, paths, tmp_path / "new", packed(tmp_path / "new", ".zip")):
        assert pipeline.predict(data).tolist() == expected
        np.testing.assert_array_equal(pipeline.predict_proba(data), probabilities)
    assert pipeline.predict(str(paths[0])).tolist() == expected[:1]
    assert pipeline.predict(images[0].resize((90, 50))).tolist() == expected[:1]
    assert pipeline.predict_files(tmp_path / "new") == dict(
        zip(map(str, paths), expected, strict=True)
    )
    assert pipeline.evaluate(paths, expected)["accuracy"] == 1

    # By name: as the only class there, "down" is not class 0.
    shutil.rmtree(tmp_path / "data" / "across")
    assert pipeline.evaluate(tmp_path / "data")["accuracy"] == 1
    write_files(tmp_path / "data", {"diagonal/a.png": PNG})
    with pytest.raises(hl.InputError, match=r"'diagonal' is not one of .*\('across', 'down'\)"):
        pipeline.evaluate(tmp_path / "data")


def test_a_list_of_files_with_numbers_is_a_regression(tmp_path):
    levels = np.arange(0, 250, 5)
    write_files(tmp_path, {f"{n}.png": encoded(np.full((4, 4), n, np.uint8)) for n in levels})
    paths = [tmp_path / f"{n}.png" for n in levels]
    pipeline = hl.train((paths, levels / 10), model="mlp:16", lr=1e-2, device="reference")
    assert pipeline.predict(paths[30]) == pytest.approx([15], abs=0.5)
    with pytest.raises(hl.InputError, match=r"50 images, but targets of shape \(49,\)"):
        pipeline.evaluate(paths, levels[1:])


X, Y = np.stack([stripes(n % 2, n) for n in range(20)]), np.arange(20) % 2


@pytest.mark.parametrize(
    ("x", "model"), [(X[..., 0], "lenet"), (X[..., 0], "mlp:4"), (X, "lenet"), (X, "mlp:4")]
)
def test_a_model_of_arrays_of_pixels_takes_files(tmp_path, x, model):
    pipeline = hl.train((x, Y), model=model, epochs=1, device="reference")
    write_files(tmp_path, {f"{n}/a.png": encoded(x[n]) for n in (0, 1)})
    np.testing.assert_array_equal(pipeline.predict_proba(tmp_path), pipeline.predict_proba(x[:2]))
    assert pipeline.evaluate(tmp_path) == pipeline.evaluate(x[:2], Y[:2])


@pytest.mark.parametrize(
    ("x", "model", "message"),
    [
        (X / 255, "lenet", "not trained on pixels from 0 to 255"),
        (X // 16, "mlp:4", "not trained on pixels from 0 to 255"),
        (X * 1.0, "mlp:4", "not trained on pixels from 0 to 255"),
        (X.reshape(20, -1), "mlp:4", r"rows of shape \(768,\), which are not"),
    ],
)
def test_a_model_of_other_values_refuses_files(x, model, message):
    with pytest.raises(hl.InputError, match=message):
        prepared((x, Y), model).pipeline.predict(Image.open(io.BytesIO(PNG)))


@pytest.mark.parametrize("layout", ["NHW", "NCHW", "NHWC", "NHW1", "floats"])
def test_arrays_in_any_layout_train_the_same_model(layout):
    colour = np.moveaxis(X[:, :, :14], -1, 1).copy()
    colour[:, :, 0, :2] = 0, 255
    clean = colour[:, :1] if layout in ("NHW", "NHW1") else colour
    x = {"NHW": clean[:, 0], "NCHW": clean, "floats": clean / 255}.get(
        layout, np.moveaxis(clean, 1, -1)
    )
    options = {"model": "lenet", "epochs": 2, "augment": ("flip", "crop"), "device": "reference"}
    found, expected = hl.train((x, Y), **options), hl.train((clean, Y), **options)
    assert found.model.input_shape == clean.shape[1:]
    np.testing.assert_allclose(found.predict_proba(x), expected.predict_proba(clean), 1e-9)
    plain = hl.train((x, Y), **options | {"augment": ()})
    assert plain.history.loss != found.history.loss


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.reshape(20, -1), {"model": "lenet"}, r"lenet is for images.*shape \(768,\)"),
        (X.reshape(20, -1), {"augment": ["flip"]}, "augmentation is for images"),
        (X[:, :8], {"model": "cifar"}, "smaller than 16x16.*these are 8x16"),
        (X, {"image_size": 32}, "only image files are resized"),
        (X, {"image_size": (1, 2, 3)}, "image size must be a whole number"),
        (X, {"image_size": 5000}, "image size must be between 1 and 2,048"),
        (X, {"augment": ["blur"]}, "must be one of flip, crop"),
    ],
)
def test_arrays_that_do_not_suit_the_options(x, options, message):
    with pytest.raises(hl.InputError, match=message):
        prepared((x, Y), **options)

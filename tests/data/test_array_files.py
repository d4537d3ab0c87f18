"""Reading IDX, NPZ and NPY files."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotloop as hl
from hotloop._reading import read_dataset

IMAGES = np.arange(6 * 3 * 4, dtype=np.uint8).reshape(6, 3, 4)
LABELS = np.array([0, 1, 2, 0, 1, 2], np.uint8)


def idx(array, code=0x08):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "spell",
    [
        "{}-{}-idx{}-ubyte",
        "{}-{}.idx{}-ubyte",
        "{}-{}-IDX{}-UBYTE.GZ",
        "emnist-digits-{}-{}-idx{}-ubyte.gz",
    ],
)
def test_idx_folders_under_their_usual_names(tmp_path, pack, spell):
    for split, rows in (("train", 6), ("t10k", 2)):
        (tmp_path / spell.format(split, "images", 3)).write_bytes(pack(idx(IMAGES[:rows])))
        (tmp_path / spell.format(split, "labels", 1)).write_bytes(pack(idx(LABELS[:rows])))
    for stray in (".DS_Store", "README.txt", "._train-images-idx3-ubyte"):
        (tmp_path / stray).write_text("stray")
    dataset = read_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.main.x, IMAGES)
    assert dataset.main.y.tolist() == LABELS.tolist() and dataset.test.y.tolist() == [0, 1]
    assert read_dataset(tmp_path / spell.format("t10k", "images", 3)).main.y.tolist() == [0, 1]


def test_idx_values_are_big_endian(tmp_path):
    (tmp_path / "values.idx").write_bytes(idx(IMAGES.astype(np.float32), 0x0D))
    np.testing.assert_array_equal(read_dataset(tmp_path / "values.idx").main.x, IMAGES)


BAD_IMAGES = {
    "is truncated: it has 71 of the 72 bytes": idx(IMAGES)[:-1],
    "has more than the 72 bytes": idx(IMAGES) + b"x",
    "truncated or damaged": gzip.compress(idx(IMAGES))[:-9],
    "not an IDX file": b"<html>Not Found</html>",
    "over 64 GiB": struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3),
    "which is empty": idx(IMAGES[:0]),
    "5 rows of inputs, but targets of shape": idx(IMAGES[:5]),
}


@pytest.mark.parametrize("message", BAD_IMAGES)
def test_a_bad_idx_file(tmp_path, message):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(BAD_IMAGES[message])
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    with pytest.raises(hl.InputError, match=f"train-images.*{message}"):
        read_dataset(tmp_path)


def test_a_folder_of_no_or_of_two_data_sets(tmp_path):
    with pytest.raises(hl.FileError, match="no data that hotloop reads"):
        read_dataset(tmp_path)
    for name in ("a-train-images-idx3-ubyte", "a-train-images-idx3-ubyte.gz"):
        (tmp_path / name).write_bytes(idx(IMAGES))
    with pytest.raises(hl.InputError, match="inputs but no targets"):
        hl.train(tmp_path)
    (tmp_path / "b-train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    with pytest.raises(hl.FileError, match="keep one data set in a folder"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "x y",
        "X Y",
        "arr_0 arr_1",
        "images labels",
        "data target",
        "x_train y_train x_test y_test",
        "trainX trainY testX testY",
        "train_images train_labels val_images val_labels",
    ],
)
def test_npz_under_its_usual_names(tmp_path, names):
    arrays = dict(zip(names.split(), (IMAGES, LABELS, IMAGES[:2], LABELS[:2]), strict=False))
    with (tmp_path / "DATA.NPZ").open("wb") as file:
        np.savez(file, **arrays)
    dataset = read_dataset(tmp_path / "DATA.NPZ")
    np.testing.assert_array_equal(dataset.main.x, IMAGES)
    assert dataset.to_score.y.tolist() == LABELS[: 6 if len(arrays) == 2 else 2].tolist()


BAD_ARCHIVES = {
    "name the inputs x and the targets y": {"a": IMAGES, "b": LABELS},
    "'arr_3'.*name the inputs": {f"arr_{index}": IMAGES for index in range(4)},
    "has both x and images": {"x": IMAGES, "images": IMAGES},
    "holds Python objects": {"x": IMAGES, "y": LABELS.astype(object)},
    "Xte in .* has rows like the inputs": {"x": IMAGES, "y": LABELS, "Xte": IMAGES[:2]},
    "pics in .* has rows like": {"pics": IMAGES[:5], "x_test": IMAGES, "y_test": LABELS},
    "is empty": {"x": IMAGES[:0], "y": LABELS[:0]},
    "not real numbers": {"x": IMAGES.astype(str), "y": LABELS},
    r"\(x\) has NaN at index \[0, 0, 0\]": {"x": IMAGES * np.nan, "y": LABELS},
    "the target has NaN": {"x": IMAGES, "y": LABELS * np.nan},
    "needs 2 to 100,000 different labels": {"x": IMAGES, "y": LABELS * 0},
    "too few rows": {"x": IMAGES[:2], "y": LABELS[:2]},
}


@pytest.mark.parametrize("message", BAD_ARCHIVES)
def test_a_bad_archive(tmp_path, message):
    np.savez(tmp_path / "data.npz", **BAD_ARCHIVES[message])
    with pytest.raises(hl.InputError, match=message):
        hl.train(tmp_path / "data.npz", device="reference")


@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("damaged") / data.draw(
        st.sampled_from(["a.npz", "a.npy", "a.idx", "a.idx.gz"])
    )
    if path.suffix == ".npz":
        np.savez_compressed(path, x=IMAGES, y=LABELS)
    elif path.suffix == ".npy":
        np.save(path, IMAGES)
    else:
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(idx(IMAGES)))
    contents = bytearray(path.read_bytes())
    start = data.draw(st.integers(0, len(contents)))
    contents[start : start + data.draw(st.sampled_from([1, 4, 1000]))] = data.draw(
        st.binary(max_size=4)
    )
    path.write_bytes(contents)
    try:
        assert read_dataset(path).main.x.size
    except hl.InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("part", ["val", "test"])
def test_a_lone_part_is_not_its_own_validation(tmp_path, part):
    np.savez(tmp_path / "a.npz", **{f"x_{part}": IMAGES, f"y_{part}": LABELS})
    dataset = read_dataset(tmp_path / "a.npz")
    assert (dataset.validation, dataset.test) == (None, None)


def test_each_part_of_an_archive_has_its_use(tmp_path):
    parts = {"x_train": IMAGES, "y_train": LABELS, "x_val": IMAGES[:3], "y_val": LABELS[:3]}
    np.savez(tmp_path / "a.npz", **parts, x_test=IMAGES[:2], y_test=LABELS[:2])
    np.savez(tmp_path / "b.npz", **parts, x_test=IMAGES[:2], x_other=IMAGES)
    with pytest.warns(UserWarning, match="not used: .*x_other"):
        unlabelled = read_dataset(tmp_path / "b.npz")
    for dataset, rows in ((read_dataset(tmp_path / "a.npz"), [3, 2, 2]), (unlabelled, [3, 3, 2])):
        assert [
            len(p.x) for p in (dataset.to_validate, dataset.to_score, dataset.to_predict)
        ] == rows


def test_a_mean_of_one_row_is_no_part(tmp_path):
    np.savez(tmp_path / "data.npz", x=IMAGES, y=LABELS, mean=IMAGES.mean(0, keepdims=True))
    with pytest.warns(UserWarning, match="not used.*mean"):
        np.testing.assert_array_equal(read_dataset(tmp_path / "data.npz").main.x, IMAGES)

"""A newcomer's slips with a pipeline are understood, or answered with what to do instead."""

import warnings

import numpy as np
import pytest
from pictures import stripes, write_classes
from PIL import Image
from support import refusal

import hotloop as hl
from hotloop._data import table_names
from hotloop._images.read import formats
from hotloop._tables.encode import new_rows

OPTIONS = {"model": "mlp:4", "epochs": 1, "device": "reference"}


@pytest.fixture(scope="module")
def pipeline():
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    table = {"width_a": a, "width_b": b, "town": ["Ayr", "Cork"] * 30, "y": a + b}
    return hl.train(table, "y", **OPTIONS)


def test_a_missing_column_is_not_mistaken_for_another_input(pipeline):
    row = {"width_a": 0, "town": "Ayr"}
    with pytest.raises(hl.InputError, match=r"'width_b', which the model takes\. It has"):
        pipeline.predict(row)
    with pytest.raises(hl.InputError, match="Did you mean 'wdth b2'"):
        pipeline.predict(row | {"wdth b2": 0})


@pytest.mark.parametrize("repeats", [1, 10])
def test_unseen_categories_are_named(pipeline, repeats):
    towns = ["Ayr", "Rome", "Rome", "Oslo", "Bern", "Kyiv"] * repeats
    rows = {"width_a": [0] * len(towns), "width_b": [0] * len(towns), "town": towns}
    expected = rf"{5 * repeats} in 'town' \(such as 'Rome', 'Oslo', 'Bern'\)$"
    with pytest.warns(UserWarning, match=expected):
        pipeline.predict(rows)
    with pytest.warns(UserWarning, match=r"such as 'a\\x1bb'"):
        pipeline.predict(rows | {"town": ["a\x1bb", *["Ayr"] * (len(towns) - 1)]})


def test_commands_recognise_a_model_in_the_wrong_place(pipeline, tmp_path):
    pipeline.save(model := tmp_path / "model.safetensors")
    (table := tmp_path / "new.csv").write_text("a\n1\n")
    for command in ("predict", "eval"):
        assert f"hotloop {command} {model} {table}" in refusal(command, table, model)
    assert "hotloop.load(path).model.summary()" in refusal("inspect", model)


@pytest.mark.parametrize("name", ["a.csv", "a.XLSX", "a.parquet", "a.npz", "a.jpg", "a.csv.gz"])
def test_saving_replaces_a_model_but_no_data(pipeline, tmp_path, name):
    (path := tmp_path / name).write_text("part,price\n")
    for save in (pipeline.save, pipeline.model.save):
        with pytest.raises(hl.FileError, match="holds data"):
            save(path)
    assert path.read_text() == "part,price\n"
    path.unlink()
    pipeline.save(path)
    pipeline.save(path)
    assert hl.load(path, "reference").columns == pipeline.columns


def test_saving_spares_every_kind_of_table_and_image_that_is_read(pipeline, tmp_path):
    spreadsheets = *table_names.WORKBOOKS, *table_names.OTHER_SPREADSHEETS
    for ending in (*table_names._TEXT, *table_names.PARQUET, *spreadsheets, *formats._ENDINGS):
        (path := tmp_path / f"iris{ending}").write_text("5.1,setosa\n")
        with pytest.raises(hl.FileError, match="holds data"):
            pipeline.save(path)


@pytest.mark.parametrize("width", [50, 144])  # a row of 144 pixels has as many values as an input
def test_one_picture_may_be_an_array(tmp_path, width):
    write_classes(tmp_path, 5)
    pipeline = hl.train(tmp_path, image_size=12, **OPTIONS)
    assert pipeline.model.input_shape == (3, 12, 12)
    image = Image.fromarray(stripes(1, 0)).convert("RGB").resize((width, 70))
    np.testing.assert_array_equal(pipeline.encode(np.asarray(image)), pipeline.encode(image))
    with pytest.raises(hl.InputError, match="shape"):  # it may be rows of the wrong length
        pipeline.predict(np.asarray(image)[..., 0])
    with pytest.raises(hl.InputError, match="in float64 its scale is unknown"):
        pipeline.predict(np.asarray(image) / 255)


def test_a_report_is_titled_by_the_data_set_and_not_its_part(tmp_path):
    for part in ("train", "val"):
        write_classes(tmp_path / "ants" / part, 5)
    hl.train(tmp_path / "ants", report=tmp_path / "report.html", **OPTIONS)
    assert "Classification in ants<" in (tmp_path / "report.html").read_text("utf-8")


def test_warnings_of_ever_new_categories_take_bounded_memory(pipeline, monkeypatch):
    monkeypatch.setattr(new_rows, "_WARNINGS_REMEMBERED", 5)
    with warnings.catch_warnings(record=True, action="default"):
        for number in range(30):
            pipeline.predict({"width_a": 0, "width_b": 0, "town": f"town {number}"})
    assert 0 < len(new_rows.__warningregistry__) < 10

"""From a table to a model and back: the decisions, the answers, and real tables."""

import csv
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import MNIST
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import python_command, refusal, run_python
from table_cases import NAMES, as_text, houses, trained, write

import hotloop as hl
from benchmarks import tables as large
from hotloop._model import model_file
from hotloop._pipeline.recipe import Recipe
from hotloop._pipeline.search import _parts, search
from hotloop._tables.describe.training_table import Roles
from hotloop._tables.read.options import Reading

TABLES = MNIST.parent / "tables"
ROWS = houses(120)
FRAME = pd.DataFrame(ROWS, columns=NAMES)
COUNT = np.arange(100)
needs_tables = pytest.mark.skipif(
    not TABLES.is_dir(), reason="needs tables that are not in the repository"
)


def prepared(data, target, validation=None, **options):
    roles = Roles.of(target=target)
    recipe = Recipe(None, "mlp:4", 1, None, 1e-3, "cosine", "reference", "auto", 0, roles=roles)
    return recipe.prepare(data, validation, **options)


def encoded(pipeline, data, **reading):
    return pipeline._to_predict(data, Reading.of(reading)).x


@pytest.mark.parametrize(
    ("name", "column", "decision"),
    [
        ("x", np.sin(COUNT), "number"),
        ("x", np.where(COUNT % 2, np.nan, COUNT / 3), "number: 50 missing, filled and flagged"),
        ("x", ["-", "1.5", "none", "2"] * 25, "number: 50 missing, filled and flagged"),
        ("x", [None, 1] * 50, "number: 50 missing, filled and flagged"),
        ("year", 1920 + COUNT, "number"),
        ("grid", COUNT % 7, "number"),
        ("x", [5] * 100, "left out: constant"),
        ("x", ["Same"] * 97 + ["SAME "] * 3, "left out: constant"),
        ("x", ["Mb", "MB "] * 50, "2 categories"),
        ("x", ["NA", None] * 50, "1 category: 50 missing, filled and flagged"),
        ("x", [np.nan, None, pd.NA, pd.NaT] * 25, "left out: empty"),
        ("x", COUNT[::-1] + 5000, "left out: it counts the rows"),
        ("x", COUNT * 37 % 100 + 20, "number"),
        ("Sl. No.", COUNT * 37 % 100 + 1, "left out: an ID"),
        ("x", ["02116", "00501", "10001", "94110"] * 25, "4 categories"),
        ("x", ["07", *map(str, COUNT[1:] % 30)], "number"),
        ("x", ["0450", *map(str, COUNT[1:] ** 2)], "number"),
        ("x", [f"{n % 4 + 1}.{n % 9 + 1}.{n % 7 + 10}" for n in COUNT % 45], "45 categories"),
        ("x", ["2G", "2.5G", "3G", "4G"] * 25, "4 categories"),
        ("x", pd.Categorical(COUNT % 40 * 7), "40 categories"),
        ("x", ["1.2.10", "1.10.12", "2.1.11", "3.4.15"] * 25, "4 categories"),
        ("x", [f"{n % 50} kg" for n in COUNT], "number: in kg"),
        ("x", [f"{n % 6 + 7}{'ABC'[n // 6 % 3]}" for n in COUNT], "18 categories"),
        ("x", [f"INV {n * 37}" for n in COUNT], "left out: free text or an ID"),
        ("x", [*np.sin(COUNT[1:]), 9999999], "number: 1 far from the others, drawn in"),
        ("customerId", COUNT**3, "left out: an ID"),
        ("x", [f"{n * 7919:x}-k" for n in COUNT], "left out: free text or an ID"),
        ("store_id", COUNT % 4 * 17, "4 categories"),
        ("x", ["0", "1", "2", "3+"] * 25, "4 categories"),
        ("x", ["None", "Some", "a", "A"] * 25, "4 categories"),
        ("x", [True, False] * 50, "2 categories"),
        (
            "x",
            [f"k{n % 25 if n < 95 else n}" for n in COUNT],
            "25 categories: 5 rarer ones count as unknown",
        ),
        ("x", [f"{n % 24}:30" for n in COUNT], "time of day"),
        (
            "x",
            pd.date_range("2020", periods=100, freq="5h"),
            "date: with its place in the week, day",
        ),
    ],
)
def test_what_becomes_of_a_column(name, column, decision):
    data = {name: column, "other": np.cos(COUNT), "y": COUNT % 2}
    assert trained(data, "y", validation=0).columns[name] == decision


def test_the_users_word_comes_first():
    options = {"ignore": "town,BUILT", "categorical": 3, "numeric": ["ID"], "task": "regression"}
    columns = trained(FRAME, "price", **options).columns
    assert [columns[name] for name in ("id", "rooms", "town")] == [
        "number",
        "5 categories",
        "left out: ignored",
    ]
    assert trained(FRAME, None, ignore="sold").columns["price"] == "target"
    assert trained({"x": COUNT, "y": COUNT**0.5}, None).columns["x"] == "number: the only input"


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (["b", "A", "a ", "C"], ["A", "a", "b", "C"]),
        (["YES", " no", *["yes", "No"] * 10], ["No", "yes"]),
        (["3", "10", "-1"], [-1, 3, 10]),
        (["007", "010"], ["007", "010"]),
        (["01", "001", "010", "10"], ["001", "01", "010", "10"]),
        (["1.0", "2.0", "1"], [1.0, 2.0]),
        (["True", "False"], [False, True]),
        (["TRUE", "FALSE"], ["FALSE", "TRUE"]),
        (["9007199254740993", "9007199254740992"], [2**53, 2**53 + 1]),
        (["0.5", "1.5"], None),
        (list(map(str, [*range(25), *[3] * 300])), None),
    ],
)
def test_the_task_and_the_labels_as_they_were_spelled(y, classes, tmp_path):
    rows = [[np.sin(number), label] for number, label in enumerate(y * 10)]
    path = write(tmp_path, "a.csv", as_text(rows, ["x", "y"]))
    trained(path, "y").save(tmp_path / "model")
    pipeline = hl.load(tmp_path / "model", "reference")
    assert repr(pipeline.classes) == repr(classes)
    assert np.isfinite(pipeline.evaluate(path)["loss"])
    assert classes is None or set(pipeline.predict(path).tolist()) <= set(classes)


def test_a_dataframes_labels_keep_their_type():
    for labels in (["1", "2"], [1, 2], [1.0, 2.0], [False, True]):
        assert repr(
            trained({"x": np.sin(COUNT), "y": pd.Series(labels * 50)}, "y").classes
        ) == repr(labels)


def test_the_encoding_comes_from_the_training_rows_alone():
    training = prepared(FRAME, "price", keeps_table=True)
    held, changed = training.source.scored_rows, FRAME.copy()
    changed.loc[held, ["floor area", "rooms", "town", "price"]] = [1e6, None, "Elsewhere", 0.5]
    other = prepared(changed, "price")
    assert other.pipeline._describe() == training.pipeline._describe()
    rooms = np.delete(FRAME["rooms"].to_numpy(), held)
    np.testing.assert_allclose(training.rows.x[:, 2], (rooms - rooms.mean()) / rooms.std())
    np.testing.assert_array_equal(other.rows.x, training.rows.x)


def test_the_split_is_stratified_and_shuffled():
    training = prepared(
        {"x": np.sin(np.arange(500)), "y": np.repeat(list("abc"), [400, 99, 1])},
        "y",
        keeps_table=True,
    )
    assert np.unique(training.held_out.y, return_counts=True)[1].tolist() == [80, 20]
    assert len(np.unique(np.diff(training.source.scored_rows))) > 5


def test_each_fold_has_its_own_encoding():
    frame = FRAME.assign(town=["Rare", *FRAME["town"][1:]])
    training = prepared(frame, "sold", validation=0, keeps_table=True)
    result, best = search(training, {"lr": [1e-2]}, folds=3, progress=False)
    towns = [each._table.columns[3].categories for _, each, _ in _parts(training, 3)]
    assert sorted("rare" in each for each in towns) == [False, True, True]
    assert len(result.members) == 3 and best.predict(frame[1:]).shape == (119,)


def test_a_regression_answers_in_its_own_units(device, tmp_path):
    options = {"device": device, "epochs": 60, "lr": 1e-2, "model": "mlp:32", "ignore": "built"}
    pipeline = trained(FRAME.dropna(), ["price", "rooms"], **options)
    pipeline.save(tmp_path / "model")
    new = pd.DataFrame(houses(40, seed=1), columns=NAMES).dropna()
    actual = hl.load(tmp_path / "model", device).predict(new)
    np.testing.assert_array_equal(actual, pickle.loads(pickle.dumps(pipeline)).predict(new))
    assert (
        actual.shape == (len(new), 2) and abs(actual[:, 1].mean() / new["price"].mean() - 1) < 0.05
    )


@pytest.fixture(scope="module")
def pipeline():
    return trained(FRAME)


def test_columns_match_by_name_in_any_order(pipeline, tmp_path):
    expected = pipeline.predict_proba(FRAME)
    other = FRAME[NAMES[::-1]].drop(columns=["sold", "id", "note"]).assign(extra=1)
    other.columns = [f" {name.title()} " for name in other.columns]
    other.to_csv(tmp_path / "other.csv")
    np.testing.assert_array_equal(pipeline.predict_proba(tmp_path / "other.csv"), expected)
    for row in (0, 5, 17):  # alone, and so with columns that are wholly missing
        path = write(tmp_path, "one.csv", as_text(ROWS[row : row + 1]))
        np.testing.assert_allclose(pipeline.predict_proba(path)[0], expected[row], rtol=1e-12)
    with pytest.raises(hl.InputError, match=r"lacks the column 'rooms'.*Did you mean 'room'"):
        pipeline.predict(FRAME.rename(columns={"rooms": "room"}))
    with pytest.raises(hl.InputError, match="lacks the column 'sold', which eval compares with"):
        pipeline.evaluate(other)


@pytest.mark.filterwarnings("ignore")
def test_without_a_header_they_match_by_order(tmp_path):
    rows = [[row[7], row[1], row[2], row[6]] for row in ROWS[1:]]
    pipeline = trained(write(tmp_path, "a.csv", as_text(rows, None)), 1)
    expected = encoded(pipeline, tmp_path / "a.csv")
    for new in ([row[1:] for row in rows], [[None, *row[1:]] for row in rows]):
        np.testing.assert_array_equal(
            encoded(pipeline, write(tmp_path, "b.csv", as_text(new, None))), expected
        )
        np.testing.assert_array_equal(encoded(pipeline, new), expected)
    assert pipeline.evaluate([r[1:] for r in rows], [r[0] for r in rows]) == pipeline.evaluate(rows)
    for new, message in (("1.5,2\n", "has 2 columns"), ("1.5,2,3,\n", "has empty columns")):
        with pytest.raises(hl.InputError, match=f"{message}.*needs 4 or, without the target, 3"):
            pipeline.predict(write(tmp_path, "c.csv", new))


def test_what_is_unseen_or_missing_is_average(pipeline):
    new = FRAME[:3].assign(town=["Oslo", None, "AYR"], rooms=None)
    with pytest.warns(UserWarning, match="unseen or rare categories.*1 in 'town'"):
        x = encoded(pipeline, new)
    shares = pipeline._table.columns[3].shares
    np.testing.assert_array_equal(x[:, 2:7], [[0, *shares, 0], [0, *shares, 1], [0, 1, 0, 0, 0]])
    assert pipeline.predict(dict.fromkeys(NAMES, (None, None))).shape == (2,)


def test_no_row_is_lost_in_silence(pipeline, tmp_path):
    rows = [[*row[:-1], None if number in (4, 9) else row[-1]] for number, row in enumerate(ROWS)]
    path = write(tmp_path, "a.csv", as_text(rows))
    for use in (trained, pipeline.evaluate):
        with pytest.warns(UserWarning, match="2 rows with no value for 'sold'.*first is line 6"):
            use(path)
    assert len(pipeline.predict(path)) == len(rows)


def test_what_is_ambiguous_is_asked_once_and_remembered(tmp_path):
    rows = [
        [f"0{n % 9 + 1}/0{n % 7 + 1}/2020", f"{n + 1},250", -99 if n % 5 else n, n % 2]
        for n in range(40)
    ]
    path, options = (
        write(tmp_path, "a.csv", as_text(rows, ["day", "sum", "x", "y"], delimiter=";")),
        {},
    )
    for message, option in (
        ("line 2: 'sum'.*--decimal", {"decimal": "."}),
        ("line 9: 'day'.*--dates dmy", {"dates": "mdy"}),
    ):
        with pytest.raises(hl.InputError, match=message):
            trained(path, "y", **options)
        options |= option
    trained(path, "y", missing=-99, **options).save(tmp_path / "model")
    plain = {"day": ["2020-08-01"], "sum": [8250], "x": [None]}
    pipeline = hl.load(tmp_path / "model", "reference")
    np.testing.assert_array_equal(encoded(pipeline, path)[7:8], encoded(pipeline, plain))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "prize"}, "no column 'prize' for --target. Did you mean 'price'"),
        ({"target": 9}, "position from 1 to 8"),
        ({"target": 0}, "position from 1 to 8"),
        ({"target": 1.5}, "name or its position"),
        ({"target": "note"}, "120 different labels in 120 rows, which is too many"),
        ({"target": "built"}, "holds dates"),
        ({"target": ["price", "rooms"], "task": "classification"}, "one --target"),
        ({"task": "regression"}, "row 1: 'sold' has 'yes', which is not a number"),
        ({"ignore": "sold"}, "both --target and --ignore"),
        ({"ignore": "2,3,4,5,7"}, "no column to learn from: 'id' is an ID"),
        ({"numeric": "town"}, "row 1: 'town' has 'Ayr', which is not a number"),
        ({"model": "lenet"}, "lenet is for images"),
        ({"separator": ";"}, "--separator does not apply to a DataFrame"),
        ({"decimal": ";"}, "--decimal must be one of"),
        ({"encoding": "utf-9"}, "--encoding takes a name"),
        (
            {"validation": FRAME.assign(sold="maybe")},
            "row 1: 'sold' has 'maybe', a label that the model has never seen",
        ),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(hl.InputError, match=message):
        trained(FRAME, **options)


@given(st.data())
def test_any_value_in_a_stored_encoder_loads_or_is_refused(tmp_path_factory, pipeline, data):
    path = tmp_path_factory.mktemp("stored") / "model"
    pipeline.save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    encoder = json.loads(metadata["encoder"])
    part = data.draw(st.sampled_from([encoder, *encoder["columns"]]))
    values = [None, True, -1, 1e300, "x", "date", "target", "category", [], [1], ["a"], [[]], {}]
    part[data.draw(st.sampled_from(list(part)))] = data.draw(st.sampled_from(values))
    metadata["encoder"], arrays = json.dumps(encoder), load_file(path)
    save_file(arrays, path, metadata | {"checksum": model_file.checksum(metadata, arrays)})
    try:
        assert len(hl.load(path, "reference").predict(FRAME[:3])) == 3
    except hl.InputError as error:
        assert str(error)


@pytest.mark.variants("cpu", "cuda")
def test_the_command_line(device, tmp_path):
    labels = {"yes": "=1+1", "no": '-dear, "sir"'}
    write(tmp_path, "a.csv", as_text([[*row[:7], labels[row[7]]] for row in ROWS], delimiter=";"))
    write(
        tmp_path, "new.tsv", as_text([row[6::-1] for row in ROWS[:9]], NAMES[6::-1], delimiter="\t")
    )
    on_device = ("--device", device)
    command = (
        "-m",
        "hotloop",
        "train",
        "a.csv",
        "--target",
        "Sold",
        "--out",
        "m",
        "--json",
        *on_device,
    )
    done = subprocess.run(**python_command(*command), cwd=tmp_path)
    assert (
        json.loads(done.stdout)["rows"] == 120
        and json.loads(done.stdout)["validation"]["accuracy"] > 0.8
    )
    decided = " ".join(done.stderr.split())
    assert (
        "id left out: an ID" in decided and "Task: classification of 'sold', 2 classes" in decided
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.csv", "m", "new.tsv"]

    output = run_python("-m", "hotloop", "predict", "m", "new.tsv", *on_device, cwd=tmp_path)
    rows = list(csv.DictReader(output.splitlines()))
    assert [row["prediction"] for row in rows[1:7]] == [f"'{labels[row[7]]}" for row in ROWS[1:7]]
    assert len(rows) == 9 and list(rows[0])[1:] == [
        f"probability_{labels[k]}" for k in ("no", "yes")
    ]
    assert run_python("-m", "hotloop", "eval", "m", "a.csv", cwd=tmp_path).startswith("120 rows: ")
    assert "lacks the column 'sold'" in refusal("eval", "m", "new.tsv", cwd=tmp_path)


@needs_tables
@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize(
    ("name", "target", "metric", "least"),
    [
        ("penguins", "species", "accuracy", 0.95),
        ("titanic", "Survived", "accuracy", 0.77),
        ("housing", "median_house_value", "r2", 0.81),
        ("abalone", None, "r2", 0.52),
        ("winequality-red", "quality", "accuracy", 0.55),
        ("mnist_train_100", 1, "accuracy", 0.6),
    ],
)
def test_real_tables(device, name, target, metric, least):
    pipeline = hl.train(TABLES / f"{name}.csv", target, device=device)
    assert pipeline.validation[metric] >= least


@needs_tables
def test_a_real_table_that_has_lost_a_field(tmp_path):
    assert "line 9345 has 16 fields" in refusal(
        "train", TABLES / "AirQualityUCI.csv", "--target", "T"
    )
    lines = (TABLES / "AirQualityUCI.csv").read_bytes().splitlines(keepends=True)
    path = write(tmp_path, "a.csv", b"".join(lines[:9344] + lines[9345:]))
    with pytest.raises(hl.InputError, match="line 9332") as refused:
        hl.train(path, "T")
    pipeline = hl.train(path, "T", epochs=10, effort=1, missing=str(refused.value).split("'")[3])
    assert (
        pipeline.columns["RH"] == "number: with a decimal comma"
        and pipeline.validation["r2"] > 0.99
    )


@pytest.mark.parametrize("target", ["sold", "rooms"])
def test_evaluate_has_the_scores_by_class(target, monkeypatch):
    metrics = pytest.importorskip("sklearn.metrics")
    monkeypatch.setattr("hotloop._pipeline.pipeline._OUTPUTS_AT_ONCE", 100)
    pipeline, y = trained(FRAME, target), FRAME[target]
    predicted, scores = pipeline.predict(FRAME), pipeline.evaluate(FRAME)
    expected = {"balanced_accuracy": metrics.balanced_accuracy_score(y, predicted)}
    if target == "sold":
        expected["auc"] = metrics.roc_auc_score(y, pipeline.predict_proba(FRAME)[:, 1])
    assert list(scores) == list(pipeline.validation) == ["loss", "accuracy", *expected]
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    of_one_class = pipeline.evaluate(FRAME[y == y.max()])
    assert "auc" not in of_one_class
    assert of_one_class["balanced_accuracy"] == pytest.approx(of_one_class["accuracy"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_for_a_row_is_under_four_times_its_float32_values(tmp_path):
    peaks = []
    for rows in (100_000, 400_000):
        large.write_table(tmp_path / "large.csv", rows)
        peaks.append(large.start_up(tmp_path / "large.csv", "cpu")[1])
    assert peaks[1] - peaks[0] < 4 * 300_000 * 4 * large.COLUMNS

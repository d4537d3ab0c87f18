"""What objects show in a notebook, and their DataFrames."""

import math
import pickle
import re
import sys
import threading

import numpy as np
import pandas
import pytest
from html_outline import Outline

import hotloop as hl
from hotloop import nn
from hotloop._backends.reference import ReferenceBackend
from hotloop._display import live
from hotloop._model import progress
from hotloop._model.access import borrowed
from hotloop._pipeline.overview import KeptEpochs, training_curves

pytestmark = pytest.mark.filterwarnings("error")
MARKUP = '<script>"x"</script>&amp;'
X = np.random.default_rng(0).normal(size=(40, 3))
Y = X[:, 0] - X[:, 1]
LARGEST_BYTES = 200_000


def shown(thing):
    html = thing._repr_html_()
    assert type(html) is str and len(html.encode()) < LARGEST_BYTES
    return Outline(html)


def model_of(*layers, **options):
    return hl.Model(
        layers or [nn.Dense(4), nn.ReLU(), nn.Dense(1)], 3, device="reference", **options
    )


def sweep(model, grid, **options):
    return hl.sweep(model, X, Y, grid=grid, epochs=2, batch_size=20, folds=2, **options)


@pytest.fixture(scope="module")
def pipeline():
    table = {MARKUP: X[:, 0], "a\x1b\u202e": X[:, 1], f"y{MARKUP}": np.where(Y > 0, MARKUP, "no")}
    return hl.train(pandas.DataFrame(table), model="mlp", epochs=3, device="reference")


def test_a_models_table_and_frame_have_its_layers():
    model = model_of().freeze("0.weight")
    frame = model.to_frame()
    assert frame.iloc[0].to_dict() == {
        "name": "0", "layer": "Dense(4)", "output": "(4,)", "parameters": 16, "trainable": 4
    }  # fmt: skip
    assert frame["parameters"].sum() == sum(each.size for each in model.weights().values())
    assert [row[:5] for row in shown(model).tables[0][2:]] == [
        ["0", "Dense(4)", "(4,)", "16", "4"],
        ["1", "ReLU()", "(4,)", "", ""],
        ["2", "Dense(1)", "(1,)", "5", "5"],
    ]
    assert "with 0 parameters" in shown(model_of(nn.ReLU())).text


def test_a_deep_model_is_abridged():
    model = model_of(*(nn.Dense(2) for _ in range(100)))
    (table,) = shown(model).tables
    assert len(table) == 37 and ["… 66 more"] in table and table[-1][0] == "99"
    assert len(model.to_frame()) == 100


def test_a_model_shows_while_another_thread_has_it():
    model, texts = model_of(), []
    with borrowed(model):
        thread = threading.Thread(target=lambda: texts.append(shown(model).text))
        thread.start()
        thread.join(30)
        assert "21 parameters" in texts[0]


def test_a_historys_frame_has_a_column_for_each_score():
    model = model_of(metrics={MARKUP: lambda output, y: abs(output - y)})
    history = model.fit(X, Y, epochs=3, batch_size=20, validation=(X, Y))
    frame, page = history.to_frame(), shown(history)
    assert list(frame) == ["loss", "val_loss", MARKUP, f"val_{MARKUP}"]
    assert frame.index.name == "epoch" and frame.loc[3, "val_loss"] == history.val_loss[2]
    assert page.tables[0][0] == ["epoch", *frame] and page.tags["polyline"] == 4
    assert page.tables[0][3][:2] == ["3", f"{history.loss[2]:.4g}"]


def test_empty_and_ragged_histories():
    assert "no epochs" in shown(hl.History()).text and hl.History().to_frame().empty
    ragged = hl.History(loss=[2.0, 1.0], val_loss=[3.0])
    assert shown(ragged).tables[0][2] == ["2", "1", "-"]
    assert math.isnan(ragged.to_frame().loc[2, "val_loss"])


@pytest.mark.parametrize(
    ("values", "drawn"),
    [
        ([math.nan], 0),
        ([1.0, math.nan, math.inf, -math.inf, 100.0], 2),
        ([0.0, 0.0], 2),
        ([-3.0, 5e30], 2),
        ([0.0, 5e-324], 2),
        ([5e-324, 1.0], 2),
        ([-1e308, 1.0, 1e308], 1),
        ([1.0, 1.0 + 2e-16], 2),
    ],
)
def test_a_curve_takes_any_values(values, drawn):
    assert shown(hl.History(loss=values)).tags["circle"] == drawn


def test_a_huge_history_is_abridged():
    values = np.random.default_rng(0).random(100_000).tolist()
    names = [f"{prefix}{n}{'x' * 10_000}" for prefix in ("", "val_") for n in range(50)]
    page = shown(hl.History(loss=values, terms=dict.fromkeys(names, values)))
    assert page.tags["svg"] == 6 and "Not all of its 101 scores" in page.text
    assert page.tables[0][-1][0] == "100,000"


def vertices(html):
    (listed,) = re.findall(r'points="([^"]*)"', html)
    return np.array([point.split(",") for point in listed.split()], float)


def test_a_long_curve_keeps_its_ends_and_its_spikes():
    values = np.linspace(2, 1, 5000)
    values[[1001, 3002, 3003]] = 3, 0.5, math.nan
    drawn, whole = (
        vertices(hl.History(loss=each)._repr_html_()) for each in (values.tolist(), [2, 3, 0.5, 1])
    )
    assert len(drawn) < 1000
    assert [*drawn[[0, -1], 1], drawn[:, 1].min(), drawn[:, 1].max()] == [*whole[[0, 3, 1, 2], 1]]


def test_a_list_that_a_callback_keeps_on_a_history_is_no_score():
    history = hl.History(loss=[1.0])
    history.notes = ["warm"]
    assert shown(history).tables[0][0] == ["epoch", "loss"] and list(history.to_frame()) == ["loss"]


def test_a_kept_epoch_is_marked_at_its_point_and_beyond_the_shortest_fold():
    html = training_curves(hl.History(loss=[3.0, 1.0, 2.0]), False, KeptEpochs([2, 5], ""))
    marks, (first, second, _) = re.findall(r'x1="([^"]*)"', html), vertices(html)[:, 0]
    assert list(map(float, marks)) == pytest.approx([second, first + 4 * (second - first)], abs=0.5)
    assert "where the first fold stopped" in html


def test_a_pipeline_shows_a_users_text_as_text(pipeline):
    page = shown(pipeline)
    assert f"classification of 'y{MARKUP}'" in page.text and f"2 classes: '{MARKUP}'" in page.text
    assert [row[0] for row in page.tables[0][1:3]] == [MARKUP, r"a\x1b\u202e"]
    assert f"{pipeline.validation['accuracy']:.2%}accuracy" in page.text and page.tags["svg"] == 2


def test_pipelines_frames_compare_them(pipeline, tmp_path):
    pipeline.save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model", "reference")
    of_arrays = hl.train((X, Y), model="mlp", epochs=1, device="reference")
    frame = pandas.concat([each.to_frame() for each in (pipeline, loaded, of_arrays)])
    assert list(frame["task"]) == ["classification", "classification", "regression"]
    np.testing.assert_equal(
        frame["accuracy"].values, [pipeline.validation["accuracy"], *[np.nan] * 2]
    )
    assert shown(loaded).tables == shown(pipeline).tables and not shown(loaded).tags["svg"]
    assert "rmse" in shown(of_arrays).text


def test_a_sweeps_frames_are_its_table_and_its_members():
    result = sweep(model_of(), {"lr": [1e-3, 1e-2], "weight_decay": [0, 0.1, 0.2]})
    assert result.to_frame().to_dict("records") == result.table
    assert result.to_frame(members=True).to_dict("records") == result.members
    page = shown(result)
    assert page.tables[0][0] == ["lr", "weight_decay", "r2", "spread", "loss", "members"]
    assert page.tables[0][1][2] == f"{result.table[0]['score']:.4g}"
    assert page.tags["polyline"] == 3 + 2 and page.tags["circle"] == 2 * 6


def test_a_sweeps_chart_spreads_out_decays_that_begin_at_zero():
    html = sweep(model_of(), {"weight_decay": [1e-2, 0, 1e-4, 1e-3]})._repr_html_()
    gaps = np.diff(vertices(html)[:, 0])
    assert gaps == pytest.approx([gaps[0]] * 3, abs=0.5)
    assert re.findall(r'middle">([^<]*)', html) == ["0", "0.0001", "0.001", "0.01", "weight_decay"]


def test_a_sweeps_legend_is_in_order_and_its_spread_in_the_scores_unit():
    model = model_of(nn.Dense(2), loss="cross_entropy")
    grid = {"lr": [1e-3, 1e-1, 1e-2], "weight_decay": [0, 0.1]}
    result = hl.sweep(model, X, (Y > 0) * 1, grid=grid, epochs=2, batch_size=20, folds=2)
    assert re.findall(r"</tspan>([^<]*)", result._repr_html_())[-3:] == ["0.001", "0.01", "0.1"]
    assert shown(result).tables[0][1][3] == f"{result.table[0]['spread']:.2%}"


@pytest.mark.filterwarnings("ignore")
def test_a_sweep_that_diverged():
    model = model_of(optimizer=hl.optim.SGD())
    some, every = (sweep(model, {"lr": rates}) for rates in ([1e-2, 1e200], [1e200, 1e250]))
    assert shown(some).tables[0][2] == ["1e+200", "-", "-", "-", "2", "2"]
    assert "Every model diverged" in shown(every).text
    assert every.to_frame()["score"].dtype == float and every.to_frame()["score"].isna().all()


def test_a_sweep_of_any_values():
    def build(activation, **others):
        return model_of(nn.Dense(2), activation(), nn.Dense(1))

    grid = {"activation": [nn.ReLU, nn.Tanh], MARKUP: [MARKUP, None], "widths": [[1], [1, 2]]}
    result = sweep(build, grid)
    page = shown(pickle.loads(pickle.dumps(result)))
    assert page.tables[0][0][:3] == list(grid) and page.tags["svg"] == 3
    assert {row[0] for row in page.tables[0][1:]} == {"ReLU", "Tanh"}
    assert {row[1] for row in page.tables[0][1:]} == {MARKUP, "None"}
    assert result.to_frame()["widths"].tolist() == [row["widths"] for row in result.table]


def test_a_huge_sweep_is_abridged():
    result = sweep(model_of(), {"lr": [1e-3], "weight_decay": [0]})
    changes = [{"lr": n // 100 + 1, "weight_decay": n % 100} for n in range(100_000)]
    result.table = [result.table[0] | each for each in changes]
    result.members = [result.members[0] | each for each in changes]
    page = shown(result)
    assert list(map(len, page.tables)) == [17, 17] and "Only the best values" in page.text


def test_showing_compiles_nothing(pipeline, monkeypatch):
    result = sweep(model_of(), {"seed": [0, 1]})
    monkeypatch.setattr(ReferenceBackend, "compile", lambda *_: pytest.fail("it compiled"))
    for thing in (model_of(), pipeline, pipeline.history, result):
        assert shown(thing).tables and len(thing.to_frame())


def test_only_frames_need_pandas(pipeline, monkeypatch):
    things = model_of(), pipeline, pipeline.history, sweep(model_of(), {})
    monkeypatch.setitem(sys.modules, "pandas", None)
    for thing in things:
        assert shown(thing).tables
        with pytest.raises(hl.MissingExtraError, match="pip install pandas"):
            thing.to_frame()


@pytest.fixture
def bars(monkeypatch):
    """Each text that a notebook's bar would show, however short the run."""
    texts = []
    monkeypatch.setattr(live, "is_notebook", lambda: True)
    monkeypatch.setattr(live.Output, "append", lambda *_: 0)
    monkeypatch.setattr(live.Output, "replace", lambda _, index, line: texts.append(line.text))
    monkeypatch.setattr(progress._NotebookView, "refresh_seconds", 0)
    return texts


@pytest.mark.parametrize("batch_size", [8, 40])
def test_a_sweep_shows_a_loss_before_any_model_is_finished(bars, batch_size):
    options = {"epochs": 3, "batch_size": batch_size, "validation": (X, Y)}
    result = hl.sweep(model_of(), X, Y, grid={"lr": [1e-2]}, **options)
    assert "  loss " in bars[0] and "val loss" not in bars[0]
    assert bars[-1].endswith(f"rows/s  lowest val loss {result.table[0]['loss']:.4g}")


def test_a_tables_search_shows_a_loss_before_any_network_is_finished(bars):
    hl.train(pandas.DataFrame({"a": X[:, 0], "y": Y}), effort=1, epochs=3, device="reference")
    assert any(text.startswith("network 1/") and "val loss" in text for text in bars)


def test_a_bar_with_nothing_to_do_says_so(bars, tmp_path):
    table = pandas.DataFrame({"a": X[:, 0], "y": Y})
    options = {"effort": 1, "epochs": 1, "device": "reference", "checkpoint": tmp_path / "run"}
    hl.train(table, **options)
    hl.train(table, resume=True, **options)
    assert bars[-1] == "nothing left to train"


def test_a_single_networks_kept_epoch_and_baseline_are_shown(pipeline):
    page, best = shown(pipeline), np.argmin(pipeline.history.val_loss) + 1
    assert f"that of epoch {best}, the best" in page.text and page.tags["line"] == 2
    assert "Always answering the classes' shares: loss" in page.text


def test_an_ensembles_curves_mark_each_folds_epoch(tmp_path):
    table, report = {"a": X[:, 0], "b": X[:, 1], "y": Y}, tmp_path / "report.html"
    ensemble = hl.train(table, "y", effort=1, epochs=4, folds=2, device="reference", report=report)
    for page in (shown(ensemble), Outline(report.read_text("utf-8"))):
        assert page.text.count("Each fold keeps its best epoch") == 1
        assert page.tags["line"] == len(ensemble._kept.epochs) > 0

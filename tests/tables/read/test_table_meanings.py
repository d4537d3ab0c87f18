"""Cells that can be read in two ways get the right value, or a message with the flag."""

import datetime
import io
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
from table_cases import as_text, trained, write

import hotloop as hl
from hotloop._tables.read import cells, dates, numerals
from hotloop._tables.read.options import Reading

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COUNT = np.arange(40)
KM = 200 + COUNT**2 * 5
WEIGHT = COUNT % 7 + 1.5
Y = COUNT % 5 + 0.25
PLAIN = {"km": KM, "w": WEIGHT, "y": Y}


@pytest.fixture
def file(tmp_path):
    def written(contents, name="t.csv"):
        if isinstance(contents, list):
            book, stream = openpyxl.Workbook(), io.BytesIO()
            for row in contents:
                book.active.append(row)
            book.save(stream)
            return write(tmp_path, "t.xlsx", stream.getvalue())
        return write(tmp_path, name, contents) if isinstance(contents, str) else contents

    return written


def text_of(separator, names=True, **columns):
    rows = zip(*columns.values(), strict=True)
    return as_text(rows, list(columns) * names, delimiter=separator)


def german(numbers):
    return [f"{number:_}".replace(".", ",").replace("_", ".") for number in numbers.tolist()]


def fitted(data, target="y", **options):
    return trained(data, target, **{"epochs": 1, "validation": 0, **options})


def means(pipeline):
    return {code.name: code.mean for code in pipeline._table.columns if code.width}


def assert_read_as(pipeline, data, plain, **options):
    warnings.filterwarnings("ignore", "numbers far outside")
    actual, expected = (
        pipeline._to_predict(*each).x for each in ((data, Reading.of(options)), (plain, Reading()))
    )
    np.testing.assert_array_equal(actual, expected)


TRAINING_FILES = {
    "grouped": text_of(";", km=german(KM), w=german(WEIGHT), y=german(Y)),
    "commas": text_of(";", km=KM, w=german(WEIGHT), y=german(Y)),
    "points": text_of(",", **PLAIN),
    "typed": PLAIN,
}


@pytest.mark.parametrize(
    ("model", "new", "km", "w"),
    [
        ("grouped", "km;w\n5.250;3\n", 5250, 3),
        ("grouped", "km;w\n5.000;3\n950;3\n", [5000, 950], [3, 3]),
        ("grouped", "km;w\n 5.250  ;3,125\n", 5250, 3.125),
        ("grouped", {"km": ["5.250"], "w": ["3,5"]}, 5250, 3.5),
        ("grouped", {"km": ["5.250"], "w": [3.5]}, 5250, 3.5),
        ("grouped", {"km": [5.251], "w": ["3,5"]}, 5.251, 3.5),
        ("grouped", [["km", "w"], ["5.250", 3.5], [5.251, 3.125]], [5250, 5.251], [3.5, 3.125]),
        ("grouped", "km,w\n5250.5,3.5\n", 5250.5, 3.5),
        ("grouped", "km,w\n5.250,3.5\n", 5.25, 3.5),
        ("grouped", "km,w\n5250,3.125\n", 5250, 3.125),
        ("grouped", "km\tw\n5250\t3.125\n", 5250, 3.125),
        ("grouped", "km;w;version\n5.250;3;1.2\n", 5250, 3),
        ("commas", "km;w\n5.250;3\n", 5250, 3),
        ("commas", "km,w\n5.250,3\n", 5.25, 3),
        ("points", 'km,w,sizes\n"5,250",3,"38,40"\n', 5250, 3),
        ("points", "km;w\n5.250;3,5\n", 5250, 3.5),
        ("points", "km;w\n5250;3.125\n", 5250, 3.125),
        ("typed", "km;w\n5250;3.125\n", 5250, 3.125),
        ("typed", "km;w;at\n5;3,5;1 High St, Ayr, Scotland, UK\n", 5, 3.5),
        ("typed", "km,w\n(3.50),$(2)\n", -3.5, -2),
    ],
)
def test_the_decimal_mark_of_a_new_table(model, new, km, w, file, tmp_path):
    fitted(file(TRAINING_FILES[model])).save(tmp_path / "model")
    plain = {"km": np.atleast_1d(km), "w": np.atleast_1d(w)}
    assert_read_as(hl.load(tmp_path / "model", "reference"), file(new), plain)


@pytest.mark.parametrize(
    ("model", "new", "message"),
    [
        ("points", "km;w\n5000;3,125\n", "line 2: 'w' has '3,125'.*--decimal"),
        ("points", "km;w\n5.250;3\n", "line 2: 'km' has '5.250'.*--decimal"),
        ("commas", "km;w\n5,250;3\n", "line 2: 'km' has '5,250'.*--decimal"),
        ("typed", 'km,w,sizes\n"5,250",3,"38,40"\n', "line 2: 'km' has '5,250'.*--decimal"),
        ("typed", "km;w\n1,25,00;3.5\n", "line 2: 'km' has '1,25,00', which is not a number"),
        ("typed", [["km", "w"], [1, 2], ["#REF!", 3]], "row 3: 'km' has '#REF!'.*--missing"),
        ("typed", [["km", "w"], [1, 2], ["=A2", "=B2"]], "row 3: 'km' has a formula whose value"),
    ],
)
def test_a_new_table_that_leaves_doubt(model, new, message, file):
    pipeline = fitted(file(TRAINING_FILES[model]))
    with pytest.raises(hl.InputError, match=message):
        pipeline.predict(file(new))


@pytest.mark.parametrize(
    "contents",
    [
        text_of(";", km=german(KM), y=KM),
        text_of("\t", km=german(KM), y=KM),
        text_of(",", km=[f"{km} €" for km in german(KM)], y=KM),
        text_of(";", km=german(KM), w=german(WEIGHT), version=["1.2", "1.3"] * 20, y=KM),
        text_of(",", km=german(KM), w=german(WEIGHT), y=KM),
        {"km": german(KM), "y": KM},
    ],
    ids=range(6),
)
def test_points_that_may_mark_thousands(contents, file):
    with pytest.raises(hl.InputError, match=r"1[45]: 'km' has '1.045.*point may mark.*--decimal"):
        fitted(file(contents))
    ignore = "version" if "version" in contents else ()
    assert means(fitted(file(contents), decimal=",", ignore=ignore))["km"] == KM.mean()


@pytest.mark.parametrize("separator", ",\t |")
def test_three_decimals_are_ordinary(separator, file):
    for x in (KM / 1000 + 1, KM / 1e4):
        pipeline = fitted(file(text_of(separator, x=[f"{v:.3f}" for v in x], y=KM)))
        assert means(pipeline)["x"] == pytest.approx(x.mean(), abs=1e-3)
    assert means(fitted(file(text_of(",", x=["5.250", "3"] * 20, y=KM))))["x"] == 4.125


def test_a_mark_that_shows_late(file, monkeypatch):
    monkeypatch.setattr(cells, "_BLOCK_CHARACTERS", 300)
    x = ["1.000", "500"] * 600 + ["12,5"]
    pipeline = fitted(file(text_of(";", x=x, y=np.arange(len(x)) % 2)))
    assert means(pipeline)["x"] == pytest.approx((900_000 + 12.5) / len(x))


@pytest.mark.parametrize("target", ["price", None])
@pytest.mark.parametrize(
    ("separator", "row"),
    [
        (";", "{n};{n} High St, Ayr, UK;16{n},5"),
        (";", "{n};3,5€;16{n},5€"),
        (";", "Jan 5, 202{n};Feb 3, 2024;{n},5"),
        (";", "{n};9,876,000;16,55{n},000"),
        (",", "{n},Action|Drama|War|Crime,{n}.5"),
        (",", "{n},a;b;c;d,{n}.5"),
    ],
)
def test_cells_with_more_of_another_separator(separator, row, target, file):
    body = "".join(row.format(n=n % 7) + "\n" for n in COUNT)
    header = separator.join(["area", "other", "price\n"])
    for top in (header, f"Houses, 2024\n{header}", *[""] * (target is None)):
        actual, expected = (
            fitted(file(top + body), target, separator=each) for each in (None, separator)
        )
        assert len(actual.columns) == 3 and actual._describe() == expected._describe()


@pytest.mark.parametrize(
    ("labels", "classes", "again"),
    [
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"], ["1,1", "1,10", "1.20"]),
        (["0,0", "1,0", "2,0"], ["0,0", "1,0", "2,0"], [0, 1, 2]),
        (["0,50", "1,125"], ["0,50", "1,125"], [0.5, 1.125]),
        (["500", "1,000"], ["500", "1,000"], [500, 1000]),
        (["0.5", "1.125"], [0.5, 1.125], ["0,5", "1,125"]),
    ],
)
def test_labels_that_are_numbers(labels, classes, again, file):
    x = np.sin(np.arange(10 * len(labels))).round(2)
    path = file(text_of(";", x=x, y=labels * 10))
    pipeline = fitted(path, task="classification")
    assert pipeline.classes == classes
    for data in (path, {"x": x, "y": again * 10}):
        assert pipeline._to_score(data, Reading()).y.tolist() == classes * 10


def test_labels_from_a_workbook(file):
    rows = [["x", "y"], *([int(km), [0.125, 0.5][km % 2]] for km in KM)]
    assert fitted(file(rows), task="classification").classes == [0.125, 0.5]


@pytest.mark.parametrize("dash", ["-", "."])
def test_a_dash_among_numbered_classes_is_missing(dash, file):
    path = file(text_of(",", x=WEIGHT, y=["0", "1", "2", dash] * 10))
    with pytest.warns(UserWarning, match="10 rows with no value for 'y'"):
        assert fitted(path).classes == [0, 1, 2]
    pipeline = fitted({"x": WEIGHT, "y": ["+", "1", "2", dash] * 10})
    assert len(pipeline._to_score(file(f"x,y\n1,1\n1,2\n1,{dash}\n"), Reading()).y) == 3


def test_an_id_in_any_letter_case():
    for name in ("StoreID", "storeid", "STOREID"):
        assert fitted({name: COUNT % 4, "y": Y}).columns[name] == "4 categories"


def test_a_name_that_starts_like_a_comment(file):
    pipeline = fitted(file(text_of(",", **{"# of rooms": KM}, w=WEIGHT, y=Y)))
    assert list(pipeline.columns) == ["# of rooms", "w", "y"]
    assert_read_as(pipeline, file("w,# of rooms\n3,4\n"), {"# of rooms": [4], "w": [3]})
    numpys = fitted(file("# " + text_of(",", y=Y, km=KM)))
    assert numpys.evaluate(PLAIN) == fitted({"y": Y, "km": KM}).evaluate(PLAIN)
    with pytest.raises(hl.InputError, match="lacks the column '# sold'"):
        fitted({"# sold": KM, "sold": WEIGHT, "y": Y}).predict({"sold": [1]})


def test_the_first_row_for_a_model_without_a_header(file):
    words = text_of(",", False, a=["red", "blue"] * 20, b=["s1", "m1", "m1", "s1"] * 10, y=Y)
    pipeline = fitted(file(words), 3)
    for rows in ([["red", "s1"]], [["red", "s1"], ["blue", "m1"]]):
        assert_read_as(pipeline, file(as_text(rows, None)), rows)
    with pytest.raises(hl.InputError, match="line 1 may be a header or data"):
        pipeline.predict(file("colour,size\nred,s1\n"))
    assert_read_as(pipeline, file("colour,size\nred,s1\n"), [["red", "s1"]], header=True)

    pipeline = fitted(file(text_of(",", False, **PLAIN, z=Y)), 4)
    assert_read_as(pipeline, file("a,b,c\n50,3.5,4\n"), [[50, 3.5, 4]])
    with pytest.raises(hl.InputError, match="line 1 may be a header or data"):
        pipeline.predict(path := file("0,1,2\n50,3.5,4\n"))
    assert_read_as(pipeline, path, [[0, 1, 2], [50, 3.5, 4]], header=False)


@pytest.mark.parametrize("mark", ", ")
def test_one_number_or_two(mark, file):
    pipeline, path = fitted({"km": KM, "y": Y}), file(f"5{mark}000\n6{mark}000\n")
    with pytest.raises(hl.InputError, match=r"may be one number or two.*--separator ';'"):
        pipeline.predict(path)
    options = {"separator": ";", "decimal": ".", "header": False}
    assert_read_as(pipeline, path, {"km": [5000, 6000]}, **options)


DAYS = pd.date_range("2023-01-01", periods=40, freq="17D")


def test_one_column_shows_the_order_of_anothers_dates(file):
    american = DAYS.strftime("%m/%d/%Y")
    pipeline = fitted({"d": american, "e": american, "y": Y})
    for new, d, e in (("13/03", "03-04", "03-13"), ("05/03", "04-03", "05-03")):
        plain = {"d": [f"2024-{d}"], "e": [f"2024-{e}"]}
        assert_read_as(pipeline, file(f"d,e\n04/03/2024,{new}/2024\n"), plain)
    with pytest.raises(hl.InputError, match="--dates dmy"):
        pipeline.predict(file("d,e\n04.03.2024,05.03.2024\n"))
    firsts = {"d": DAYS.strftime("01/%m/%Y"), "e": DAYS.strftime("%d/%m/%Y"), "y": Y}
    assert means(fitted(firsts)) == means(fitted(firsts, dates="dmy"))


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: f"{day.day}.{day.month}.{day:%y}",
        "{:%m.%d.%Y}".format,
        "{:%Y-%m-%d} 01:00:00 CET".format,
        "{:%Y%m%d}".format,
        "{0:%a %b %d} 02:00:00 CEST {0:%Y}".format,
        datetime.datetime.ctime,
    ],
)
def test_more_spellings_of_dates(spell):
    plain, spelled = {"d": DAYS, "y": Y}, {"d": list(map(spell, DAYS)), "y": Y}
    assert_read_as(fitted(plain), spelled, plain)
    assert means(fitted(spelled)) == means(fitted(plain))


def test_durations(file):
    seconds = KM * 20
    spans = pd.DataFrame({"d": pd.to_timedelta(seconds, unit="s"), "y": Y})
    clocks = [f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds]
    sheet = [["d", "y"], *([span.to_pytimedelta(), y] for span, y in spans.to_numpy())]
    for data in (spans, spans.to_csv(index=False), text_of(",", d=clocks, y=Y), sheet):
        pipeline = fitted(file(data))
        assert pipeline.columns["d"] == "duration" and means(pipeline)["d"] == seconds.mean()
    assert dates.parse_duration("-1 days +23:00:00") == dates.parse_duration("-1:00:00") == -3600
    assert dates.parse_duration("25:10") is None


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_durations_in_parquet(unit, tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"y": Y, "d": KM.astype("m8[s]").astype(f"m8[{unit}]")})
    frame.loc[3, "d"] = pd.NaT
    frame.to_parquet(tmp_path / "t.parquet")
    assert fitted(tmp_path / "t.parquet")._describe() == fitted(frame)._describe()


@pytest.mark.parametrize("number", [0.125, -5.0, 1e-7, 1.5e300, -1234.5678, 5e-324])
def test_a_float_is_spelled_without_a_mark(number):
    text = numerals.without_mark(number)
    assert numerals.parse_number(text, ",") == numerals.parse_number(text, ".") == number


def test_a_workbooks_faults_count_only_in_columns_that_are_used(file):
    rows = [["km", "twice", "y"], *([int(k), "=A2*2", y] for k, y in zip(KM, Y, strict=True))]
    with pytest.raises(hl.InputError, match="row 2: 'twice' has a formula whose value"):
        fitted(file(rows))
    pipeline = fitted(file(rows), ignore="twice")
    with pytest.warns(UserWarning, match="training had none.*1 in 'km' from row 3"):
        assert len(pipeline.predict(file([["km", "x"], [5, "#REF!"], ["#N/A", 1]]))) == 2


def test_each_option_goes_to_the_table_that_it_applies_to(file):
    text = file(text_of(";", **PLAIN))
    book = file([list(PLAIN), *np.column_stack(list(PLAIN.values())).tolist()])
    scores = [
        fitted(data, validation=other, separator=";", **options).validation
        for data, other, options in (
            (text, book, {}),
            (book, text, {"sheet": 1}),
            (text, PLAIN, {}),
        )
    ]
    assert scores[0] == scores[1] == scores[2]
    with pytest.raises(hl.InputError, match="--separator does not apply to a workbook"):
        fitted(book, validation=book, separator=";")


def test_ys_columns_go_by_name():
    pipeline, x = fitted(PLAIN, ["w", "y"]), {"km": KM}
    for y in (pd.DataFrame({"Y": Y, "w": WEIGHT}), np.column_stack([WEIGHT, Y])):
        assert pipeline.evaluate(x, y) == pipeline.evaluate(PLAIN)
    with pytest.raises(hl.InputError, match="y lacks the model's targets 'w'"):
        pipeline.evaluate(x, {"y": Y, "weight": WEIGHT})


def test_arrow_and_polars():
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    plain = {"c": ["lo", "hi", None, "hi"] * 10, "y": Y}
    table = pa.table({**plain, "c": pa.array(plain["c"]).dictionary_encode()})
    frame = pl.from_arrow(table)
    backed = table.to_pandas(types_mapper=pd.ArrowDtype)
    for data in (table, table.to_batches()[0], backed, frame, frame.lazy()):
        assert fitted(data)._describe() == fitted(plain)._describe()

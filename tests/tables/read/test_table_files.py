"""Reading tables: every way of saving one gives the same model, or a message with the cause."""

import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits
from table_cases import (
    FORMS,
    NAMES,
    aligned,
    as_text,
    german,
    houses,
    parquet,
    shouted,
    trained,
    workbook,
    write,
)

import hotloop as hl
from hotloop._tables.read import cells, dates, numerals, text
from hotloop._tables.read.options import Reading
from hotloop._tables.read.reading import read_table
from hotloop._tables.read.table import Expected

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = houses()
CLEAN = as_text(ROWS)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("clean"), "clean.csv", CLEAN)
    pipeline = trained(path)
    return pipeline, pipeline.predict_proba(path)


def assert_like(clean, data, target="sold", **options):
    assert_same_bits(trained(data, target, **options).model.weights(), clean[0].model.weights())
    np.testing.assert_array_equal(clean[0].predict_proba(data, **options), clean[1])


def shown(folder, contents, name="t.csv", names=(), **options):
    table = read_table(write(folder, name, contents), Reading.of(options), Expected(names))
    return {each.name: [each.shown(row) for row in range(len(table))] for each in table.columns}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it(clean, name, tmp_path):
    assert_like(clean, write(tmp_path, name, FORMS[name](ROWS)))


@pytest.mark.parametrize("form", [as_text, german])
def test_no_header(clean, form, tmp_path):
    for title in ("", "Houses\n"):
        assert_like(clean, write(tmp_path, "a.csv", title + form(ROWS, names=None)), None)


def test_parquet_and_dataframes(clean, tmp_path):
    assert_like(clean, write(tmp_path, "a [1]'.parquet", parquet(CLEAN, tmp_path)))
    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["built"], float_precision="round_trip")
    columns = dict(zip(NAMES, map(list, zip(*ROWS, strict=True)), strict=True))
    records = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
    for data in (
        frame,
        frame.convert_dtypes(),
        frame.astype({"town": "category"}),
        columns,
        records,
    ):
        assert_like(clean, data)
    pair = frame.drop(columns="sold"), frame["sold"]
    assert_same_bits(trained(pair, None).model.weights(), clean[0].model.weights())
    assert clean[0].evaluate(*pair) == clean[0].evaluate(frame)


@pytest.mark.parametrize(
    ("name", "contents", "message", "options"),
    [
        ("a.csv", shouted(ROWS, 2), "both 'YES' and 'yes'.*--case ignore", {"case": "ignore"}),
        ("a.csv", CLEAN.replace(",", "~"), "--separator", {"separator": "~"}),
        (
            "a.csv",
            as_text(ROWS, missing="tbc"),
            "line 2: 'floor area' has 'tbc'.*--missing 'tbc'",
            {"missing": "TBC"},
        ),
        (
            "a.csv",
            CLEAN.replace("see ", '"see" '),
            "line 2 has a cell whose quotes.*--quote none",
            {"quote": "none"},
        ),
        ("a.csv", "1,2,3,4,5,6,7,8\n" + CLEAN, "line 2 looks like a header.*--skip 1", {"skip": 1}),
        (
            "a.xlsx",
            workbook(ROWS, other_sheet=NAMES),
            "'Other', 'Sheet'; choose one with --sheet",
            {"sheet": "sheet"},
        ),
    ],
    ids=range(6),
)
def test_a_flag_settles_it(clean, name, contents, message, options, tmp_path):
    path = write(tmp_path, name, contents)
    with pytest.raises(hl.InputError, match=message):
        trained(path)
    assert_like(clean, path, **options)


def replaced(line, new, contents=CLEAN):
    lines = contents.splitlines()
    lines[line - 1] = new(lines[line - 1])
    return "\n".join(lines)


@pytest.mark.parametrize("line", [2, 3, 30, 61])
@pytest.mark.parametrize("form", [as_text, german, FORMS["tabs.tsv"], FORMS["all-quoted.csv"]])
def test_a_row_with_a_field_too_few_or_too_many(line, form, tmp_path):
    contents = form(ROWS)
    mark = next(each for each in ";\t," if each in contents)
    for change, count in ((lambda x: x.partition(mark)[2], 7), (lambda x: f"1{mark}{x}", 9)):
        with pytest.raises(
            hl.FileError, match=f"line {line} has {count} fields, but the other rows"
        ):
            trained(write(tmp_path, "a.csv", replaced(line, change, contents)))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "", "no rows of data"),
        ("a.csv", "a,sold\n\n", "no rows of data"),
        ("a.csv", replaced(1, lambda x: x[3:]), "line 1 has 7 fields"),
        ("a.csv", replaced(9, lambda x: '"' + x), "line 9 has a cell whose quotes"),
        ("a.csv", CLEAN + CLEAN, "line 62 repeats the header"),
        ("a.csv", CLEAN + "Source: the registry\n", "line 62 has 1 field,"),
        ("a.csv", FORMS["line-breaks.csv"](ROWS) + "1,2\n", "line 122 has 2 fields"),
        ("a.csv", replaced(5, lambda x: x.replace(".", ".O", 1)), "line 5: 'floor area' has '.*O"),
        (
            "a.csv",
            replaced(9, lambda x: x.replace(",,", ",inf,")),
            "line 9: .*'inf', which is not a",
        ),
        (
            "a.csv",
            replaced(9, lambda x: x.replace(",,", ",1e200,")),
            "line 9: .*which is (vastly )?beyond",
        ),
        ("a.csv", replaced(4, lambda x: x.replace("-", "-9", 1)), "line 4: 'built'.*not a date"),
        ("a.csv", replaced(7, lambda x: x + "\0"), "line 7 is not utf-8 text"),
        ("a.txt", replaced(9, lambda x: x[2:] + " x", aligned(ROWS)), "line [0-9]+ has"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-20], "damaged or cut short"),
        ("a.csv.gz", CLEAN, "Not a gzipped file"),
        ("a.xlsx", CLEAN, "not an .xlsx workbook"),
        ("a.parquet", CLEAN, "not a Parquet file"),
        ("a.xls", CLEAN, "save .* as .xlsx or .csv"),
        ("a.npz", CLEAN, "is not a table"),
    ],
    ids=range(19),
)
def test_a_broken_file(name, contents, message, tmp_path):
    with pytest.raises(hl.InputError, match=message):
        trained(write(tmp_path, name, contents))


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("1,5;2,5\n3,5;4\n", {"column 1": ["1.5", "3.5"], "column 2": ["2.5", "4"]}),
        ("1,5  2,5\n3,5  4\n", {"column 1": ["1.5", "3.5"], "column 2": ["2.5", "4"]}),
        ("1,5\n3,4\n", {"column 1": ["1", "3"], "column 2": ["5", "4"]}),
        ("NA,2\n3,4\n5,6\n", {"column 1": ["NA", "3", "5"], "column 2": ["2", "4", "6"]}),
        ("0,1,2\n.5,.1,3\n", {"0": ["0.5"], "1": ["0.1"], "2": ["3"]}),
        ("a,2019,2020\n7,8,1.5\n", {"a": ["7"], "2019": ["8"], "2020": ["1.5"]}),
        (",y\n0,5\n1,6\n", {"column 1": ["0", "1"], "y": ["5", "6"]}),
        ("x,X,x\n1,2,3\n", {"x": ["1"], "X": ["2"], "x (3)": ["3"]}),
        ("a,b\nx,y\nx,z\n", {"a": ["x", "x"], "b": ["y", "z"]}),
        ("x,y\nx,z\nw,y\n", {"column 1": ["x", "x", "w"], "column 2": ["y", "z", "y"]}),
        ("a\tb\nx, y, z\t1\nq, r, s\t2\n", {"a": ["x, y, z", "q, r, s"], "b": ["1", "2"]}),
        ("a,\tb\n1,\t2\n", {"a": ["1"], "b": ["2"]}),
        (
            '18.0   8  130\t"a b"\n15.0   8  ?\t"c"\n',
            {
                "column 1": ["18", "15"],
                "column 2": ["8", "8"],
                "column 3": ["130", "?"],
                "column 4": ["a b", "c"],
            },
        ),
        ("# a b\n1 20\n300 4\n", {"a": ["1", "300"], "b": ["20", "4"]}),
        ("a,b\n" + '"x \\" y",1\n' * 4, {"a": ['x " y'] * 4, "b": ["1"] * 4}),
        ("a,b\n5' 3\",1\nit's,2\n", {"a": ["5' 3\"", "it's"], "b": ["1", "2"]}),
        (
            "a,b\n1_2,+-1\n12345678901234567891,#3\n",
            {"a": ["1_2", "12345678901234567891"], "b": ["+-1", "#3"]},
        ),
        ("a,b,c\n,,1\n2,,\n", {"a": ["", "2"], "b": ["", ""], "c": ["1", ""]}),
    ],
)
def test_small_files(contents, expected, tmp_path):
    assert shown(tmp_path, contents) == expected


def test_a_first_row_that_may_be_a_header(tmp_path):
    contents = "a,7,9\n1,2,3\n4,5,6\n"
    with pytest.raises(hl.FileError, match=r"line 1 may be a header or data.*--no-header"):
        shown(tmp_path, contents)
    assert shown(tmp_path, contents, header=True)["7"] == ["2", "5"]
    assert shown(tmp_path, contents, names=["A"])["7"] == ["2", "5"]
    assert shown(tmp_path, contents, header=False)["column 2"] == ["7", "2", "5"]


def test_blocks_and_parts_change_nothing(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_BLOCK_CHARACTERS", 300)
    monkeypatch.setattr(text, "_BYTES_AT_ONCE", 38)
    for name in (
        "line-breaks.csv",
        "windows.csv",
        "empty-rows.csv",
        "excels-unicode.txt",
        "mark.csv",
    ):
        assert_like(clean, write(tmp_path, name, FORMS[name](ROWS)))


CELLS = st.text("ab1 ,;.\t\"'\né", max_size=5) | st.integers(-99, 99).map(str)


@given(
    st.integers(2, 4).flatmap(
        lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=1, max_size=8)
    ),
    st.sampled_from(",;\t|"),
)
def test_every_cell_is_read_into_its_place(tmp_path_factory, rows, separator):
    rows = [[f"r{number}", *row] for number, row in enumerate(rows)]
    names = [f"name{place}" for place in range(len(rows[0]))]
    contents, options = as_text(rows, names, delimiter=separator), {"decimal": ".", "quote": '"'}
    actual = shown(
        tmp_path_factory.mktemp("cells"), contents, separator=separator, header=True, **options
    )
    assert list(actual) == names
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        for cell, written in zip(actual[name], column, strict=True):
            assert "".join(cell.split()) == "".join(written.split()) or float(cell) == float(
                written
            )


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    rows, names = (
        ROWS[:25],
        ("semicolons.csv", "all-quoted.csv", "packed.csv.gz", "right-aligned.txt"),
    )
    files = {name: FORMS[name](rows) for name in (*names, "excels-unicode.txt", "book.xlsx")}
    files["a.parquet"] = parquet(as_text(rows), tmp_path_factory.mktemp("parquet"))
    return {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}


def damaged(data, contents):
    contents = bytearray(contents)
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, 999)) * len(contents) // 1000
        new = st.sampled_from([b"", b",", b'"', b"\n", b"99999999", b"<"]) | st.binary(max_size=2)
        contents[place : place + data.draw(st.sampled_from([1, 0, 9, 9999]))] = data.draw(new)
    return bytes(contents)


def repacked(contents, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(contents)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


@settings(max_examples=120)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, whole_files, clean, data):
    name = data.draw(st.sampled_from([*whole_files, "inside.xlsx"]))
    if name == "inside.xlsx":
        part = data.draw(st.sampled_from(["sheet1", "workbook.xml", "styles"]))
        contents = repacked(
            whole_files["book.xlsx"], lambda n, x: damaged(data, x) if part in n else x
        )
    else:
        contents = damaged(data, whole_files[name])
    path = write(tmp_path_factory.mktemp("damaged"), name, contents)
    for use in (
        lambda: trained(path, epochs=1).predict_proba(path),
        lambda: clean[0].predict_proba(path),
    ):
        try:
            assert np.isfinite(use()).all()
        except hl.HotloopError as error:
            assert str(path) in str(error)


def test_limits(tmp_path, monkeypatch):
    far = repacked(workbook(ROWS), lambda _, xml: xml.replace(b'r="H61"', b'r="XFD1048576"'))
    for name, contents, message in (
        ("a.xlsx", far, "1,048,576 rows by 16,384 columns, and the limit is"),
        ("a.csv", "1," * 100_000 + "1\n", "100,001 columns; the limit is 100,000"),
        ("a.csv.gz", gzip.compress(b"a" * 10**7), "line 1 is past the limits"),
    ):
        with pytest.raises(hl.FileError, match=message):
            trained(write(tmp_path, name, contents))
    for module in ("text", "typed", "workbook"):
        monkeypatch.setattr(f"hotloop._tables.read.{module}.MOST_UNPACKED_BYTES", 1000)
    for name, contents in (
        ("b.csv", CLEAN),
        ("b.xlsx", workbook(ROWS)),
        ("b.parquet", parquet(CLEAN, tmp_path)),
    ):
        with pytest.raises(hl.FileError, match="GiB"):
            trained(write(tmp_path, name, contents))


@pytest.mark.parametrize(
    ("written", "mark", "number"),
    [
        ("-1,234.5", ".", -1234.5),
        ("1.234.567,5 €", ",", 1234567.5),
        ("1 234,5", ",", 1234.5),
        ("-$5", ".", -5),
        ("$-5", ".", -5),
        ("\N{MINUS SIGN},5e3", ",", -500),
        ("12.5 %", ".", 0.125),
        ("1,25,000", ".", 125_000),
        ("$-", ".", 0),
        ("\uff12\uff0e\uff15", ".", 2.5),
        ("-   €", ",", 0),
        ("$   (1,200.50)", ".", -1200.5),
        ("R$ 10,50", ",", 10.5),
        ("1,23", ".", None),
        ("0,123", ".", None),
        ("1.5", ",", None),
        ("1e999", ".", None),
        ("-", ".", None),
    ],
)
def test_numbers(written, mark, number):
    assert numerals.parse_number(written, mark) == number


@given(st.datetimes(pd.Timestamp("1970").to_pydatetime(), pd.Timestamp("2060").to_pydatetime()))
def test_dates(moment):
    seconds = pd.Timestamp(moment.replace(microsecond=0)).timestamp()
    for order, pattern, ahead in (
        ("ymd", "%Y-%m-%dT%H:%M:%SZ", 0),
        ("mdy", "%Y-%m-%d %H:%M:%S.000-03:30", -3.5),
        ("dmy", "%d.%m.%y %H.%M.%S", 0),
        ("mdy", "%m/%d/%Y %I:%M:%S %p", 0),
        ("dmy", "%a, %d %b %Y %H:%M:%S +0100", 1),
    ):
        assert dates.parse_date(f"{moment:{pattern}}")[order] == seconds - 3600 * ahead
    assert dates.parse_time(f"{moment:%I:%M:%S%p}") == seconds % dates.DAY
    assert not any(
        map(dates.parse_date, ["2021-02-30", "1.2.3", "May", "3 May", "1-2", "A/5 21171"])
    )

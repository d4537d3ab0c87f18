"""A few rows are quick, and get the inputs, warnings and errors that the general path gives."""

import datetime
import decimal
import itertools
import random
import warnings
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mixed_table import START, mixed_pipeline, mixed_table, with_embedding

import hotloop as hl
from hotloop._tables import sources
from hotloop._tables.read import cells, keys, typed
from hotloop._tables.read.engine import database
from hotloop._tables.read.options import DATE_ORDERS, Reading
from hotloop._tables.sources import table_to_predict

TABLE = mixed_table()
ROW = {name: next(filter(None, column)) for name, column in TABLE.items()} | {"rate": None}
ODD_CELLS = [
    *(None, np.nan, pd.NA, pd.NaT, "", " ", "NA", "n/a", "none", "-", "nan", "Unknown", "=formula"),
    *(0, -0.0, 1, 7.0, 12, 2116, 1.5, 1.1, 0.05, 17.5, 250, 1e7, -999, 2**53, 10**30, np.inf, True),
    *(np.float32(12.1), np.float64(99.5), np.int8(12), np.True_, decimal.Decimal("12.25"), b"Ayr"),
    *("12", " 12 ", "012", "-0", "+7", "12.0", "12.500", "12,5", "1,234", "1e1", "1_2", "-999.0"),
    *(
        "12%",
        "$12",
        "12 kg",
        "\uff11\uff12",
        "1.10",
        "1.50",
        "2116",
        "0-5 M",
        "yes",
        "F",
        "co",
        "cO",
        "B",
    ),
    *(
        "AYR",
        " Ayr ",
        "new\tross",
        "New\xa0Ross",
        "O\u0308rebro",
        "GIESSEN",
        "Cork",
        "A\x1fr",
        "\ud800",
    ),
    *("2021-03-04", "03/04/2021", "25/04/2021", "4 March 21", 20210304, "1900-01-01", "1066-10-14"),
    *(
        "2021-03-04T05:06:07.5+01:00",
        "2021-03-04 05:06",
        "5:06 pm",
        "05:06 UTC",
        "25:10:00",
        "2 days",
    ),
    *(START, pd.Timestamp(START, tz="UTC"), np.datetime64("2021-03-04"), np.timedelta64(3, "D")),
    *(datetime.timedelta(-1, 5), ["Ayr"]),
]
TYPES = ["category", "float32", "Int64", "Float32", "int16", "string", "boolean", "M8[s]", "object"]
TYPES += ["uint8", "string[pyarrow]", "double[pyarrow]", "Sparse[float]"]


def retyped(columns, generator):
    names = generator.choices(list(columns), k=2)
    types = {name: generator.choice(TYPES) for name in names}
    return pd.DataFrame(columns).astype(types, errors="ignore")


CONTAINERS = {
    "dict": lambda columns, _: columns,
    "dicts": lambda columns, _: [
        dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)
    ],
    "arrays": lambda columns, _: {name: np.array(column) for name, column in columns.items()},
    "pandas": lambda columns, _: pd.DataFrame(columns),
    "retyped pandas": retyped,
    "polars": lambda columns, _: pl.DataFrame(columns),
    "arrow": lambda columns, _: pa.table(columns),
}


@pytest.fixture(scope="module")
def pipeline():
    return mixed_pipeline()


def drawn_case(generator, encoder):
    """An encoder of a few of the columns, so that one odd cell seldom hides another."""
    codes = generator.sample([code for code, _ in encoder.starts], generator.randint(1, 3))
    width, rows = sum(code.width for code in codes), generator.choice([1, 1, 1, 2, 3, 19, 20])
    missing = generator.choice([(), encoder.missing, ("012", "co", "1,5", "2 days")])
    columns = {}
    for code in codes:
        odd = generator.choices(ODD_CELLS, k=generator.choice([0, 0, 1, 2]))
        usual = generator.choices(
            TABLE[code.name], k=generator.choice([1, 3] if not odd else [0, 1])
        )
        columns[code.name] = generator.choices(usual + odd, k=rows)
    if generator.random() < 0.1:
        name = generator.choice(["other", "", 0, f" {codes[0].name}", codes[0].name.upper()])
        columns = {name: [7] * generator.choice([rows, rows, 2]), **columns}
    if generator.random() < 0.1:
        spell = generator.choice([str.upper, " {} ".format, "# {}".format])
        columns = {spell(str(name)): column for name, column in columns.items()}
    return type(encoder)(tuple(codes), True, missing, encoder.decimal, width, None), columns


def outcome(encode):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = encode().x.tolist()
        except hl.HotloopError as error:
            result = repr(error)
    return result, [str(each.message) for each in caught]


@pytest.fixture
def reads(monkeypatch):
    """Grows with each table that the direct path leaves to the general one."""
    found = []
    monkeypatch.setattr(
        sources, "table_to_predict", lambda *a: found.append(1) or table_to_predict(*a)
    )
    return found


def assert_paths_agree(data, encoder):
    """Returns whether the data is taken."""
    arguments = data, encoder, Reading()
    direct = outcome(lambda: sources.part_to_predict(*arguments, float))
    general = outcome(
        lambda: encoder.rows_to_predict(table_to_predict(*arguments), Reading(), float)
    )
    assert direct == general, (data, encoder)
    return not isinstance(general[0], str)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_direct_path_is_the_general_one(pipeline, container, reads):
    generator = random.Random(container)
    encoders, count = [pipeline._table, with_embedding(pipeline)._table], 0
    while count < 250:
        encoder, columns = drawn_case(generator, generator.choice(encoders))
        try:
            with warnings.catch_warnings(action="ignore"):
                data = CONTAINERS[container](columns, generator)
        except (ValueError, TypeError, OverflowError, pa.ArrowException, pl.exceptions.PolarsError):
            continue  # these cells do not go into one typed column
        assert_paths_agree(data, encoder)
        count += 1
    assert 50 < len(reads) < 200, "both paths must be taken often"


def only(encoder, *codes, **changes):
    return replace(encoder, columns=codes, width=sum(code.width for code in codes), **changes)


def test_any_lone_cell_that_is_taken_stays_on_the_direct_path(pipeline, reads):
    for (code, _), cell in itertools.product(pipeline._table.starts, ODD_CELLS):
        for _ in range(2):  # the second time from memory
            reads.clear()
            is_taken = assert_paths_agree({code.name: [cell]}, only(pipeline._table, code))
            assert is_taken != bool(reads), (code.name, cell)


NUMERALS = [
    *("1.234", "1,234", "-1.250", "0.125", "01.234", "-01.234", "12.", ".5", "1.2e1", "1.5e-3"),
    *("12.5", "12,5", "1,234.5", "1.234,5", "1.234.567", "1 234", "950", "0", "-9.5", "(1.234)"),
    *("1\uff0e234", "1,50", "1.2.3", "?", "", 1.234, 7),
]
DATES = [
    *("03/04/2021", "3/4/21", "25/04/2021", "04/25/2021", "4/4/2021", "21/04/25", "99/04/25"),
    *("03.04.2021", "04.25.2021", "03/04/2021 05:06", "03/04/2021 5:06 UTC", "31/02/2021"),
    *("2021-03-04", "4 March 21", "01/13/1900", 20210304, None),
]


def drawn_neighbour(generator, name, code):
    """A column like `code` but of another training, and cells for it."""
    if code.kind == "date":
        order, zone = generator.choice([None, *DATE_ORDERS]), generator.choice(["", "local", None])
        return replace(code, name=name, date_order=order, unit=zone), DATES
    decimal = generator.choice([None, ".", ","])
    if code.kind == "category":
        return replace(code, name=name, decimal=decimal), NUMERALS
    unit, spelling = generator.choice(
        [("", "{}"), (None, "{}"), ("$", "${}"), ("€", "{} €"), ("%", "{}%"), ("kg", "{} kg")]
    )
    own = {"mean": generator.choice([1, 1200]), "has_thousands": generator.random() < 0.3}
    cells = [*NUMERALS, *map(spelling.format, NUMERALS), "$1.234"]
    return replace(code, name=name, decimal=decimal, unit=unit, **own), cells


@pytest.mark.parametrize("names", [("area", "area", "size"), ("built",)], ids=["marks", "orders"])
def test_a_rows_cells_settle_each_others_doubts(pipeline, names, reads):
    generator, taken = random.Random(0), 0
    codes = [code for name in names for code in pipeline._table.columns if code.name == name]
    for _ in range(60):
        drawn = [drawn_neighbour(generator, name, generator.choice(codes)) for name in "abc"]
        missing = generator.choice([(), ("-9.5", "1,50", "01/13/1900")])
        decimal = generator.choice([None, ".", ","])
        encoder = only(pipeline._table, *(c for c, _ in drawn), missing=missing, decimal=decimal)
        few = {code.name: generator.sample(cells, 3) for code, cells in drawn}
        for row in itertools.product(*few.values()):  # so each meets other neighbours later
            reads.clear()
            is_taken = assert_paths_agree(dict(zip(few, row, strict=True)), encoder)
            assert is_taken != bool(reads), row
            taken += is_taken
    assert 300 < taken < 1300, "rows must be both taken and refused"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_usual_spellings_are_not_read_as_tables_and_others_only_once(pipeline, monkeypatch):
    built = next(code for code in pipeline._table.columns if code.name == "built")
    codes = [replace(c, date_order="dmy") if c is built else c for c in pipeline._table.columns]
    encoder, odd = only(pipeline._table, *codes), {"town": "New\xa0 Ross", "size": 1.5}

    def row(n):
        return ROW | odd | {"area": f"5{n}.125", "rate": f"{n}.5%", "built": f"{n}/4/2001"}

    expected = [sources.part_to_predict(row(1), encoder, Reading(), float).x]
    tables = (table_to_predict(row(n), encoder, Reading()) for n in range(2, 6))
    expected += [encoder.rows_to_predict(table, Reading(), float).x for table in tables]
    monkeypatch.setattr(typed, "make_table", None)
    for n, x in enumerate(expected, 1):
        np.testing.assert_array_equal(
            sources.part_to_predict(row(n), encoder, Reading(), float).x, x
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ever_new_cells_take_bounded_memory(pipeline):
    town = next(code for code in pipeline._table.columns if code.name == "town")
    for n in range(1000):
        pipeline.encode(ROW | {"town": f"town {n}" + "x" * n * (n % 2)})
    assert 0 < len(town.memo) <= 256 and len(repr(town.memo)) < 50_000


def test_an_integer_that_pandas_rounds_in_its_row_keeps_its_category(pipeline):
    codes = {code.name: code for code in pipeline._table.columns}
    ids = replace(codes["grade"], categories=tuple(str(2**53 + n) for n in range(3)))
    row = pd.DataFrame({"grade": [2**53 + 1], "area": [50.5]})
    assert assert_paths_agree(row, only(pipeline._table, ids, codes["area"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dict_of_single_values_is_one_row(pipeline):
    for row in (ROW, ROW | {"rate": "3.5%", "area": np.float32(50), "town": pd.NA}):
        np.testing.assert_array_equal(pipeline.predict(row), pipeline.predict([row]))
    with pytest.raises(hl.InputError, match="needs columns of one length"):
        pipeline.predict(ROW | {"area": [50, 60]})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_few_cells_need_no_database_and_no_pass_over_the_categories(
    pipeline, tmp_path, monkeypatch
):
    large = with_embedding(pipeline, more=[f"town {n}" for n in range(1000)])
    row = ROW | {"rate": "3.5%"}
    pd.DataFrame(TABLE).to_csv(file := tmp_path / "rows.csv", index=False)
    tables = [TABLE, file, *(row | {"town": town} for town in ("Town 999", "Cork", "-", None))]
    expected = [large.encode(table) for table in tables]

    class Unread(tuple):
        def __iter__(self):
            raise AssertionError("it goes through the categories")

    code, place = next(each for each in large._table.starts if each[0].is_embedded)
    vars(code)["categories"] = Unread(code.categories)
    vars(code)["shares"] = Unread(code.shares)
    monkeypatch.setattr(keys.KnownKeys, "__iter__", Unread.__iter__, raising=False)
    monkeypatch.setattr(keys.KnownKeys, "__getitem__", None, raising=False)
    monkeypatch.setattr(duckdb, "connect", None)
    for table, x in zip(tables, expected, strict=True):
        np.testing.assert_array_equal(large.encode(table), x)
    assert [x[0, place] for x in expected[2:]] == [len(code.categories), 0, 0, 0]


@pytest.fixture(scope="module")
def connection():
    with database() as opened:
        yield opened


PIECES = [*"0123456789" * 2, *"+-.,eE_ \t\v\f\x1c\xa0xdf\uff11", "inf", "nan", "e-320", "9" * 17]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.floats().map(repr)


@given(texts=st.lists(TEXTS, min_size=30, max_size=60), mark=st.sampled_from(".,"))
def test_python_reads_the_numbers_that_duckdb_does(connection, texts, mark):
    _, numbers = cells._parse(cells._cast_in_python, texts, mark)
    _, expected = cells._parse(lambda text: cells._cast_in_duckdb(connection, text), texts, mark)
    assert numbers.tobytes() == expected.tobytes()

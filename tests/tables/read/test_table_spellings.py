"""Drawn tables in drawn spellings give the clean table's values, or a refusal with its flag."""

import csv
import datetime
import gzip
import io
import re
import unicodedata

import numpy as np
import openpyxl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from table_cases import as_text, trained, write

import hotloop as hl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EPOCH = datetime.date(1970, 1, 1)
WORDS = [
    ["Ayr", "New Ross", "Växjö", "Zürich"],
    ["02116", "00501", "10001"],
    ["CO", "Co", "Ni"],
    ["1.2.10", "1.10.12", "2.1.11"],
    ["a, b", 'say "no"', "c;d"],
]
# For a generator and a count, the values of a column.
KINDS = {
    "amount": lambda draw, n: (draw.integers(-(10**5), 10**7, n) / 100).tolist(),
    "share": lambda draw, n: (draw.integers(1, 1000, n) / 1000).tolist(),
    "weight": lambda draw, n: (draw.integers(1, 9999, n) / 10).tolist(),
    "count": lambda draw, n: draw.integers(0, 5000, n).tolist(),
    "word": lambda draw, n: draw.permutation((WORDS[draw.integers(len(WORDS))] * n)[:n]).tolist(),
    "day": lambda draw, n: [
        EPOCH + datetime.timedelta(int(d)) for d in draw.integers(-5000, 19000, n)
    ],
}
SPELLINGS = st.fixed_dictionaries(
    {
        "container": st.sampled_from(["csv", "csv", "csv.gz", "xlsx"]),
        "separator": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252", "decomposed"]),
        "decimal": st.sampled_from(".,"),
        "has_thousands": st.booleans(),
        "amount": st.sampled_from(["{}", "${}", "{} €", "R$ {}", "CHF {}", "{} kr", " $ {} "]),
        "has_brackets": st.booleans(),
        "share": st.sampled_from(["", "%", " %"]),
        "weight": st.sampled_from(["{}", "{} kg", "{}kg"]),
        "day": st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%y"]),
        "missing": st.sampled_from(["", "NA", "n/a", "NULL", "?", "#N/A"]),
        "names": st.sampled_from([str, str.upper, " {} ".format]),
        "title": st.sampled_from([[], [["Sales report"]], [["Sales report"], [], ["As of May"]]]),
        "has_total": st.booleans(),
        "empty_row": st.none() | st.integers(0, 30),
    }
)


@st.composite
def tables(draw):
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, gaps = draw(st.integers(32, 60)), draw(st.sampled_from([0, 0.1]))
    kinds = draw(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4))
    table = {
        f"{kind} {'abcd'[place]}": [
            None if generator.random() < gaps else value for value in KINDS[kind](generator, rows)
        ]
        for place, kind in enumerate(kinds)
    }
    return table | {"amount paid": KINDS["amount"](generator, rows)}


def spelled(value, kind, how):
    if value is None or kind == "word":
        return how["missing"] if value is None else value
    if how["container"] == "xlsx":
        return value
    if kind == "day":
        return f"{value:{how['day']}}"
    is_percent = kind == "share" and how["share"]
    number = f"{round(abs(value) * 100, 1) if is_percent else abs(value):_}"
    marks = {".": how["decimal"], "_": ".,".replace(how["decimal"], "") * how["has_thousands"]}
    number = number.translate(str.maketrans(marks))
    number = number + how["share"] if kind == "share" else how.get(kind, "{}").format(number)
    return (
        number
        if value >= 0
        else f"({number.strip()})"
        if how["has_brackets"]
        else f"-{number.strip()}"
    )


def saved(table, how, folder):
    names = list(table)
    rows = list(zip(*table.values(), strict=True))
    rows = [
        [spelled(v, n.split()[0], how) for v, n in zip(row, names, strict=True)] for row in rows
    ]
    if how["empty_row"] is not None:
        rows.insert(how["empty_row"], [""] * len(names))
    if how["has_total"]:
        total = spelled(round(sum(table["amount paid"]), 2), "amount", how)
        rows.append(["Total", *[""] * (len(names) - 2), total])
    rows = [*how["title"], list(map(how["names"], names)), *rows]
    if how["container"] == "xlsx":
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append([cell if cell != "" else None for cell in row])
        book.save(file)
        return write(folder, "t.xlsx", file.getvalue())
    dialect = {"delimiter": how["separator"], "quoting": how["quoting"]}
    text = as_text(rows, None, lineterminator=how["line_end"], **dialect)
    is_decomposed = how["encoding"] == "decomposed"
    data = (
        unicodedata.normalize("NFD", text).encode()
        if is_decomposed
        else text.encode(how["encoding"])
    )
    is_packed = how["container"] == "csv.gz"
    return write(folder, f"t.{how['container']}", gzip.compress(data) if is_packed else data)


def settled(use, how):
    """A refusal must name a flag for something that the file really leaves open."""
    answers = {
        "decimal": how["decimal"],
        "dates": "mdy" if how["day"].startswith("%m") else "dmy",
        "empty-rows": "skip" if how["empty_row"] is not None else None,
    }
    options = {}
    while True:
        try:
            return use(options)
        except hl.InputError as error:
            flag = re.search(r"Pass --([a-z-]+)", str(error))
            if not (flag and (answer := answers.pop(flag[1], None))):
                raise
            options[flag[1].replace("-", "_")] = answer


def values_of(pipeline, inputs):
    """Each column's cells, from the inputs that the model gets."""
    start = 0
    for code in (code for code in pipeline._table.columns if code.width):
        own, start = inputs[:, start : start + code.width], start + code.width
        if code.kind == "category":
            actual = [code.categories[place] for place in own[:, : len(code.categories)].argmax(1)]
            actual = [unicodedata.normalize("NFC", word) for word in actual]
        else:
            actual = (own[:, 0] * code.std + code.mean).tolist()
        yield [
            None if code.has_flag and row[-1] else each
            for row, each in zip(own, actual, strict=True)
        ]


def plain(value):
    if isinstance(value, datetime.date):
        return (value - EPOCH).total_seconds()
    return value.lower() if isinstance(value, str) and value not in ("CO", "Co") else value


@settings(max_examples=40, phases=[Phase.generate])
@given(tables(), SPELLINGS)
def test_any_spelling_of_any_table(tmp_path_factory, table, how):
    path = saved(table, how, tmp_path_factory.mktemp("spelled"))
    options = {"target": "amount paid", "epochs": 1, "validation": 0}
    clean = trained(table, **options)
    own = settled(lambda flags: trained(path, **options, **flags), how)

    inputs = settled(lambda flags: own.encode(path, **flags), how).astype(float)
    actual = list(values_of(own, inputs))
    assert len(actual) == len(table) - 1
    for cells, expected in zip(actual, table.values(), strict=False):
        scale = max(abs(each) for each in (1, *cells) if isinstance(each, float | int))
        assert cells == pytest.approx(list(map(plain, expected)), abs=1e-5 * scale)
    predictions = settled(lambda flags: own.predict(path, **flags), how)
    np.testing.assert_allclose(predictions, clean.predict(table), rtol=1e-9)

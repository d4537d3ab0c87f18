"""What a table could get wrong without a word: each case has its right value, or its refusal."""

import io
import tempfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from table_cases import as_text, trained, write

import hotloop as hl
from hotloop._data.outliers import Bounds
from hotloop._tables.read.footer import without_footer
from hotloop._tables.read.options import Reading
from hotloop._tables.read.table import Expected
from hotloop._tables.sources import as_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COUNT = np.arange(60)
X = (COUNT * 37 % 61 + 30.5).tolist()
Y = (COUNT % 7 + 0.25).tolist()


@pytest.fixture
def csv(tmp_path):
    def written(encoding="utf-8", foot="", **columns):
        text = as_text(zip(*columns.values(), strict=True), list(columns)) + foot
        return write(tmp_path, "t.csv", text.encode(encoding))

    return written


@pytest.fixture
def xlsx(tmp_path):
    def written(rows, merged=()):
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(file)
        return write(tmp_path, "t.xlsx", file.getvalue())

    return written


def fitted(data, target="y", **options):
    return trained(data, target, **{"epochs": 1, "validation": 0, **options})


def code_of(pipeline, name):
    return next(code for code in pipeline._table.columns if code.name == name)


def assert_same_inputs(pipeline, data, plain, **options):
    np.testing.assert_allclose(pipeline.encode(data, **options), pipeline.encode(plain), atol=1e-6)


def test_an_exact_name_wins_over_a_near_one(csv):
    pipeline = fitted(csv(T=X, load=COUNT % 5, t=Y), "t")
    assert pipeline.columns == {"T": "number", "load": "number", "t": "target"}
    assert fitted(csv(T=X, t=Y, y=Y), ignore="t").columns["T"] == "number"
    both = fitted({"T": X, "t": Y, "y": Y})
    assert_same_inputs(both, {"t": Y, "T": X}, {"T": X, "t": Y})
    with pytest.raises(hl.InputError, match="lacks the column 't'"):
        both.predict({"T": X})
    with pytest.raises(hl.InputError, match="'Ab', 'AB', and it is unclear which column 'ab'"):
        fitted({"Ab": X, "AB": Y}, "ab")
    with pytest.raises(hl.InputError, match="two columns named 'y'"):
        fitted(pd.DataFrame(zip(Y, X, Y, strict=True), columns=["y", "x", "y"]))


def test_labels_that_differ_in_letter_case(csv):
    path = csv(x=X, y=["CO", "Co", "Ni"] * 20)
    with pytest.raises(hl.InputError, match=r"both 'CO' and 'Co'.*--case keep"):
        fitted(path)
    apart = fitted(path, case="keep")
    assert apart.classes == ["CO", "Co", "Ni"]
    assert apart._to_score(path, Reading()).y[:3].tolist() == apart.classes
    assert fitted(path, case="ignore").classes == ["CO", "Ni"]
    assert fitted({"x": X, "y": pd.Categorical(["a"] * 29 + ["Ab"] + ["AB"] * 30)}).classes == [
        "a",
        "AB",
        "Ab",
    ]


def test_text_is_compared_after_nfkc():
    decomposed, wide = "Zu\N{COMBINING DIAERESIS}rich", "\N{FULLWIDTH LATIN CAPITAL LETTER B}ern"
    towns = [decomposed] * 10 + ["Zürich"] * 20 + ["Bern"] * 20 + [wide] * 10
    assert fitted({"x": X, "y": towns}).classes == ["Bern", "Zürich"]
    pipeline = fitted({"town": towns, "y": Y})
    assert_same_inputs(pipeline, {"town": [decomposed, wide]}, {"town": ["Zürich", "Bern"]})


def test_typed_labels_are_believed(tmp_path):
    for labels in (
        ["APAC", "EU", "NA"],
        ["1", "1.0", "1.00"],
        ["+1", "1", "2"],
        ["10", "1E1", "20"],
        ["?", "None", "null"],
    ):
        frame = pd.DataFrame({"x": X, "y": labels * 20})
        frame.to_parquet(tmp_path / "t.parquet")
        for data in (frame, tmp_path / "t.parquet"):
            pipeline = fitted(data, task="classification")
            assert pipeline.classes == labels
            assert pipeline._to_score(data, Reading()).y.tolist() == labels * 20


def test_a_categorical_is_categories(tmp_path):
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    frame = pd.DataFrame({"shop": pd.Categorical(COUNT % 30 * 7), "y": Y})
    frame.to_parquet(tmp_path / "t.parquet")
    texts = pl.DataFrame(
        {"shop": pl.Series((COUNT % 30 * 7).astype(str), dtype=pl.Categorical), "y": Y}
    )
    for data in (frame, pa.table(frame), tmp_path / "t.parquet", texts):
        assert fitted(data).columns["shop"] == "30 categories"
    for data, target in (
        (frame, "shop"),
        ((frame[["y"]], frame["shop"]), None),
        ((np.array(X), frame["shop"]), None),
    ):
        assert fitted(data, target).classes == list(range(0, 210, 7))


def test_a_code_is_found_without_the_zeros_that_a_spreadsheet_dropped(csv):
    pipeline = fitted(csv(zip=["02116", "00501", "10001"] * 20, y=Y))
    assert_same_inputs(pipeline, {"zip": [2116, 501]}, {"zip": ["02116", "00501"]})


def test_na_in_a_file(csv):
    path = csv(x=X, y=["NA", "EU", "APAC"] * 20)
    with pytest.raises(hl.InputError, match=r"line 2: 'y' has 'NA'.*--not-missing NA"):
        fitted(path)
    pipeline = fitted(path, not_missing="NA")
    assert pipeline.classes == ["APAC", "EU", "NA"] and pipeline.evaluate(path)
    with pytest.warns(UserWarning, match="20 rows with no value"):
        assert fitted(path, missing="NA").classes == ["APAC", "EU"]
    beside_blanks = fitted(csv(region=["NA", "EU", None] * 20, y=Y))
    assert code_of(beside_blanks, "region").categories == ("eu", "na")
    alone = fitted(csv(region=["NA", "EU", "APAC"] * 20, y=Y))
    assert_same_inputs(alone, {"region": ["NA"]}, {"region": [None]})


def test_a_column_that_counts_the_rows_while_the_target_drifts():
    data = {"day": COUNT + 1, "x": X, "y": COUNT / 2 + 0.25}
    with pytest.raises(hl.InputError, match=r"'day' counts the rows.*--numeric 'day'.*--ignore"):
        fitted(data)
    assert fitted(data, numeric="day").columns["day"] == "number"


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1252", ["A Coruña", "Växjö"]),
        ("cp1252", ["Bern", "£5 shop"]),
        ("cp1251", ["Воронеж", "Казань", "Москва", "Пермь", "Самара", "Уфа"]),
        ("cp932", ["さいたま", "東京"]),
        ("utf_16_le", ["Bern", "Łódź"]),
    ],
)
def test_an_encoding_is_found(encoding, towns, csv):
    pipeline = fitted(csv(encoding=encoding, x=X, y=(towns * 30)[:60]))
    assert pipeline.classes == towns
    assert pipeline._table.encoding == (None if "utf" in encoding else encoding)


def test_an_encoding_is_named_and_remembered(csv, tmp_path, capsys):
    path = csv(encoding="cp1250", town=["Łódź", "Gdańsk"] * 30, y=Y)
    fitted(path, encoding="windows-1250", progress=True).save(tmp_path / "model")
    assert "Read as cp1250" in capsys.readouterr().err
    plain = {"town": ["Łódź", "Gdańsk"] * 30, "y": Y}
    for pipeline in (hl.load(tmp_path / "model", "reference"), fitted(plain)):
        assert_same_inputs(pipeline, path, plain)


def test_an_accent_that_comes_late(csv, monkeypatch):
    monkeypatch.setattr("hotloop._tables.read.text._BYTES_AT_ONCE", 1000)
    towns = ["Bern", "Chur"] * 800 + ["Zürich"]
    path = csv(encoding="cp1252", x=np.arange(len(towns)) % 9, y=towns)
    assert fitted(path, batch_size=10**6).classes == ["Bern", "Chur", "Zürich"]


def test_reading_needs_no_temporary_folder(csv, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "none"))
    assert code_of(fitted(csv(x=X, y=Y)), "x").mean == pytest.approx(np.mean(X))


def test_cells_that_are_merged_down(xlsx):
    sites = [["north", "south"][n // 5 % 2] for n in COUNT]
    rows = [
        [site if n % 5 == 0 else None, y] for n, (site, y) in enumerate(zip(sites, Y, strict=True))
    ]
    across = xlsx([["a", "b", "y"], [1, None, 1], *zip(X, Y, Y, strict=True)], ["A2:B2"])
    assert code_of(fitted(across), "b").mean == pytest.approx(np.mean([1, *Y]))
    path = xlsx([["site", "y"], *rows], [f"A{n}:A{n + 4}" for n in range(2, 62, 5)])
    assert_same_inputs(fitted({"site": sites, "y": Y}), path, {"site": sites})


@pytest.mark.parametrize("target", ["y", None])
def test_a_header_of_two_rows(target, xlsx, tmp_path):
    rows = [[["north", "south"][n % 2], n % 5, n % 3, n % 4, n % 6, Y[n]] for n in range(60)]
    top = [["site", "Size", None, "Mass", None, "y"], [None, "min", "max", "min", "mean", None]]
    book = xlsx([*top, *rows], ["A1:A2", "B1:C1", "D1:E1", "F1:F2"])
    for path in (book, write(tmp_path, "t.csv", as_text([*top, *rows], None))):
        pipeline = fitted(path, target)
        assert list(pipeline.columns) == ["site", "Size min", "max", "Mass min", "mean", "y"]
        assert len(pipeline.predict(path)) == 60


def test_a_row_of_units_under_the_header(csv):
    with pytest.raises(hl.InputError, match="line 2 looks like a second row of the header"):
        fitted(csv(x=["m", *X], y=["kg", *Y]))


@pytest.mark.parametrize(
    "form",
    [
        "R$ {}",
        "US${}",
        "CHF {}",
        "{} zł",
        "Rs. {}",
        "{} m²",
        "{}°C",
        "₩{}",
        "{} USD",
        "QAR {}0",
        "${} USD",
        "${}K",
    ],
)
def test_a_number_with_its_unit(form, csv):
    assert code_of(fitted(csv(x=map(form.format, X), y=Y)), "x").mean == pytest.approx(np.mean(X))


def test_an_accountants_zero(csv):
    pipeline = fitted(csv(x=[" $-   ", " $3.00 ", " $(1.50)", "$4.-", "3.00-"] * 12, y=Y))
    assert code_of(pipeline, "x").mean == 0.5


@pytest.mark.parametrize(
    ("first", "second"), [("${}", "€{}"), ("{} kg", "{} g"), ("{}%", "{}"), ("{}", "{}k")]
)
def test_two_units_in_one_column(first, second, csv):
    cells = [(first if n % 3 else second).format(x) for n, x in enumerate(X)]
    with pytest.raises(hl.InputError, match="write them all in one unit"):
        fitted(csv(x=cells, y=Y))


@pytest.mark.parametrize(
    "foot",
    [
        "Total,,{y}\n",
        ",{x},{y}\n",
        "\nSumme:,{x},{y}\nAverage,{mean},\nMax,90.5,6.25\nSource: the registry,,\n",
        "Grand total,,1\n",
        "All regions,{x},{y}\nStd Dev,17.6,2\n",
        "Gesamtergebnis,,{y}\n",
    ],
)
def test_a_summary_at_the_foot_is_no_data(foot, csv):
    columns = {"town": ["Ayr", "Cork"] * 30, "x": X, "y": Y}
    clean = fitted(csv(**columns))
    path = csv(foot=foot.format(x=sum(X), y=sum(Y), mean=np.mean(X)), **columns)
    assert fitted(path)._describe() == clean._describe()
    assert fitted(pd.read_csv(path))._describe() == fitted(columns)._describe()
    with pytest.warns(UserWarning, match="Left out the summary from line 6[23]"):
        assert len(clean.predict(path)) == 60 and clean.evaluate(path) == clean.evaluate(columns)


@pytest.mark.parametrize("name", ["Max", "Average", "Mean Girls", "Total Recall"])
def test_a_last_row_that_only_has_such_a_name(name, csv):
    names, members = [*["Ann", "Bo", "Cy"] * 20, name], [0, 1] * 30 + [1]
    path = csv(name=names, x=[None, *X[1:], None], member=members, y=[*Y, 2])
    assert len(fitted(path).predict(path)) == 61


def test_a_short_file_keeps_its_last_row(csv):
    pipeline = fitted({"plan": ["Pro", "Max", "Total"] * 20, "x": [None, *X[1:]], "y": Y})
    assert len(pipeline.predict(csv(plan=["Pro", "Pro", "Max"], x=[40, 50, 50]))) == 3
    assert len(pipeline.predict(csv(plan=["Pro", "Pro", "Total"], x=[40, 50, None]))) == 3
    assert len(pipeline.predict(csv(plan=["Pro"] * 4, x=[20, 30, 40, 90]))) == 4


def test_a_category_named_like_a_statistic_is_data():
    data = {"plan": ["Pro", "Max"] * 30, "y": [20.5, 30.5] * 30}
    assert fitted(data)._encoder.target_scaling.mean[0] == 25.5


def test_a_sum_by_chance_is_data():
    for seed in range(20):
        generator = np.random.default_rng(seed)
        data = {
            "town": ["Ayr", "Cork"] * 30,
            "n": generator.poisson(1, 60),
            "y": generator.choice([-1, 1], 60),
        }
        assert len(without_footer(as_table(data, Reading(), Expected()))) == 60


def test_sparse_counts_hold_no_subtotals():
    counts = np.zeros(60, int)
    counts[3:27:3] = [1, 1, 1, 3] * 2
    assert fitted({"n": counts, "y": Y}).columns["n"] == "number"


def test_a_total_with_a_decimal_comma_and_a_currency(csv):
    amounts = [f"{y:.2f} EUR".replace(".", ",") for y in (*X, sum(X))]
    pipeline = fitted(csv(town=["Ayr", "Cork"] * 30 + ["All"], y=amounts))
    assert pipeline._encoder.target_scaling.mean[0] == pytest.approx(np.mean(X))


def test_subtotals_are_refused(csv):
    path = csv(
        town=[*["Ayr"] * 30, "Ayr Ergebnis", *["Cork"] * 30, "Cork Ergebnis"],
        y=[*Y[:30], sum(Y[:30]), *Y[30:], sum(Y[30:])],
    )
    with pytest.raises(hl.InputError, match=r"line 32: 'y' has .*subtotals"):
        fitted(path)


def test_outliers_still_differ():
    doses = np.array([0, 1, 2, 3, 4, 5, 50, 100] * 8, float)
    wild = np.array([*X, *(1e5 * 1.3 ** np.arange(15))])
    for values, pair, least_apart in ((doses, [50, 100], 1.4), (wild, [31, 90], 0.4)):
        inputs = fitted({"x": values, "y": values % 7 + 0.5}).encode({"x": pair})
        assert inputs[1, 0] - inputs[0, 0] > least_apart


def test_a_workbooks_number_formats(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["zip", "rate", "cost", "y"])
    formats = ["00000", "0.0%", "_-[$€-407]* #,##0.00_-;-#,##0.00", "#,##0.00"]
    for n, x in enumerate(X):
        book.active.append([[2116, 501, 10001][n % 3], x / 100, x, Y[n]])
        for cell, code in zip(book.active[n + 2], formats, strict=True):
            cell.number_format = code
    book.save(tmp_path / "t.xlsx")
    shown = {
        "zip": ["02116", "00501", "10001"] * 20,
        "rate": [f"{x}%" for x in X],
        "cost": [f"€{x}" for x in X],
        "y": Y,
    }
    assert fitted(tmp_path / "t.xlsx").columns == fitted(shown).columns
    assert_same_inputs(fitted(shown), tmp_path / "t.xlsx", shown)


def test_utf_8_with_a_stray_byte_is_refused_at_its_line(csv):
    path = csv(town=["Köln", "München"] * 30, y=Y)
    path.write_bytes(path.read_bytes() + "Köln,1\n".encode("cp1252"))
    with pytest.raises(hl.InputError, match="line 62 is not utf-8"):
        fitted(path)


def test_a_header_that_is_merged_over_two_rows(xlsx):
    path = xlsx([["x", "y"], [], *zip(X, Y, strict=True)], ["A1:A2", "B1:B2"])
    assert len(fitted(path).predict(path)) == 60


@pytest.mark.parametrize(
    ("values", "usual"),
    [
        ([*X, 9999999], X),
        ([-9999, *X, 1e6, 1e9], X),
        (X + [-999999] * 90, X),
        ([0, 1] * 30 + [9999999], [0, 1]),
        ([0] * 9000 + [5, 7, 9], [0, 9]),
        ([*X, *np.add(X, 1e5)], [min(X), max(X) + 1e5]),
    ],
)
def test_outliers_are_those_few_that_a_gap_sets_apart(values, usual):
    low, high, *_ = Bounds.fit(np.array(values, float))
    span = max(usual) - min(usual)
    assert min(usual) - span <= low < min(usual) and max(usual) < high <= max(usual) + span


@pytest.mark.parametrize("is_table", [True, False])
def test_an_outlier_flattens_no_column_and_gets_no_wild_answer(is_table):
    x = np.array([*X, 9999999])
    pipeline = fitted(*(({"x": x, "y": x % 90}, "y") if is_table else ((x, x % 90), None)))
    inputs = pipeline._inputs(pipeline._to_predict({"x": X} if is_table else X, Reading()))
    assert 0.4 < inputs.std() < 1.1
    new = [-1e12, -999, min(X) - np.std(X)]
    with pytest.warns(UserWarning, match="far outside the training rows"):
        actual = pipeline.predict({"x": new + X} if is_table else new + X)
    np.testing.assert_allclose(actual[:2], actual[2])


def test_a_target_that_would_outweigh_all_others(csv):
    x, y = np.array([*X, 50]), np.array([*Y, 9999999])
    for data, target in ((csv(x=x, y=y), "y"), ((x, y), None)):
        with pytest.raises(hl.InputError, match=r"9999999.*outweigh.*not.missing"):
            fitted(data, target)
        with pytest.warns(UserWarning, match="1 row with no value"):
            assert fitted(data, target, missing=9999999)._encoder.target_scaling.std[0] < 3
        assert fitted(data, target, not_missing=9999999)._encoder.target_scaling.std[0] > 1e5


def test_a_target_that_marks_missing_values_with_nines():
    with pytest.raises(hl.InputError, match=r"'y' has '-999'.*--missing '-999'"):
        fitted({"x": [*X, 40, 50], "y": [*X, -999, -999]})


def test_a_row_whose_cells_are_all_empty(tmp_path, xlsx):
    one, two = (
        fitted({"x": [None, *X], "y": [1, *Y]}),
        fitted({"x": [None, *X], "z": [None, *Y], "y": [1, *Y]}),
    )
    new = pd.DataFrame({"x": [np.nan, 50, np.nan, 60, np.nan], "z": [np.nan, 1, np.nan, 2, np.nan]})
    new[["x"]].to_csv(tmp_path / "one.csv", index=False)
    assert_same_inputs(one, tmp_path / "one.csv", new)
    new.to_csv(tmp_path / "two.csv", index=False)
    for pipeline, path, rows in (
        (two, tmp_path / "two.csv", 5),
        (one, write(tmp_path, "blank.csv", "x\n\n50\n\n60\n\n"), 5),
        (two, xlsx([["x", "z"], [], [50, 1], [], [60, 2]]), 4),
    ):
        with pytest.raises(hl.InputError, match=r"2 is empty.*--empty-rows keep"):
            pipeline.predict(path)
        assert_same_inputs(pipeline, path, new[:rows], empty_rows="keep")
        assert_same_inputs(pipeline, path, new.dropna(), empty_rows="skip")


def test_empty_rows_at_the_end(csv):
    pipeline = fitted(csv(x=X, z=Y, y=Y))
    assert len(pipeline.predict(csv(x=X, z=Y, a=X, b=Y, foot=",,,\n" * 2))) == 60
    with pytest.raises(hl.InputError, match="line 62 is empty"):
        pipeline.predict(csv(x=X, z=Y, foot=",\n" * 2))


def test_one_unreadable_cell_in_a_long_file(csv):
    path = csv(x=[*X * 50, "5,NaN"], y=[*Y * 50, 1])
    for use in (fitted, fitted({"x": X, "y": Y}).predict):
        with pytest.raises(hl.InputError, match=r"line 3002: 'x' has '5,NaN'.*--missing"):
            use(path)


@pytest.mark.parametrize(
    ("form", "new", "same"),
    [
        ("{}%", [45.5, 60], ["45.5%", "60%"]),
        ("{}%", [0.455, 0.6], ["45.5%", "60%"]),
        ("{}", ["45.5%", "60%"], [45.5, 60]),
        ("{}", ["$45.50"], [45.5]),
        ("{} kg", [45.5], ["45.5kg"]),
    ],
)
def test_another_notation_is_converted_where_that_is_certain(form, new, same):
    assert_same_inputs(fitted({"x": list(map(form.format, X)), "y": Y}), {"x": new}, {"x": same})


HOURS = pd.date_range("2024-01-01", periods=60, freq="5h")


@pytest.mark.parametrize(
    ("column", "new", "message"),
    [
        ([f"{x}%" for x in X], [5], "the training rows were in '%'"),
        ([f"{n / 12:.2f}%" for n in COUNT], [0.04], "the training rows were in '%'"),
        ([f"${x}" for x in X], ["€50"], r"the training rows were in '\$'"),
        ([f"{x} kg" for x in X], ["50 lb"], "the training rows were in 'kg'"),
        (X, ["50 kg"], "the training rows had no unit"),
        (X, np.multiply(X, 1000), "another unit"),
        (X, np.divide(X, 1000), "another unit"),
        (HOURS, HOURS.tz_localize("Asia/Tokyo"), "had no time zone"),
        (HOURS.tz_localize("Asia/Tokyo"), HOURS, "had a time zone"),
        (HOURS, ["2024-01-02 10:00", "2024-01-02 10:00+01:00"], "give them all a time zone"),
        (["male", "female"] * 30, [0, 1], "none of the categories of training"),
        (["male", "female"] * 30, ["m", "w"] * 10, "none of the categories of training"),
    ],
)
def test_another_notation_is_otherwise_refused(column, new, message):
    with pytest.raises(hl.InputError, match=message):
        fitted({"x": column, "y": Y}).predict({"x": new})


def test_a_time_zone_in_any_kind_of_table(tmp_path):
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    frame = pd.DataFrame({"x": HOURS.tz_localize("Asia/Tokyo"), "y": Y})
    pipeline, other = fitted(frame), frame.assign(x=frame["x"].dt.tz_convert("America/Lima"))
    other.to_parquet(tmp_path / "t.parquet")
    for data in (other, pa.table(other), pl.from_pandas(other), tmp_path / "t.parquet"):
        assert_same_inputs(pipeline, data, frame)


def test_booleans_in_other_words():
    pipeline = fitted({"x": [True, False] * 30, "y": Y})
    for new in ([1, 0], ["yes", "No"], ["TRUE", "FALSE"]):
        assert_same_inputs(pipeline, {"x": new}, {"x": [True, False]})


@pytest.mark.parametrize("first", [1925, 1945, 1990, 2010])
def test_years_of_two_digits_stay_together(first):
    days = pd.date_range(f"{first}-01-13", periods=60, freq="300D")
    short, full = {"x": days.strftime("%d/%m/%y"), "y": Y}, {"x": days, "y": Y}
    assert code_of(fitted(short), "x").mean == code_of(fitted(full), "x").mean
    assert_same_inputs(fitted(full), short, full)


def test_the_target_is_no_input():
    frame = pd.DataFrame({"x": X, "price": Y})
    for y in (frame["price"], frame[["price"]], frame["price"].to_numpy()):
        assert list(fitted((frame, y), None).columns.values()) == ["number", "target"]
    with pytest.raises(hl.InputError, match="x has a column 'price' too"):
        fitted((frame, np.log(frame["price"])), None)

"""What calamine does not give of a sheet: errors, formulas without a value, and number formats."""

import functools
import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from hotloop._tables.read.numerals import UNCALCULATED, split_unit

_PART_BYTES = 1 << 24
_MAY_HAVE_FAULTS = re.compile(rb"""["']e["']|[<:]f[ />]""")
_LOCALE = re.compile(r"\[\$([^-\]]*)[^\]]*\]")  # [$€-407] is a currency, and [$-409] is none
_CELL_NAME = re.compile(r"\$?([A-Za-z]{1,3})\$?([0-9]{1,7})")


def parts_of(archive: zipfile.ZipFile, name: str | zipfile.ZipInfo) -> Iterator[bytes]:
    """They overlap, so that a search misses nothing short."""
    with archive.open(name) as file:
        tail = b""
        for part in iter(functools.partial(file.read, _PART_BYTES), b""):
            yield tail + part
            tail = part[-100:]


@functools.lru_cache(maxsize=1 << 15)
def column_number(letters: bytes) -> int:
    return functools.reduce(lambda n, letter: 26 * n + letter - ord("@"), letters[:9].upper(), 0)


class Marks(NamedTuple):
    """By row and column from 1."""

    faults: dict[int, dict[int, str]]  # the text that stands for each
    formats: dict[int, dict[int, str]]  # "%", a currency, or the zeros that a code is padded to


def find_marks(path: Path, title: str) -> Marks:
    marks = Marks({}, {})
    with zipfile.ZipFile(path) as archive:
        name, styles = _sheet_entry(archive, title), _styles(archive)
        if not (styles or any(map(_MAY_HAVE_FAULTS.search, parts_of(archive, name)))):
            return marks
        with archive.open(name) as file:
            row = 0
            for _, element in ElementTree.iterparse(file):
                if element.tag.rpartition("}")[2] != "row":
                    continue
                row, column = int(element.get("r", row + 1)), 0
                for cell in element:
                    column += 1
                    if place := _CELL_NAME.fullmatch(cell.get("r", "")):
                        row, column = int(place[2]), column_number(place[1].encode())
                    if text := _fault(cell):
                        marks.faults.setdefault(row, {})[column] = text
                    elif style := styles.get(cell.get("s", "")):
                        marks.formats.setdefault(row, {})[column] = style
                element.clear()
    return marks


def _styles(archive: zipfile.ZipFile) -> dict[str, str]:
    """By a cell's style, those formats that change what a number means (ECMA-376, 18.8.30)."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    root = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {"9": "0%", "10": "0.00%"}
    codes |= {e.get("numFmtId", ""): e.get("formatCode", "") for e in root.iterfind("{*}numFmts/*")}
    found = {}
    for number, style in enumerate(root.iterfind("{*}cellXfs/*")):
        code = _LOCALE.sub(r"\1", codes.get(style.get("numFmtId", ""), "")).partition(";")[0]
        is_literal = '%"' in code or "\\%" in code  # which scales nothing
        unit = "" if is_literal else split_unit(re.sub("[^\\W0]|_.", "", code))[1]
        found[str(number)] = code if re.fullmatch("00+", code) else unit
    return {number: each for number, each in found.items() if each}


def _fault(cell: ElementTree.Element) -> str | None:
    inside = {each.tag.rpartition("}")[2]: each.text for each in cell}
    if cell.get("t") == "e":
        return inside.get("v") or UNCALCULATED
    has_value = inside.get("v") or "is" in inside or (cell.get("t") == "str" and "v" in inside)
    return UNCALCULATED if "f" in inside and not has_value else None


def _sheet_entry(archive: zipfile.ZipFile, title: str) -> str:
    entries = {name.lower().replace("\\", "/"): name for name in archive.namelist()}

    def find(entry: str, key: str, value: str) -> dict[str, str]:
        for element in ElementTree.fromstring(archive.read(entries[entry])).iter():
            if element.get(key) == value:
                return {name.rpartition("}")[2]: text for name, text in element.items()}
        raise KeyError(value)

    link = find("xl/workbook.xml", "name", title)["id"]
    target = find("xl/_rels/workbook.xml.rels", "Id", link)["Target"].lower().lstrip("/")
    return entries[target if target.startswith("xl/") else posixpath.normpath(f"xl/{target}")]

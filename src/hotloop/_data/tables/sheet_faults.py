"""A sheet's error cells and its formulas without a value, which calamine gives as blanks."""

import functools
import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from hotloop._data.tables.numerals import UNCALCULATED

_PART_BYTES = 1 << 24
_MAY_HAVE_FAULTS = re.compile(rb"""["']e["']|[<:]f[ />]""")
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


def find_faults(path: Path, title: str) -> dict[int, dict[int, str]]:
    """The text that stands for each, by its row and its column from 1."""
    faults: dict[int, dict[int, str]] = {}
    with zipfile.ZipFile(path) as archive:
        name = _sheet_entry(archive, title)
        if not any(map(_MAY_HAVE_FAULTS.search, parts_of(archive, name))):
            return faults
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
                        faults.setdefault(row, {})[column] = text
                element.clear()
    return faults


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

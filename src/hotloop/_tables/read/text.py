"""CSV, TSV and aligned text, gzipped or not."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop._data.dataset import MOST_UNPACKED_BYTES
from hotloop._errors import FileError
from hotloop._files import accessing
from hotloop._tables.read.cells import BETWEEN
from hotloop._tables.read.dialect import sniff, split_lines
from hotloop._tables.read.heading import MOST_TITLE_ROWS
from hotloop._tables.read.options import WHITESPACE, Reading
from hotloop._tables.read.rows import Row, Rows, read_rows, take_sample
from hotloop._tables.read.table import Expected, Table

LONGEST_LINE = 1 << 23
_BYTES_AT_ONCE = 1 << 20
# What spreadsheets write. Among all that exist, a few accents fit dozens equally well.
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_NARROW = [*(f"cp{page}" for page in (*range(1250, 1258), 932, 949, 950)), "gb18030", "mac_roman"]
_MOST_CHAOS = 0.5
_UNREADABLE = re.compile(f"[\0{BETWEEN}\udc80-\udcff]")
INAPPLICABLE = ("sheet",)


@dataclass
class _Decoding:
    """ASCII needs no encoding, so it is found from the first other bytes, however late."""

    expected: Expected
    encoding: str | None

    def parts(self, file: Any) -> Iterator[str]:
        decoder = None
        while block := file.read(_BYTES_AT_ONCE):
            if not decoder and (self.encoding or not block.isascii() or b"\0" in block[:4]):
                block += b"" if b"\0" in block else file.readline(LONGEST_LINE)  # whole letters
                self.encoding = self.encoding or self._detect(block)
                decoder = codecs.getincrementaldecoder(self.encoding)("surrogateescape")
            yield decoder.decode(block) if decoder else block.decode()
        yield decoder.decode(b"", final=True) if decoder else ""

    def _detect(self, block: bytes) -> str:
        is_wide = b"\0" in block[:4] or block[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = "" if block.startswith(codecs.BOM_UTF8) else block.decode(errors="replace")
        # UTF-8 with a stray byte is refused at that line, not read as another code page.
        if not is_wide and 2 * text.count("\ufffd") <= len(text) - len(
            text.encode("ascii", "ignore")
        ):
            return "utf_8"
        from charset_normalizer import CharsetMatch, from_bytes

        own = [self.expected.encoding] if self.expected.encoding else []
        words = [word for word in (*self.expected, *self.expected.categories) if not word.isascii()]

        def merit(match: CharsetMatch) -> tuple[int, bool, bool]:
            names, text = match.could_be_from_charset, str(match).casefold()
            known = sum(word.casefold() in text for word in words[:99])
            is_western = "cp1252" in names and match.chaos < _MOST_CHAOS
            return known, bool({*own} & {*names}), is_western

        among = _WIDE if is_wide else [*own, *_NARROW]
        found = from_bytes(block, threshold=99, cp_isolation=among, preemptive_behaviour=False)
        names = max(found, key=merit).could_be_from_charset if found else among
        return next((name for name in (*own, "cp1252") if name in names), names[0])


def read_text(path: Path, reading: Reading, expected: Expected) -> Table:
    reading.refuse("a text file", *INAPPLICABLE)
    name, decoding = str(path), _Decoding(expected, reading.encoding)
    with closing(_lines(path, decoding, reading.skip or 0)) as lines:
        sample = [line for _, line in take_sample(lines, lambda line: not line.strip(' \t,;|"'))]
    if not sample:
        raise FileError(f"{name} has no rows of data")
    uncommented = [line for _, line in _uncommented(enumerate(sample), "# ")]
    dialect = sniff(name, uncommented, reading, expected)
    # Before a cell without quotes, it may as well begin a name such as "# of rooms".
    comment = "# " if dialect.separator == WHITESPACE else '# "'

    def rows() -> Rows:
        with closing(_lines(path, decoding, reading.skip or 0)) as lines:
            yield from split_lines(name, _uncommented(lines, comment), dialect)

    table = read_rows(name, "line", rows, reading, expected, dialect.separator)
    is_unicode = (decoding.encoding or "utf").startswith("utf")
    return replace(table, encoding=None if is_unicode else decoding.encoding)


def _uncommented(lines: Iterator[Row], start: str) -> Iterator[Row]:
    """NumPy writes a header as a comment."""
    first = itertools.islice(lines, MOST_TITLE_ROWS)
    blanked = ((n, f" {line[1:]}" if line.startswith(start) else line) for n, line in first)
    return itertools.chain(blanked, lines)


def _lines(path: Path, decoding: _Decoding, skipped: int) -> Rows:
    """Numbered, and without their ends."""
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    count, size, rest, line_ends = 0, 0, "", io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with accessing(path, "read"), opened(path, "rb") as file:
            for part in itertools.chain(decoding.parts(file), [None]):
                text = rest + line_ends.decode(part or "", final=part is None)
                text += "\n" * (part is None and text[-1:] not in "\n")
                text = text if size else text.removeprefix("\N{BYTE ORDER MARK}")
                size += len(part or "")
                _require_text(path, text, count, decoding.encoding or "utf_8")
                *lines, rest = text.split("\n")
                if len(rest) > LONGEST_LINE or size > MOST_UNPACKED_BYTES:
                    raise FileError(
                        f"{path}, line {count + len(lines) + 1} is past the limits: "
                        f"{LONGEST_LINE:,} characters a line, and {MOST_UNPACKED_BYTES >> 30} GiB"
                    )
                first = max(0, skipped - count)
                yield from enumerate(lines[first:], count + first + 1)
                count += len(lines)
    except (EOFError, zlib.error) as error:
        raise FileError(f"{path} is damaged or cut short after line {count}: {error}") from None
    except UnicodeError:
        raise FileError(
            f"{path} is not {decoding.encoding} text after line {count}; pass --encoding"
        ) from None


def _require_text(path: Path, text: str, lines_before: int, encoding: str) -> None:
    is_plain = text.isascii() and "\0" not in text and BETWEEN not in text
    if not is_plain and (match := _UNREADABLE.search(text)):
        line = lines_before + text.count("\n", 0, match.start()) + 1
        raise FileError(
            f"{path}, line {line} is not {encoding.replace('_', '-')} text. If it is text, pass "
            "its --encoding, or save it as UTF-8"
        )

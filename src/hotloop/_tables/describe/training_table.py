"""A table to train on, with the part that each column plays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hotloop._data.dataset import Part
from hotloop._data.scaling import Scaling
from hotloop._data.wording import abridged, quoted
from hotloop._errors import InputError
from hotloop._sweep.splits import copy_groups
from hotloop._tables.describe import decisions
from hotloop._tables.describe.matching import find_columns
from hotloop._tables.describe.targets import find_table_classes, refuse_outliers, target_values
from hotloop._tables.encode.column_codes import ColumnCode
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.read.footer import without_footer
from hotloop._tables.read.meaning import Cells, Neighbours
from hotloop._tables.read.options import Reading, as_list
from hotloop._tables.read.table import Expected, Indices, Table

_INPUT_CURE = "; or pass --categorical or --ignore for the column"
_TARGET_CURE = "; or pass --task classification, if the targets are labels"
_KINDS = {  # that a role or a task asks for
    **dict.fromkeys(("categorical", "classification"), "category"),
    **dict.fromkeys(("numeric", "regression"), "number"),
}


@dataclass(frozen=True)
class Roles:
    """Columns, by name or by position from 1. Each field is a flag."""

    target: Sequence[Any] = ()
    ignore: Sequence[Any] = ()
    categorical: Sequence[Any] = ()
    numeric: Sequence[Any] = ()

    @staticmethod
    def of(**given: Any) -> "Roles":
        return Roles(**{role: tuple(as_list(columns)) for role, columns in given.items()})

    @property
    def names(self) -> Expected:
        named = (each for columns in vars(self).values() for each in columns)
        return Expected(each for each in named if isinstance(each, str) and not each.isdigit())

    def by_column(self, table: Table) -> dict[int, str]:
        found: dict[int, str] = {}
        for role, columns in vars(self).items():
            for place in find_columns(table, f"--{role}", columns):
                if found.setdefault(place, role) != role:
                    name = quoted(table.columns[place].name)
                    raise InputError(f"{name} is given to both --{found[place]} and --{role}")
        if not self.target:
            free = [p for p in range(len(table.columns)) if found.get(p) != "ignore"]
            found |= dict.fromkeys(free[-1:], "target")
        return found


class TrainingTable:
    """`rows` are those that have a target. `y` has class numbers or values, for every row."""

    def __init__(
        self, table: Table, reading: Reading, roles: Roles, task: str | None, as_format_1: bool
    ) -> None:
        table = table if as_format_1 else without_footer(table)
        self.table, self._reading, self._is_bounded = table, reading, not as_format_1
        self._roles = roles.by_column(table)
        if len(table.columns) - list(self._roles.values()).count("ignore") < 2:
            hint = "; if it has more, pass --separator" if len(table.columns) == 1 else ""
            raise InputError(f"{table.name} needs a column of inputs besides the target{hint}")
        self._cells, neighbours = dict[int, Cells](), Neighbours()
        for place, column in enumerate(table.columns):
            if (role := self._roles.get(place, "")) != "ignore":
                wanted, cure = (task, _TARGET_CURE) if role == "target" else (role, _INPUT_CURE)
                kind = _KINDS.get(wanted or "")
                self._cells[place] = Cells(
                    table, column, reading, neighbours, kind, cure=cure, is_label=role == "target"
                )
        targets = [self._cells[p] for p in sorted(self._roles) if self._roles[p] == "target"]
        self.classes = find_table_classes(targets, task)
        self.y, self.rows = target_values(targets, self.classes)
        if not (self.classes or as_format_1):
            refuse_outliers(targets, self.y, self.rows)

    def copy_groups(self) -> Indices:
        """Of `rows`."""
        inputs = (each for each in self._cells.values() if not each.is_label)
        used = (each for each in inputs if not decisions.tells_rows_apart(each, self.rows))
        rows = self.rows if len(self.rows) < len(self.table) else slice(None)
        columns = (
            each.categories[0].astype(float) if each.kind == "category" else each.column.cells
            for each in used
        )
        return copy_groups((column[rows] for column in columns), self.y[rows])

    def fit(self, rows: Indices) -> TableEncoder:
        codes = [self._decide(place, rows) for place in range(len(self.table.columns))]
        codes = decisions.with_counters_settled(codes, self._cells, rows, self.y, self._is_bounded)
        if not (width := sum(code.width for code in codes)):
            reasons = [f"{quoted(c.name)} is {c.remark}" for c in codes if c.kind == "unused"]
            raise InputError(
                f"{self.table.name} has no column to learn from: {abridged(reasons)}. "
                "To keep one, pass --numeric or --categorical"
            )
        marks = {each.decimal for each in self._cells.values() if each.kind == "number"} - {None}
        decimal = self._reading.decimal or (marks.pop() if len(marks) == 1 else None)
        return TableEncoder(
            tuple(codes),
            self.table.has_header,
            self._reading.missing,
            decimal,
            width,
            self.table.encoding,
        )

    def _decide(self, place: int, rows: Indices) -> ColumnCode:
        name, cells = self.table.columns[place].name, self._cells.get(place)
        if cells is None:
            return ColumnCode(name, "unused", "ignored")
        if self._roles.get(place) == "target":
            code = ColumnCode(
                name, "target", decimal=cells.decimal, has_thousands=cells.has_thousands
            )
            if self.classes:
                return code
            scaling = Scaling.fit(cells.numbers()[rows, None])
            return replace(code, mean=scaling.mean[0], std=scaling.std[0], unit=cells.unit)
        return decisions.decide(cells, rows, cells.wanted, self._is_bounded)

    def parts(
        self, encoder: TableEncoder, split: Sequence[Indices], real: Any, keeps_table: bool
    ) -> tuple[Part, Part | None]:
        """The rows to train on, and those held out, if there are any."""
        cells, rows = (
            {each.column.name: each for each in self._cells.values()},
            np.concatenate(split),
        )
        x, y = encoder.inputs(cells, rows, real, keeps_table)[0], self.y[rows]
        y, name, cut = (
            np.array(self.classes)[y] if self.classes else y,
            self.table.name,
            len(split[0]),
        )
        return Part(name, x[:cut], y[:cut]), Part(name, x[cut:], y[cut:]) if cut < len(x) else None

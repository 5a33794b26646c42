"""One reader for every table that users bring, and a writer that spreadsheets can't mistake for formulas."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskscope.core.errors import InputError
from taskscope.io.atomic import atomic_path
from taskscope.io.cells import (
    SAMPLE_ROWS,
    find_delimiter,
    find_header,
    has_decimal_commas,
    heading_key,
    is_comment,
    split_rows,
    uncommented,
)
from taskscope.io.guards import MAX_CELLS, AnyPath, counted, require_at_most
from taskscope.io.numbers import is_missing, is_number, parse_number, proven_marks
from taskscope.io.text import UNREADABLE, read_text

_HEAD_CHARACTERS = 1 << 17
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")


@dataclass(frozen=True)
class Table:
    """Text cells in rows of one width, with the line of the file that each row came from."""

    name: str
    header: list[str]
    """Empty where the file has none."""
    rows: list[list[str]]
    lines: list[int]
    delimiter: str
    notes: list[str]
    """A sentence on the lines above the data that were passed over, if any were."""
    margin: int
    """How many empty columns lie to the left of the table."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def find(self, *aliases: str) -> int | None:
        """The column under the first of these headings that is there. "row_mm" also finds "Row (mm)"."""
        for alias in aliases:
            columns = [
                column for column, heading in enumerate(self.header) if heading_key(heading) == heading_key(alias)
            ]
            if len(columns) > 1:
                raise InputError(f"{self.name} has {len(columns)} columns named {alias!r}. Keep one, or rename them.")
            if columns:
                return columns[0]
        return None

    def column(self, *aliases: str) -> int:
        """Like `find`, for a column that must be there."""
        if (column := self.find(*aliases)) is None:
            found = f"Its columns are {', '.join(self.header[:20])}" if self.header else "It has no header"
            if UNREADABLE in found:
                found += ", with characters that aren't UTF-8. Save the file as CSV UTF-8"
            raise InputError(f"{self.name} has no column {aliases[0]!r}. {found}. Name one {' or '.join(aliases[:3])}.")
        return column

    def text(self, column: int) -> list[str]:
        cells = [row[column] for row in self.rows]
        for row, cell in enumerate(cells):
            if UNREADABLE in cell:
                raise self.error(row, column, "has characters that aren't UTF-8. Save the file as CSV UTF-8")
        return [cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell for cell in cells]

    def numbers(self, column: int, *, allow_empty: bool = False, allow_infinite: bool = False) -> NDArray[np.float64]:
        """A column's values. 61.72% is 0.6172, as is 61.72 under a heading with "%". An empty cell is NaN."""
        values = self._parse([column], allow_empty, allow_infinite)[:, 0]
        if self.header and "%" in self.header[column] and np.any(values[np.isfinite(values)] > 1):
            return np.where([row[column].endswith("%") for row in self.rows], values, values / 100)
        return values

    def matrix(self, columns: Sequence[int] | None = None) -> NDArray[np.float64]:
        """(rows, columns): every cell, or those of some columns, as a finite number."""
        return self._parse(range(self.width) if columns is None else columns, False, False)

    def error(self, row: int, column: int, problem: str) -> InputError:
        """An error about one cell. `problem` continues the sentence that quotes it."""
        heading = f" ({self.header[column]})" if self.header and self.header[column] else ""
        cell = self.rows[row][column]
        quoted = repr(cell[:60]) if cell else "the cell"
        return InputError(
            f"{self.name}, line {self.lines[row]}, column {self.margin + column + 1}{heading}: {quoted} {problem}."
        )

    @cached_property
    def decimal_marks(self) -> set[str]:
        return proven_marks(chain.from_iterable(self.rows))

    def _parse(self, columns: Sequence[int], allow_empty: bool, allow_infinite: bool) -> NDArray[np.float64]:
        cells = [row[column] for row in self.rows for column in columns]
        values = np.full(len(cells), math.nan)
        # Most files have one decimal mark and nothing else, and NumPy reads those at once.
        if "," not in self.decimal_marks:
            with suppress(ValueError):
                values = np.array(cells, float)
        elif not any("." in cell for cell in cells):
            with suppress(ValueError):
                values = np.array([cell.replace(",", ".") for cell in cells], float)
        for place in np.flatnonzero(~np.isfinite(values)).tolist():
            try:
                values[place] = self._number(cells[place], allow_empty, allow_infinite)
            except ValueError as problem:
                raise self.error(place // len(columns), columns[place % len(columns)], str(problem)) from None
        return values.reshape(len(self), len(columns))

    def _number(self, cell: str, allow_empty: bool, allow_infinite: bool) -> float:
        if is_missing(cell):
            if allow_empty:
                return math.nan
            raise ValueError(f"is {'not a number' if cell else 'empty'}. Fill in the value")
        # Spreadsheets turn to semicolons where the comma is decimal.
        value = parse_number(cell, self.decimal_marks or ({","} if self.delimiter == ";" and "," in cell else set()))
        if math.isinf(value) and not allow_infinite:
            raise ValueError("is not finite. Correct it")
        return value


def read_table(path: AnyPath, *, expect: Iterable[str] = ()) -> Table:
    """Read a table of two or more columns. `expect` lists headings that tell the header from any title above it."""
    return _without_split_decimals(parse_table(read_text(path), str(path), expect=expect))


def read_numbers(path: AnyPath, *, column: str | None = None, notes: list[str] | None = None) -> NDArray[np.float64]:
    """(rows, columns) of a file of numbers, which may be one row or one column; or (rows, 1) of its named `column`.

    Titles and a header are passed over, as are empty lines; sentences that count them are added to `notes`.
    """
    text, name = read_text(path), str(path)
    table, rest = _head_and_plain_rest(text, name) or (_parse_number_table(text, name), None)
    if notes is not None:
        notes += table.notes
        if table.width == 1 and (gaps := text.rstrip().split("\n", table.lines[0] - 1)[-1].count("\n\n")):
            notes.append(f"Passed over {counted(gaps, 'empty line')} among the values in {name}.")
    columns = _number_columns(table) if column is None else [table.column(column)]
    if notes is not None and column is None and len(columns) < table.width:
        notes.append(f"Passed over {counted(table.width - len(columns), 'column')} of text in {name}.")
    return table.matrix(columns) if rest is None else np.concatenate([table.matrix(columns), rest[:, columns]])


def _number_columns(table: Table) -> list[int]:
    """Without columns of remarks. In a single row, each column is a value, and text there is a mistake."""
    every = list(range(table.width))
    holding = [column for column in every if any(is_number(row[column]) for row in table.rows)]
    return holding if holding and len(table) > table.width else every


def read_number_table(path: AnyPath) -> Table:
    """Like `read_table`, for numbers that may fill a single column: a comma may then be a decimal mark."""
    return _parse_number_table(read_text(path), str(path))


def _head_and_plain_rest(text: str, name: str) -> tuple[Table, NDArray[np.float64]] | None:
    """A long run's first lines show how it is written, and NumPy reads the rest far faster if that is all numbers."""
    cut = text.find("\n", _HEAD_CHARACTERS)
    if cut < 0 or not (rest := text[cut:].strip()):
        return None
    with suppress(ValueError):
        head = _parse_number_table(text[:cut], name)
        if head.decimal_marks == {","}:
            rest = rest.translate(str.maketrans(",.", ".,"))
        delimiter = None if head.delimiter == " " else head.delimiter
        values = np.loadtxt(io.BytesIO(rest.encode()), delimiter=delimiter, comments=None, ndmin=2)
        if values.shape[1] == head.width and len(head.decimal_marks) < 2 and np.isfinite(values).all():
            return head, values
    return None


def _parse_number_table(text: str, name: str) -> Table:
    table = parse_table(text, name)
    # This is how pandas writes a missing value. Below the header, passing over it would shift every later value.
    above = text.split("\n", table.lines[0] - 1)[:-1]
    header_end = len("\n".join(above).rstrip('"\n'))
    if gap := re.compile('^""$', re.MULTILINE).search(text, header_end):
        line = text.count("\n", 0, gap.start()) + 1
        raise InputError(f"{name}, line {line}, column 1: the cell is empty. Fill in the value.")
    if table.delimiter != "," or table.width != 2 or table.header:
        return _without_split_decimals(table)
    is_one_column = has_decimal_commas(table.rows)
    if is_one_column is None:
        raise InputError(
            f"{name}, line {table.lines[0]}: {','.join(table.rows[0])!r} is ambiguous: it could be one number with a "
            "decimal comma, or two whole numbers. Write decimal points, or add a header such as first,second."
        )
    return _build(text, name, "\t", set()) if is_one_column else table


def parse_table(text: str, name: str, *, expect: Iterable[str] = ()) -> Table:
    """Like `read_table`, for the text of the file `name`."""
    expected = set(map(heading_key, expect))
    return _build(text, name, find_delimiter(text, expected), expected)


def write_csv(path: AnyPath, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write UTF-8 CSV. None and NaN are empty; text that a spreadsheet would run gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) and not is_number(value) else value
        return "" if isinstance(value, float | np.floating) and math.isnan(value) else value

    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows([cell(value) for value in row] for row in chain([header], rows))


def _build(text: str, name: str, delimiter: str, expected: set[str]) -> Table:
    numbered = _numbered_rows(text, name, delimiter)
    sample = [cells for _, cells in numbered[:SAMPLE_ROWS]]
    place, start = find_header(sample, delimiter, expected) if sample else (None, 0)
    data = [(line, cells) for line, cells in numbered[start:] if not is_comment(cells)]
    if not data:
        raise InputError(f"{name} has no rows of data. Check that it is the right file.")
    header = [] if place is None else uncommented(sample[place])
    width = len(header) or max(len(cells) for _, cells in data)
    for line, cells in data:
        if len(cells) > width:
            cause = "A decimal comma, or a comma in text," if delimiter == "," else "A separator in text"
            raise InputError(
                f"{name}, line {line}, has {len(cells)} cells, but the header has {width}. {cause} splits a cell: "
                "put the cell in quotes, or give every column a heading."
            )
        cells += [""] * (width - len(cells))
    # Printouts, and files that were joined, repeat their header.
    data = [(line, cells) for line, cells in data if cells != header] or data
    filled = (
        column for column in range(width) if any(header[column : column + 1]) or any(row[column] for _, row in data)
    )
    margin = next(filled)
    rows = [cells[margin:] if margin else cells for _, cells in data]
    titles = sample[: start if place is None else place]
    notes = [f"Passed over {counted(len(titles), 'line')} above the data in {name}."] if titles else []
    return Table(name, header[margin:], rows, [line for line, _ in data], delimiter, notes, margin)


def _numbered_rows(text: str, name: str, delimiter: str) -> list[tuple[int, list[str]]]:
    require_at_most(text.count("\n") + (delimiter != " ") * text.count(delimiter), MAX_CELLS, name, "cells")
    try:
        numbered = list(split_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{name} can't be read as a table ({error}). Check that every quote is closed.") from None
    if numbered and "\n" in numbered[-1][1][-1] and text.count('"') % 2:
        line = numbered[-2][0] + 1 if len(numbered) > 1 else 1
        raise InputError(f"{name}, line {line}, opens a quote that is never closed. Close or remove it.")
    if delimiter == " ":
        return [
            (line, [f"# {cells[1]}", *cells[2:]] if cells[0] == "#" and cells[1:] else cells)
            for line, cells in numbered
        ]
    return numbered


def _without_split_decimals(table: Table) -> Table:
    """Without a header to count against, only a leading zero betrays 0,05 among commas that separate."""
    if table.delimiter == "," and not table.header and table.width > 2:
        for row, cells in enumerate(table.rows[:SAMPLE_ROWS]):
            for column in range(1, min(table.width, SAMPLE_ROWS)):
                if re.fullmatch(r"0\d+", cells[column]) and re.fullmatch(r"-?(0|[1-9]\d*)", cells[column - 1]):
                    problem = "is ambiguous: commas seem to mark decimals and to separate cells"
                    raise table.error(row, column, f"{problem}. Write decimal points, or separate with semicolons")
    return table

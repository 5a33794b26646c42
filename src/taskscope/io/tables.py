"""One reader for every table that users bring, and a writer that spreadsheets can't mistake for formulas."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskscope.core.errors import InputError
from taskscope.io.atomic import atomic_path
from taskscope.io.guards import AnyPath
from taskscope.io.numbers import decimal_marks, is_number, parse_number
from taskscope.io.text import UNREADABLE, read_text

_SAMPLE_ROWS = 200
_MISSING = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?(e[-+]?\d+)?", re.IGNORECASE)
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

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def find(self, *aliases: str) -> int | None:
        """The column under the first of these headings that is there. "row_mm" also finds "Row (mm)"."""
        for alias in aliases:
            columns = [column for column, heading in enumerate(self.header) if _key(heading) == _key(alias)]
            if len(columns) > 1:
                raise InputError(f"{self.name} has {len(columns)} columns named {alias!r}. Keep one, or rename them.")
            if columns:
                return columns[0]
        return None

    def column(self, *aliases: str) -> int:
        """Like `find`, for a column that must be there."""
        if (column := self.find(*aliases)) is None:
            found = f"Its columns are {', '.join(self.header[:20])}" if self.header else "It has no header"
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

    def matrix(self) -> NDArray[np.float64]:
        """(rows, columns): every cell, as a finite number."""
        return self._parse(range(self.width), False, False)

    def error(self, row: int, column: int, problem: str) -> InputError:
        """An error about one cell. `problem` continues the sentence that quotes it."""
        heading = f" ({self.header[column]})" if self.header and self.header[column] else ""
        cell = self.rows[row][column]
        quoted = repr(cell[:60]) if cell else "the cell"
        return InputError(f"{self.name}, line {self.lines[row]}, column {column + 1}{heading}: {quoted} {problem}.")

    @cached_property
    def _marks(self) -> set[str]:
        return decimal_marks(chain.from_iterable(self.rows))

    def _parse(self, columns: Sequence[int], allow_empty: bool, allow_infinite: bool) -> NDArray[np.float64]:
        cells = [row[column] for row in self.rows for column in columns]
        values = np.full(len(cells), math.nan)
        # Most files have one decimal mark and nothing else, and NumPy reads those at once.
        if "," not in self._marks:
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
        if cell.lower() in _MISSING:
            if allow_empty:
                return math.nan
            raise ValueError(f"is {'not a number' if cell else 'empty'}. Fill in the value")
        # Spreadsheets turn to semicolons where the comma is decimal.
        value = parse_number(cell, self._marks or ({","} if self.delimiter == ";" and "," in cell else set()))
        if math.isinf(value) and not allow_infinite:
            raise ValueError("is not finite. Correct it")
        return value


def read_table(path: AnyPath, *, expect: Iterable[str] = ()) -> Table:
    """Read a table of two or more columns. `expect` lists headings that tell the header from any title above it."""
    return parse_table(read_text(path), str(path), expect=expect)


def read_numbers(path: AnyPath) -> NDArray[np.float64]:
    """(rows, columns) of a file of numbers, which may be one row or one column. Titles and a header are passed over."""
    return read_number_table(path).matrix()


def read_number_table(path: AnyPath) -> Table:
    """Like `read_table`, where a single column is allowed too: a comma may then be a decimal mark."""
    text = read_text(path)
    table = parse_table(text, str(path))
    if table.delimiter == "," and table.width == 2 and len(table.header) < 2 and _is_one_column(table):
        return _build(text, str(path), ";", set())
    return table


def parse_table(text: str, name: str, *, expect: Iterable[str] = ()) -> Table:
    expected = {_key(heading) for heading in expect}
    try:
        return _build(text, name, _delimiter(text, expected), expected)
    except csv.Error as error:
        raise InputError(f"{name} can't be read as a table ({error}). Check that every quote is closed.") from None


def write_csv(path: AnyPath, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write UTF-8 CSV. None and NaN are empty; text that a spreadsheet would run gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) and not is_number(value) else value
        return "" if isinstance(value, float | np.floating) and math.isnan(value) else value

    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows([cell(value) for value in row] for row in chain([header], rows))


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold().replace("\u03bc", "u"))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, without empty rows or empty cells at a row's end."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _delimiter(text: str, expected: set[str]) -> str:
    """The delimiter that reveals the expected headings, or else the first that splits most of the rows of data."""
    lines = list(islice((line[:4096] for line in io.StringIO(text) if line.strip()), _SAMPLE_ROWS))
    # Titles are prose, so where there are lines of numbers, those decide.
    data = [line for line in lines if re.match(r"""[\s"]*[-+]?[.,]?\d""", line)] or lines
    sample = "".join(line.rstrip("\n") + "\n" for line in lines)

    def merit(delimiter: str) -> tuple[int, bool]:
        headings = max((_matches(cells, expected) for _, cells in _rows(sample, delimiter)), default=0)
        splits = sum(delimiter in re.sub('"[^"]*"', "x", line).strip(" \n") for line in data)
        return headings if headings > 1 else 0, 2 * splits > len(data)

    best = max("\t;,| ", key=merit)
    # In "1,5 2,5" the commas are decimal, but in "1, 5, 2, 5" they aren't.
    if best == "," and all(re.search(r"\d +[-+]?\d", line) and all(map(is_number, line.split())) for line in data):
        return " "
    return best if any(merit(best)) else ","


def _matches(cells: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(_key, cells))) if expected else 0


def _holds_data(cells: list[str]) -> bool:
    # A mistyped first value must be reported, not passed over as a title.
    starts_with_value = re.fullmatch(r"[-+]?[.,]?\d[^\s/:]*|[-+]?inf|nan", cells[0], re.IGNORECASE) is not None
    is_value = is_number(cells[0]) or (starts_with_value and not re.match(r"\d+-\d+-\d", cells[0]))
    return is_value or 2 * sum(map(is_number, cells[:_SAMPLE_ROWS])) > len(cells[:_SAMPLE_ROWS])


def _find_header(rows: list[list[str]], expected: set[str]) -> tuple[list[str], int]:
    """The header, and the place of the first row of data."""
    best = max(range(len(rows)), key=lambda place: _matches(rows[place], expected))
    if _matches(rows[best], expected):
        return rows[best], best + 1
    # This is how pandas heads columns that have no names.
    if len(rows) > 1 and rows[0] == ["", *map(str, range(len(rows[0]) - 1))]:
        return rows[0], 1
    start = next((place for place, cells in enumerate(rows) if _holds_data(cells)), None)
    if start is None:
        width = Counter(map(len, rows)).most_common(1)[0][0]
        place = next(place for place, cells in enumerate(rows) if len(cells) >= width)
        return rows[place], place + 1
    above = rows[start - 1] if start else []
    return (above if len(above) == len(rows[start]) else []), start


def _build(text: str, name: str, delimiter: str, expected: set[str]) -> Table:
    numbered = list(_rows(text, delimiter))
    header, start = _find_header([cells for _, cells in numbered[:_SAMPLE_ROWS]], expected) if numbered else ([], 0)
    if header and header[0].startswith("#"):
        header = [header[0].lstrip("# "), *header[1:]][delimiter == " " and header[0] == "#" :]
    numbered = [(line, cells) for line, cells in numbered[start:] if not _is_comment(cells) and cells != header]
    if not numbered:
        raise InputError(f"{name} has no rows of data. Check that it is the right file.")
    width = len(header) or max(len(cells) for _, cells in numbered)
    for line, cells in numbered:
        if len(cells) > width:
            remedy = {",": "A decimal comma, or a comma in text,", " ": "A space in text"}.get(
                delimiter, "A separator in text"
            )
            raise InputError(
                f"{name}, line {line}, has {len(cells)} cells, but the header has {width}. {remedy} splits a cell: "
                "put the cell in quotes, or give every column a heading."
            )
        cells += [""] * (width - len(cells))
    return Table(name, header, [cells for _, cells in numbered], [line for line, _ in numbered], delimiter)


def _is_comment(cells: list[str]) -> bool:
    return (
        cells[0] == "#"
        or cells[0].startswith("# ")
        or (cells[0].startswith("#") and len(cells) == 1 and "!" not in cells[0] and "/" not in cells[0])
    )


def _is_one_column(table: Table) -> bool:
    """Whether lines such as 12,5 are single numbers with a decimal comma, rather than pairs of whole numbers."""
    joined = [",".join(filter(None, row)) for row in table.rows]
    if 10 * sum(_COMMA_NUMBER.fullmatch(line) is not None for line in joined) < 9 * len(joined):
        return False
    fractions = [row[1].lower() for row in table.rows]
    if table.header or any(not part or re.match(r"0\d|\d+e", part) for part in fractions):
        return True
    # Decimals are either padded to one length or have no trailing zeros; and a counter is no whole part.
    is_counted = [row[0] for row in table.rows] in ([str(n + first) for n in range(len(table))] for first in (0, 1))
    if is_counted or (len(set(map(len, fractions))) > 1 and any(re.fullmatch(r"\d+0", part) for part in fractions)):
        return False
    raise InputError(
        f"{table.name}, line {table.lines[0]}: {joined[0]!r} is ambiguous: it could be one number with a decimal comma "
        "or two whole numbers. Add a header line with one name, such as value, or with two, such as first,second."
    )

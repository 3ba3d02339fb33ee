"""Rows of named cells, from a spreadsheet, delimited text, JSON or a plain list."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from explorer.datasets.workbook import read_sheets
from explorer.errors import UserError

_SEPARATORS = "\t,;|"
_HEADER_SEARCH_ROWS = 20

# How many of a row's cells name a known column; 0 unless one of them names the prompts.
HeaderScorer = Callable[[list[str]], int]


@dataclass(frozen=True)
class TableRow:
    location: str
    cells: dict[str, Any] = field(default_factory=dict)
    problem: str = ""


def read_sheet_rows(data: bytes, score: HeaderScorer, notes: list[str]) -> Iterator[TableRow]:
    """Yield the rows of the first visible sheet with a header, and a bad row for each later one."""
    first_row: list[str] = []
    table_name, sheet_count = None, 0
    try:
        for name, cells in read_sheets(data):
            sheet_count += 1
            grid = [list(map(cell_to_text, row)) for row in cells]
            first_row = first_row or next(filter(any, grid), [])
            scores = list(map(score, grid[:_HEADER_SEARCH_ROWS]))
            if not any(scores):
                continue
            index = scores.index(max(scores))
            rows = _build_rows(grid[index], enumerate(grid[index + 1 :], index + 2), "row")
            if table_name is None:
                table_name = name
                yield from rows
            elif next(rows, None):
                problem = f"only '{table_name}' is read. Move these rows there, or hide this sheet."
                yield TableRow(f"sheet '{name}'", problem=problem)
    except UserError as error:
        if table_name is None:
            raise
        yield TableRow(f"visible sheet {sheet_count + 1}", problem=str(error))
    if table_name is None:
        raise make_header_error(first_row)
    if sheet_count > 1:
        notes.append(f"Of {sheet_count} sheets, only '{table_name}' is read.")


def read_text_rows(text: str, score: HeaderScorer, may_be_list: bool) -> Iterator[TableRow]:
    """Infer the separator from the header. With no header, each line may be a prompt."""
    lines = text.split("\n")
    headers = [
        (score(cells), index, separator, cells)
        for index, line in enumerate(lines[:_HEADER_SEARCH_ROWS])
        for separator in _SEPARATORS
        for cells in [_parse_record([line[:100_000]], separator, True, strict=False)[0]]
    ]
    nonblank = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not nonblank:
        return iter(())
    best_score, index, separator, header = max(headers, key=lambda candidate: candidate[0])
    # Further down a list, one known word is a prompt like any other.
    if best_score > (may_be_list and index >= nonblank[0][0] and "\t" not in lines[index]):
        if len(header) == 1:  # so commas are text
            separator = "\t"
        spaced = f"{separator} " in lines[index]
        return _build_rows(header, _iter_records(lines, index + 1, separator, len(header), spaced), "line")
    if may_be_list and sum("\t" in line.strip() for _, line in nonblank) <= len(nonblank) / 2:
        return (TableRow(f"line {number}", {"": line}) for number, line in nonblank)
    raise make_header_error(re.split(f"[{_SEPARATORS}]", nonblank[0][1]))


def read_json_rows(values: Iterable[tuple[int, Any]], score: HeaderScorer) -> Iterator[TableRow]:
    for line, value in values:
        rows = _extract_rows(value, score)
        if rows and all(isinstance(row, list) for row in rows):
            header, *grid = (list(map(cell_to_text, row)) for row in rows)
            if not score(header):
                raise make_header_error(header)
            yield from _build_rows(header, enumerate(grid, 2), "row")
            continue
        for number, row in enumerate(rows, 1):
            location = f"line {line}" if len(rows) == 1 else f"row {number}"
            if isinstance(row, UserError):
                yield TableRow(location, problem=str(row))
            else:
                yield TableRow(location, dict(flatten_object(row)) if isinstance(row, dict) else {"": row})


def cell_to_text(cell: Any) -> str:
    """Return `cell` as text, dropping the ".0" that spreadsheets add to integers."""
    if isinstance(cell, list | dict):
        raise UserError(f"{cell!r:.40} stands where text should.")
    is_integral = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None else str(int(cell) if is_integral else cell)


def make_header_error(cells: list[str]) -> UserError:
    names = ", ".join(filter(None, map(str.strip, cells)))
    return UserError(
        f"no header row names a `prompt` or `text` column; the first row has: {names:.200}. "
        "Add a header, or name the column with --column prompt=NAME."
    )


def _build_rows(header: list[str], grid: Iterable[tuple[int, list[str]]], unit: str) -> Iterator[TableRow]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    # A repeated name gets a mark, so that both cells stay and a known column can be refused.
    keys: dict[str, None] = {}
    for index, name in enumerate(names, 1):
        keys[f"{name} #{index}" if name in keys and name else name or f"column {index}"] = None
    for number, cells in grid:
        stripped = [cell.strip() for cell in cells]
        if any(stripped[len(header) :]):
            problem = "it has more cells than the header. Quote text that holds the separator."
            yield TableRow(f"{unit} {number}", problem=problem)
        elif any(stripped) and stripped[: len(names)] != names:
            yield TableRow(f"{unit} {number}", dict(zip(keys, cells + [""] * len(keys), strict=False)))


def _parse_record(lines: Iterable[str], separator: str, spaced: bool, strict: bool = True) -> tuple[list[str], int]:
    """Return the first CSV record in `lines`, and the number of lines that it spans."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)
    return next(reader, []), reader.line_num


def _iter_records(
    lines: list[str], index: int, separator: str, width: int, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells). A malformed quote is literal text and merges no rows."""
    delimiter = re.escape(separator)
    padded, trailing = re.compile(f'(^|{delimiter}) +"'), re.compile(f'" +(?={delimiter}|$)')
    while index < len(lines):
        line = lines[index]
        skip = spaced or bool(padded.search(line))
        try:
            cells, line_count = _parse_record((lines[n] + "\n" for n in range(index, len(lines))), separator, skip)
            spanned = lines[index : index + line_count]
            merges = separator == "\t" and all(s.count("\t") >= width - 1 > 0 for s in spanned)
            if line_count > 1 and merges:
                raise csv.Error
        except csv.Error:
            try:
                cells, line_count = _parse_record([trailing.sub('"', line)], separator, skip)
            except csv.Error:
                cells, line_count = line.split(separator), 1
        yield index + 1, cells
        index += line_count


def _extract_rows(value: Any, score: HeaderScorer) -> list[Any]:
    """Return the rows of a list, of a list under a key, or of a column-oriented object."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    if len(lists) == 1 and (score(list(lists)) or not score([key for key, _ in flatten_object(value)])):
        return next(iter(lists.values()))
    columns = [
        list(item.values()) if isinstance(item, dict) and all(map(str.isdigit, item)) else item
        for item in value.values()
    ]
    if all(isinstance(item, list) for item in columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def flatten_object(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

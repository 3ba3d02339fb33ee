"""The visible sheets of a workbook as text, read in a subprocess with a memory limit.

calamine allocates a sheet's whole bounding box before it reports the size, and aborts the process
if that allocation fails. One cell at XFD5000 takes 2.6 GB.
"""

import io
import json
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from explorer.errors import UserError

MAX_CELLS = 5_000_000

_MAX_MEMORY_BYTES = 2**29
_MAX_OUTPUT_BYTES = 2**26
_OVER_LIMIT = (
    f"it is over the limit of {MAX_CELLS:,} cells, counted from A1 to each sheet's last cell, "
    "or of 64 MB of text. Delete stray cells, or split it."
)

Sheet = tuple[str, list[list[Any]]]  # its name and its rows


def read_sheets(data: bytes) -> Iterator[Sheet]:
    """Yield the visible sheets in order. Raise `UserError` at the first that cannot be read."""
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=data,
        capture_output=True,
        cwd=Path(__file__).parents[2],  # `-m` imports from the working directory
        check=False,
    )
    for line in process.stdout.splitlines():
        name, rows = json.loads(line)
        yield name, rows
    if process.returncode == -signal.SIGABRT:
        raise UserError(_OVER_LIMIT)
    if process.returncode:
        stderr_lines = process.stderr.decode(errors="replace").splitlines()
        raise UserError(stderr_lines[-1] if stderr_lines else _OVER_LIMIT)


def _parse_sheets(data: bytes) -> Iterator[Sheet]:
    import python_calamine as calamine

    book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
    cell_count = 0
    for metadata in book.sheets_metadata:
        if metadata.visible != calamine.SheetVisibleEnum.Visible:
            continue
        try:
            sheet = book.get_sheet_by_name(metadata.name, load_merged_cells=True)
            merged_ranges = sheet.merged_cell_ranges
        except calamine.MergedCellsNotSupported:  # ODS
            sheet = book.get_sheet_by_name(metadata.name, load_merged_cells=False)
            merged_ranges = []
        cell_count += (sheet.total_height + 1) * (sheet.total_width + 1)
        if cell_count > MAX_CELLS:
            raise MemoryError
        rows: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        for (top, left), (bottom, _) in merged_ranges:
            for row in rows[top + 1 : bottom + 1]:  # one label beside several rows
                row[left : left + 1] = rows[top][left : left + 1]
        yield sheet.name, rows


def _encode_cell(cell: Any) -> str:
    """Return the text of a date, a time or a `CellError` such as #N/A."""
    return str(getattr(cell, "value", cell))


def main() -> None:
    """Read a workbook from stdin, and write one JSON line for each sheet to stdout."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS does not enforce this limit
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if not 0 <= hard_limit < _MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, hard_limit))
    output_size = 0
    try:
        for sheet in _parse_sheets(sys.stdin.buffer.read()):
            line = json.dumps(sheet, default=_encode_cell)
            output_size += len(line)
            if output_size > _MAX_OUTPUT_BYTES:
                raise MemoryError
            print(line, flush=True)
    except MemoryError:
        sys.exit(_OVER_LIMIT)
    except BaseException as error:  # a Rust panic is no `Exception`
        if "Cell limit exceeded" in str(error):  # calamine's own limit, of 100 million
            sys.exit(_OVER_LIMIT)
        sys.exit(f"it cannot be read as a spreadsheet: {error}. Save it again.")


if __name__ == "__main__":
    main()

"""The JSON values of a log, whether it is a file or already parsed."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from explorer.datasets.traces import inspect_log
from explorer.json_stream import JsonRecord, iter_json_records

LogSource = Path | Sequence[dict[str, Any]] | dict[str, Any]


def iter_log_records(source: LogSource, offset: int = 0, line: int = 1) -> Iterator[JsonRecord]:
    """Yield the values of `source`; for a file, from byte `offset`, which is on `line`."""
    if isinstance(source, Path) and source.suffix.lower() == inspect_log.ARCHIVE_SUFFIX:
        logs = () if offset else inspect_log.iter_archive_logs(source)  # an archive is not appended to
        return (JsonRecord(log, number, 1, 1) for number, log in enumerate(logs, 1))
    if isinstance(source, Path):
        return iter_json_records(source, offset, line)
    return iter([JsonRecord(source if isinstance(source, dict) else list(source), 1, 0, 1)])

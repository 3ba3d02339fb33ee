"""Incremental reading of a log that is still being written."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from explorer.datasets.calls.reader import LogPosition, iter_calls
from explorer.datasets.logs.shapes import is_exchange
from explorer.errors import UserError
from explorer.json_stream import iter_json_records
from explorer.paths import expand_user
from explorer.recording.summaries import CallSummarizer, CallSummary

_BATCH_SECONDS = 0.1
_TAIL_BYTES = 256


def is_call_log(path: Path) -> bool:
    """Return whether `path` is a regular file with one call on each line, as `record` writes.

    An empty file counts, since `record` creates one. A `.json` file with one value is a transcript.
    """
    path = expand_user(path)
    with suppress(OSError, UserError):
        if not path.is_file():  # a pipe can be read only once
            return False
        size = path.stat().st_size
        if (first := next(iter_json_records(path), None)) is None:
            return not size and path.suffix != ".json"
        is_line = first.end_line - first.line <= 1
        return is_line and is_exchange(first.value) and (path.suffix != ".json" or first.end_offset < size)
    return False


@dataclass(frozen=True)
class LogUpdate:
    calls: tuple[CallSummary, ...] = ()  # those after the previous update's
    is_restart: bool = False  # the file was replaced or truncated, so the earlier calls are gone
    has_more: bool = False
    problem: str = ""


class LogFollower:
    def __init__(self, path: Path) -> None:
        self.path = expand_user(path)
        self._position, self._summarizer = LogPosition(), CallSummarizer()
        self._tail = b""  # the bytes before the position, which identify a rewritten file
        self._inode: int | None = None
        self._read_version: object = None  # the file's size and time when it was last read to its end
        self._problem = ""

    def read_update(self) -> LogUpdate:
        """Return the next batch of calls. A batch takes about 0.1 s, so a large log appears gradually."""
        try:
            status = self.path.stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if version == self._read_version:
                return LogUpdate(problem=self._problem)
            is_restart = status.st_ino != self._inode or self._read_tail(self._position) != self._tail
            if is_restart:
                self._position, self._summarizer, self._inode = LogPosition(), CallSummarizer(), status.st_ino
            calls, has_more = self._read_batch()
            self._tail, self._read_version = self._read_tail(self._position), None if has_more else version
        except OSError as error:
            self._inode = self._read_version = None
            return LogUpdate(problem=f"Cannot read {self.path}: {error.strerror}.")
        return LogUpdate(tuple(calls), is_restart, has_more, self._problem)

    def _read_batch(self) -> tuple[list[CallSummary], bool]:
        calls, deadline, self._problem = [], time.monotonic() + _BATCH_SECONDS, ""
        try:
            for call in iter_calls(self.path, self._position):
                calls.append(self._summarizer.summarize_call(call))
                self._position = call.end
                if call.number == call.end.call_count and time.monotonic() > deadline:
                    return calls, True
        except UserError as error:
            self._problem = f"{self.path}: {error}"
        return calls, False

    def _read_tail(self, position: LogPosition) -> bytes:
        with self.path.open("rb") as file:
            return file.read(position.offset - file.seek(max(0, position.offset - _TAIL_BYTES)))

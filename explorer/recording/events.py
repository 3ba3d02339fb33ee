"""An incremental parser of server-sent events."""

from codecs import BOM_UTF8
from collections.abc import Iterator


class EventParser:
    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._name = b""
        self._data_lines: list[bytes] = []
        self._ends_in_carriage_return = False

    def parse_chunk(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield (name, data) for each event that `chunk` completes."""
        if not chunk:
            return
        if self._ends_in_carriage_return:  # a CRLF may be split between chunks
            chunk = chunk.removeprefix(b"\n")
        self._ends_in_carriage_return = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            self._partial_line += piece
            if piece.endswith((b"\r", b"\n")):
                line, self._partial_line = bytes(self._partial_line), bytearray()
                yield from self._parse_line(line.rstrip(b"\r\n").removeprefix(BOM_UTF8))

    def flush_event(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the last event, if the stream ended without the blank line after it."""
        return self.parse_chunk(b"\r\r")

    def _parse_line(self, line: bytes) -> Iterator[tuple[bytes, bytes]]:
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data_lines.append(value.removeprefix(b" "))
        elif field == b"event":
            self._name = value.strip()
        elif not line:
            if data := b"\n".join(self._data_lines):
                yield self._name, data
            self._name, self._data_lines = b"", []

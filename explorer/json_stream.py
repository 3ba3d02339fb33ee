"""Streaming of the values in a JSON or JSON Lines file, in memory proportional to the longest."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from explorer.errors import UserError
from explorer.files import decode_text, iter_json_values, strip_code_fence
from explorer.paths import expand_user

MAX_VALUE_BYTES = 256 * 2**20  # of one line, or of a document that spans several

# A number that is cut short, or the zeros of a block that was never written.
_TORN_ENDINGS = (b"-", b"+", b".", b"e", b"E", b"\0")


class TornLineError(UserError):
    """The last line is unterminated and truncated: its writer was killed, or is still writing."""


@dataclass(frozen=True)
class JsonRecord:
    value: Any  # a `UserError` for an invalid line
    line: int  # 1-based, at which the value starts
    # The byte offset after the value's line, or after the document that contains the value.
    end_offset: int
    end_line: int  # the number of the line at `end_offset`


def iter_json_records(path: Path, offset: int = 0, line: int = 1) -> Iterator[JsonRecord]:
    """Yield the values of `path` from byte `offset`, which is on line number `line`.

    A file that is not UTF-8 with a value on each line is read as one document.
    """
    try:
        with expand_user(path).open("rb") as file:
            if offset:
                file.seek(offset)
            yield from _iter_lines(file, offset, line)
    except OSError as error:
        raise UserError(f"it cannot be read: {error.strerror}. Check the path.") from error


def _iter_lines(file: io.BufferedReader, offset: int, line: int) -> Iterator[JsonRecord]:
    has_values = offset > 0
    while data := file.readline(MAX_VALUE_BYTES + 1):
        if len(data) > MAX_VALUE_BYTES:
            raise UserError(f"line {line} is over the limit of {MAX_VALUE_BYTES >> 20} MB. Split or shorten it.")
        is_wide = offset == 0 and not json.detect_encoding(data + file.peek(4)).startswith("utf-8")
        values = None if is_wide else _parse_line(data.removeprefix(codecs.BOM_UTF8), line, has_values, file)
        if values is None:
            yield from _iter_document(data, file, offset, line)
            return
        offset, end_line = offset + len(data), line + data.endswith(b"\n")
        for value in values:
            yield JsonRecord(value, line, offset, end_line)
        line, has_values = end_line, has_values or bool(values)


def _parse_line(data: bytes, line: int, has_values: bool, file: io.BufferedReader) -> list[Any] | None:
    """Return the values on one line, or None if the line may be part of a longer value."""
    try:
        return [msgspec.json.decode(data)]
    except (ValueError, RecursionError) as error:
        stripped = data.strip()
        is_truncated = "truncated" in str(error) or (stripped.startswith(b"{") and data.endswith(_TORN_ENDINGS))
    if b"\r" in stripped:  # the file's line separator
        return None
    if stripped and is_truncated and not data.endswith(b"\n"):
        return [TornLineError("it is not valid JSON: it ends before its value does.")]
    try:
        values = [value for _, value in iter_json_values(decode_text(data, "utf-8", line), line)]
    except UserError as error:
        values = [error]
    if not any(isinstance(value, UserError) for value in values):
        return values
    may_be_record = not stripped.startswith(b"[") if has_values else stripped.startswith(b"{")
    return values if may_be_record and file.peek(1)[:1] in (b"{", b"") else None


def _iter_document(head: bytes, file: io.BufferedReader, offset: int, line: int) -> Iterator[JsonRecord]:
    data = head + file.read(MAX_VALUE_BYTES + 1 - len(head))
    if len(data) > MAX_VALUE_BYTES:
        raise UserError(
            f"it is over the limit of {MAX_VALUE_BYTES >> 20} MB for a JSON document. "
            "Split it, or save it as JSON Lines in UTF-8."
        )
    text = decode_text(data, None, line)
    end_offset, end_line = offset + len(data), line + text.count("\n")
    for number, value in iter_json_values(strip_code_fence(text), line):
        yield JsonRecord(value, number, end_offset, end_line)

"""The conversations of a prompt file, in which a data set's rows are independent questions.

`logs.conversations` merges a request into the earlier one whose history it extends. That is right
for a log of API requests, and would lose a row of a data set.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from explorer.datasets.columns import LABEL_FIELDS, ColumnMapper
from explorer.datasets.logs.conversation import LoggedConversation
from explorer.datasets.logs.parser import parse_conversations
from explorer.datasets.logs.shapes import is_log
from explorer.datasets.messages import is_message
from explorer.datasets.objects import normalize_fields
from explorer.errors import UserError

Entry = tuple[int, Any]  # a JSON value and its line number

_API_KEYS = {"model", "previous_response_id", "custom_id"}


def read_conversations(entries: Iterable[Entry], columns: ColumnMapper) -> Iterator[LoggedConversation]:
    """Yield one conversation for each row, unless `entries` are an API log without labels."""
    rows = [(line, row) for line, value in entries for row in _unpack_rows(value)]
    objects = [row for _, row in rows if isinstance(row, dict)]
    has_labels = any(columns.get_field(key) in LABEL_FIELDS for row in objects for key in row)
    if not has_labels and any(normalize_fields(row).keys() & _API_KEYS or not _is_row(row) for row in objects):
        yield from parse_conversations(rows)
        return
    for segment in _split_at_rows(rows):
        try:
            logs = parse_conversations(segment)
        except UserError as error:
            logs = [LoggedConversation(problem=f"line {segment[0][0]}: {error}")]
        if isinstance(row := segment[0][1], dict):  # labels may stand beside an envelope
            labels = {key: row[key] for key in row if columns.get_field(key) in LABEL_FIELDS}
            names = normalize_fields(labels).keys() | labels.keys()
            logs[0].labels = {k: v for k, v in logs[0].labels.items() if k not in names} | labels
        yield from logs


def _unpack_rows(value: Any) -> list[Any]:
    """Return the rows of a JSON array or of a `data` array, or else `value` as the only row."""
    rows = value.get("data") if isinstance(value, dict) else value
    return rows if isinstance(rows, list) and rows and not is_message(rows[0]) else [value]


def _is_row(value: Any) -> bool:
    """Return whether `value` holds a whole history, unlike a message or a response."""
    if not isinstance(value, dict):
        return isinstance(value, UserError) or is_log(value)
    entry = {key: item for key, item in normalize_fields(value).items() if key != "output"}
    if is_message(value) or "previous_response_id" in entry:
        return False
    return is_log(entry) or bool(entry.keys() & {"prompt", "input", "messages"})


def _split_at_rows(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield each row with the messages or responses that follow it."""
    segment: list[Entry] = []
    has_row = False
    for entry in entries:
        if _is_row(entry[1]):
            if has_row:
                yield segment
                segment = []
            has_row = True
        segment.append(entry)
    yield segment

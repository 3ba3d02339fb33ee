"""OpenTelemetry's OTLP JSON, of which the spans and log records of model calls are read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from explorer.datasets.objects import normalize_fields
from explorer.datasets.traces import genai, openinference
from explorer.datasets.traces.attributes import INCOMPLETE_SPAN
from explorer.datasets.traces.record import JsonObject, TraceRecord, convert_or_refuse
from explorer.errors import UserError

NAME = "OTLP"

_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_ERROR_CODES = (2, "STATUS_CODE_ERROR")
_SIGNALS = {"resource_spans": ("scope_spans", "spans"), "resource_logs": ("scope_logs", "log_records")}


def matches_format(entry: JsonObject) -> bool:
    return bool(entry.keys() & _SIGNALS.keys())


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    records = []
    for span in _iter_spans(entry):
        attributes = _decode_attributes(span.get("attributes", []))
        for event in span.get("events", ()):
            if event.get("name") == _DETAILS_EVENT:
                attributes |= _decode_attributes(event.get("attributes", []))
        if openinference.is_model_call(attributes) or genai.is_model_call(attributes):
            record = convert_or_refuse("OpenTelemetry", _convert_span, span, attributes)
            start_time = span.get("start_time_unix_nano") or span.get("time_unix_nano") or 0
            records.append(replace(record, start_time=str(start_time).zfill(20)))
    yield from sorted(records, key=lambda record: record.start_time)


def _iter_spans(entry: JsonObject) -> Iterator[JsonObject]:
    for key, (scopes_key, items_key) in _SIGNALS.items():
        for resource in entry.get(key, ()):
            for scope in normalize_fields(resource).get(scopes_key, ()):
                yield from map(normalize_fields, normalize_fields(scope).get(items_key, ()))


def _convert_span(span: JsonObject, attributes: JsonObject) -> TraceRecord:
    is_complete = not span.get("dropped_attributes_count")
    if openinference.is_model_call(attributes) and "gen_ai.input.messages" not in attributes:
        record = openinference.convert_span(attributes, is_complete=is_complete)
    elif is_complete:
        record = genai.convert_span(attributes)
    else:
        raise UserError(INCOMPLETE_SPAN)
    status = span.get("status", {})
    if status.get("code") in _ERROR_CODES:
        return replace(record, error=status.get("message") or record.error or "error")
    return record


def _decode_attributes(pairs: list[JsonObject]) -> JsonObject:
    return {str(pair["key"]): _decode_value(pair.get("value") or {}) for pair in pairs}


def _decode_value(value: JsonObject) -> Any:
    match normalize_fields(value):
        case {"array_value": array}:
            return list(map(_decode_value, array.get("values", ())))
        case {"kvlist_value": pairs}:
            return _decode_attributes(pairs.get("values", ()))
        case {"int_value": number}:  # a string, since it may have 64 bits
            return int(number)
        case other:
            return next(iter(other.values()), None)

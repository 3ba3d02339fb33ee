"""LangSmith's runs, alone or nested under `child_runs`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from explorer.datasets.objects import get_first_value, normalize_fields, read_prompt_token_count
from explorer.datasets.request_settings import select_settings
from explorer.datasets.traces import spans
from explorer.datasets.traces.record import JsonObject, TraceRecord, convert_or_refuse, decode_json
from explorer.errors import UserError

NAME = "LangSmith"


def matches_format(entry: JsonObject) -> bool:
    return "run_type" in entry and (spans.is_span(entry) or "child_runs" in entry)


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    problem = spans.describe_other_span(entry)
    if not problem:
        yield replace(_convert_run(entry), is_strict=False)
    elif entry.get("child_runs"):
        yield from sorted(map(_convert_run, _iter_model_runs(entry)), key=lambda record: record.start_time)
    else:
        yield TraceRecord(problem=problem, is_model_call=False)


def _iter_model_runs(parent: JsonObject) -> Iterator[JsonObject]:
    for run in map(normalize_fields, parent.get("child_runs", ())):
        yield from _iter_model_runs(run) if spans.describe_other_span(run) else [run]


def _convert_run(run: JsonObject) -> TraceRecord:
    record = convert_or_refuse(NAME, _convert_model_run, run)
    start_time, error = (str(run.get(key, "")) for key in ("start_time", "error"))
    return replace(record, labels=spans.get_labels(run), start_time=start_time, error=error)


def _convert_model_run(run: JsonObject) -> TraceRecord:
    extra = decode_json(run.get("extra")) or {}
    parameters, metadata = extra.get("invocation_params") or {}, extra.get("metadata") or {}
    model = parameters.get("model") or parameters.get("model_name") or metadata.get("ls_model_name")
    request = select_settings(parameters) | {"model": model, "tools": parameters.get("tools") or None}
    request |= spans.to_request(spans.decode_payload(get_first_value(run, ("inputs", "input"))))
    request["messages"] = _unwrap_batch(request.get("messages"))
    output = get_first_value(run, ("outputs", "output"))
    output = decoded if isinstance(decoded := decode_json(output), dict) else spans.decode_payload(output)
    count = read_prompt_token_count(metadata) or read_prompt_token_count({"usage": run})
    if isinstance(output, dict) and "generations" in output:
        generation = _unwrap_batch(output["generations"])[0]
        output = [generation["message"]] if generation.get("message") else generation["text"]
    return TraceRecord(request, output or None, prompt_token_counts=(count,))


def _unwrap_batch(items: Any) -> Any:
    """LangChain logs a list for each prompt of a batch."""
    if not (isinstance(items, list) and items and isinstance(items[0], list)):
        return items
    if len(items) > 1:
        raise UserError(f"a model call in the trace holds a batch of {len(items)} prompts. Log one in each run.")
    return items[0]

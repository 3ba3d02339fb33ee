"""Inspect's logs: one episode for each sample, with tools and usage from its model events."""

import json
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from explorer import json_stream
from explorer.datasets.objects import parse_token_count
from explorer.datasets.traces.record import (
    JsonObject,
    TraceRecord,
    build_call,
    build_message,
    build_result,
    convert_or_refuse,
    make_part_error,
)
from explorer.errors import UserError
from explorer.files import decode_text, iter_json_values
from explorer.paths import expand_user

NAME = "Inspect"
ARCHIVE_SUFFIX = ".eval"
MAX_ARCHIVE_BYTES = 2**30  # of all samples, decompressed

_MAX_INPUT_MESSAGES = 10_000  # over the limit of a conversation, so that a longer input is refused
_ATTACHMENT = re.compile(r"(?:attachment|tc)://(\w+)")
_SAMPLE_NAME = re.compile(r"samples/(.*)_epoch_(\d{1,9})\.json", re.DOTALL)
_USAGE_KEYS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")


def matches_format(entry: JsonObject) -> bool:
    return isinstance(entry.get("eval"), dict) and bool(entry.keys() & {"samples", "plan"})


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    for sample in entry.get("samples") or ():
        events = _match_events(sample)
        is_linear = all(len(_get_input(sample, event)) == index for index, event in events.items())
        if is_linear and len({json.dumps(event.get("tools")) for event in events.values()}) <= 1:
            yield convert_or_refuse(NAME, _convert_episode, sample, events, entry["eval"])
        else:  # the history was trimmed or the tools changed, so only the events hold the prompts
            yield from (convert_or_refuse(NAME, _convert_call, sample, event) for event in events.values())


def iter_archive_logs(path: Path) -> Iterator[JsonObject]:
    """Yield each sample of an .eval archive as a log of its own, in the order of a .json log."""
    try:
        with zipfile.ZipFile(expand_user(path)) as archive:
            members = {member.filename: member for member in archive.infolist()}  # a rewritten one is last
            header = members.get("header.json") or members.get("_journal/start.json")
            if header is None:
                raise UserError("it is not an Inspect log: it has no header.json.")
            matches = sorted(filter(None, map(_SAMPLE_NAME.fullmatch, members)), key=_get_sample_order)
            samples = [members[match[0]] for match in matches]
            sizes = [member.file_size for member in (header, *samples)]
            if sum(sizes) > MAX_ARCHIVE_BYTES or max(sizes) > json_stream.MAX_VALUE_BYTES:
                raise UserError(
                    f"it is over the limit of {MAX_ARCHIVE_BYTES >> 20:,} MB, or {json_stream.MAX_VALUE_BYTES >> 20} "
                    "MB for a sample, when decompressed. Write a log with fewer samples."
                )
            spec = _read_member(archive, header).get("eval") or {}
            for member in samples:
                yield {"eval": spec, "samples": [_read_member(archive, member)]}
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"it cannot be read: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # each decompressor has an error type of its own
        raise UserError(f"it is not an intact .eval archive: {error!s:.80}.") from error


def _get_sample_order(match: re.Match[str]) -> tuple[int, str]:
    return int(match[2]), match[1].zfill(20) if match[1].isdigit() else match[1]


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> JsonObject:
    with archive.open(member) as file:
        values = [value for _, value in iter_json_values(decode_text(file.read(member.file_size)))]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise UserError(f"its member {member.filename!r:.80} is not a JSON object.")
    return values[0]


def _match_events(sample: JsonObject) -> dict[int, JsonObject]:
    """Return the model event of each reply by message index, which excludes a scorer's events."""
    replies = {index: message for index, message in enumerate(sample["messages"]) if message["role"] == "assistant"}
    indices = {message.get("id"): index for index, message in replies.items()}
    events: dict[int, JsonObject] = {}
    for event in sample.get("events") or (sample.get("transcript") or {}).get("events") or ():
        if event.get("event") == "model" and not event.get("error") and event["output"].get("choices"):
            output = event["output"]["choices"][0]["message"]
            if output.get("id") and output["id"] in indices:
                events[indices[output["id"]]] = event
            # Earlier releases have no ids, and a bridged agent resends replies under new ones.
            elif reply := replies.get(index := len(_get_input(sample, event))):
                contents = _resolve_attachments([output["content"], reply["content"]], sample)
                if contents[0] == contents[1]:
                    events.setdefault(index, event)
    return dict(sorted(events.items()))


def _get_input(sample: JsonObject, event: JsonObject) -> list[JsonObject]:
    if not event.get("input_refs"):
        return event["input"]
    pool = sample.get("message_pool") or sample["events_data"]["messages"]
    return list(
        islice(chain.from_iterable(pool[start:stop] for start, stop in event["input_refs"]), _MAX_INPUT_MESSAGES)
    )


def _convert_episode(sample: JsonObject, events: dict[int, JsonObject], spec: JsonObject) -> TraceRecord:
    messages = sample["messages"]
    if not messages:
        raise UserError(f"sample {sample.get('id')!r:.40} has no messages.")
    reply_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return TraceRecord(
        _build_request(sample, messages, next(iter(events.values()), spec)),
        labels=_get_labels(sample),
        is_episode=True,
        prompt_token_counts=tuple(_count_prompt_tokens(events.get(index)) for index in reversed(reply_indices)),
        is_strict=not events,
    )


def _convert_call(sample: JsonObject, event: JsonObject) -> TraceRecord:
    request = _build_request(sample, _get_input(sample, event), event)
    reply = _convert_message(_resolve_attachments(event["output"]["choices"][0]["message"], sample))
    counts = (_count_prompt_tokens(event),)
    return TraceRecord(request, [reply], _get_labels(sample), prompt_token_counts=counts, is_strict=False)


def _build_request(sample: JsonObject, messages: list[JsonObject], event: JsonObject) -> JsonObject:
    tools = [
        {"type": "function", "function": {key: tool[key] for key in ("name", "description", "parameters")}}
        for tool in _resolve_attachments(event.get("tools") or [], sample)
    ]
    config = event.get("config") or {}
    settings = {key: config.get(key) for key in ("temperature", "top_p", "top_k", "reasoning_effort", "extra_body")}
    return settings | {
        "model": str(event.get("model", "")).partition("/")[2],  # after the provider
        "messages": [_convert_message(_resolve_attachments(message, sample)) for message in messages],
        "tools": tools or None,
    }


def _get_labels(sample: JsonObject) -> JsonObject:
    return {f"sample_{key}": sample[key] for key in ("id", "epoch", "target") if key in sample}


def _count_prompt_tokens(event: JsonObject | None) -> int | None:
    usage = (event and event["output"].get("usage")) or {}
    return sum(parse_token_count(usage.get(key)) or 0 for key in _USAGE_KEYS) or None


def _resolve_attachments(value: Any, sample: JsonObject) -> Any:
    if isinstance(value, dict):
        return {key: _resolve_attachments(item, sample) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_attachments(item, sample) for item in value]
    if isinstance(value, str) and (match := _ATTACHMENT.fullmatch(value)):
        return (sample.get("attachments") or sample["transcript"]["content"])[match[1]]
    return value


def _convert_message(message: JsonObject) -> JsonObject:
    content = message["content"]
    texts, thoughts = [], [message.get("reasoning") or ""]
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            texts.append(part["text"])
        elif part["type"] == "reasoning" and not part.get("redacted"):
            thoughts.append(part["reasoning"])
        elif part["type"] == "reasoning" and part.get("summary"):
            thoughts.append(part["summary"])
        else:
            raise make_part_error("redacted reasoning" if part["type"] == "reasoning" else part["type"])
    if message["role"] == "tool":
        error = message.get("error")
        return build_result(message.get("tool_call_id"), f"Error: {error['message']}" if error else "\n".join(texts))
    calls = [build_call(call["id"], call["function"], call["arguments"]) for call in message.get("tool_calls") or ()]
    return build_message(message["role"], texts, thoughts, calls)

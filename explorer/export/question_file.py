"""Append the current call to a file of questions for `check`, with what was expected."""

import json
import os
from pathlib import Path
from typing import Any

from explorer.agent.expected_calls import format_call, get_arguments
from explorer.agent.labels import get_call_expectation, get_expected_option
from explorer.core.checks import Variant
from explorer.core.conversation import Conversation
from explorer.core.scenario import Prompt
from explorer.datasets.logs.shapes import is_log
from explorer.datasets.prompts import PromptSet
from explorer.errors import Advice, UserError, prefix_errors
from explorer.experiments.check.questions import validate_labels
from explorer.json_stream import iter_json_records
from explorer.workspace.snapshot import Snapshot

_SUFFIXES = (".jsonl", ".ndjson")


def format_written_calls(snapshot: Snapshot) -> str:
    """Return the current reply's native calls as a label, or else the option that it takes."""
    index, messages = _find_reply_index(snapshot), snapshot.conversation.messages
    calls = (call for message in messages[index : index + 1] for call in message.tool_calls)
    taken = snapshot.decision and (snapshot.decision.suboption or snapshot.decision.taken)
    return ", ".join(format_call(call.name, get_arguments(call)) for call in calls) or taken or ""


def build_question_row(snapshot: Snapshot, expected: str) -> dict[str, Any]:
    """Return the request for the current reply, labelled. Raise `UserError` for an invalid label."""
    from explorer.agent.templates.verbatim import build_request, expire_reasoning  # the app starts without Jinja

    scenario, expected = snapshot.conversation.scenario, expected.strip()
    if not expected:
        raise UserError("Give the expected call or option.")
    messages = tuple(expire_reasoning(snapshot.conversation.messages[: _find_reply_index(snapshot)]))
    prompt = Prompt(Conversation(scenario, messages).question, scenario, messages=messages, expected=expected)
    labels: dict[str, Any] = {"expected": expected}
    pair = snapshot.current.options or snapshot.conversation.options
    if pair and not (get_expected_option(prompt) or get_call_expectation(prompt)):
        prompt, labels["options"] = prompt.replace_fields(options=pair), list(pair)
    validate_labels(PromptSet(()), [prompt], [Variant("this agent", scenario, ())])
    return labels | build_request(Conversation(scenario, messages))


def append_question_row(row: dict[str, Any], path: Path) -> None:
    """Append `row` to the JSON Lines file `path`. A new file is readable only by its owner."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError("A question holds a whole conversation. Give a name that ends in .jsonl.")
    line = json.dumps(row, ensure_ascii=False) + "\n"
    try:
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if size := file.seek(0, os.SEEK_END):
                with prefix_errors(path):
                    _validate_existing_rows(path, row, os.pread(file.fileno(), 4, 0))
                line = "\n" * (os.pread(file.fileno(), 1, size - 1) != b"\n") + line
            file.write(line.encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def _validate_existing_rows(path: Path, row: dict[str, Any], first_bytes: bytes) -> None:
    if not json.detect_encoding(first_bytes).startswith("utf-8"):
        raise UserError("it is not UTF-8. Save it as UTF-8, or choose another name.")
    for index, record in enumerate(iter_json_records(path)):
        if index == 0 and not is_log(record.value):
            raise UserError("its rows are not conversations, and one file cannot hold both kinds. Choose another name.")
        if record.value == row:
            raise UserError(f"line {record.line} already has this question and label.")


def _find_reply_index(snapshot: Snapshot) -> int:
    """Return the index of the decision's reply or, with no decision, of the last reply."""
    conversation, decision = snapshot.conversation, snapshot.decision
    if conversation.scenario.style == "raw":
        raise UserError(f"Raw text has no messages to save. {Advice.SAVE_SESSION}")
    messages = conversation.messages
    if decision is None:
        indices = range(conversation.preamble_length, len(messages))
        return max((index for index in indices if messages[index].is_reply), default=len(messages))
    index = conversation.find_message_index(decision.thread, decision.position)
    if not messages[index].is_reply:
        raise UserError(f"This decision is not in a reply, so no question leads to it. {Advice.NEXT_DECISION}")
    return index

"""Message editing. Each edit creates a branch; branches linked by edits are variants."""

import json
import re

from explorer.agent.parsing.reasoning import DEFAULT_REASONING
from explorer.core.conversation import Conversation
from explorer.core.scenario import Message, ToolCall
from explorer.errors import UserError
from explorer.workspace import conversations
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_CALL = re.compile(r"\n?^<call> (\S+) (.*)$", re.MULTILINE)


def format_editable_text(message: Message) -> str:
    """Return `message` as text: its reasoning, its content and one line per tool call."""
    thought = DEFAULT_REASONING.wrap_reasoning(message.reasoning) if message.reasoning else ""
    calls = (f"<call> {c.name} {' '.join(c.arguments.splitlines())}" for c in message.tool_calls)
    return thought + "\n".join(filter(None, (message.content, *calls)))


def edit_message(snapshot: Snapshot, index: int, text: str) -> ActionResult:
    """Replace the text of message `index`, without regenerating the replies.

    Empty `text` deletes an example message.
    """
    old = snapshot.conversation
    if not 0 <= index < len(old.messages):
        raise UserError(f"There is no message {index}: they are 0 to {len(old.messages) - 1}.")
    if index == 0 and old.messages[0].role == "system":
        return conversations.edit_system_prompt(snapshot, text)
    if not text.strip() and index >= old.preamble_length:
        raise UserError("Only an example can be deleted. Give this message some text.")
    new = (_parse_edited_message(old.messages[index], text),) if text.strip() else ()
    messages = (*old.messages[:index], *new, *old.messages[index + 1 :])
    setup_count, scenario = old.preamble_length + len(new) - 1, old.scenario
    if old.messages[0].role == "text":
        messages = messages[:1]
    elif index < old.preamble_length:
        examples = (message.replace_fields(from_tool=False) for message in messages[:setup_count])
        scenario = scenario.replace_fields(examples=tuple(e for e in examples if e.role != "system"))
    edited = Conversation(scenario, messages, old.options, setup_count, skipped_reply_count=old.skipped_reply_count)
    caption = f"edit message {index}: {text.strip() or 'deleted'}"
    return conversations.compare_edit(snapshot, edited, caption, index)


def _parse_edited_message(message: Message, text: str) -> Message:
    reasoning, rest = DEFAULT_REASONING.split_reasoning(text) if message.reasoning else ("", text)
    if not message.tool_calls:
        return message.replace_fields(content=rest, reasoning=reasoning)
    matches = _CALL.findall(rest)
    if len(matches) != len(message.tool_calls):
        raise UserError("Each call has a result after it. Keep one <call> line for each.")
    calls = []
    for (name, arguments), old in zip(matches, message.tool_calls, strict=True):
        try:
            json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The arguments of {name} are not valid JSON: {error}.") from error
        calls.append(ToolCall(name, arguments, old.id))
    return message.replace_fields(content=_CALL.sub("", rest), reasoning=reasoning, tool_calls=tuple(calls))

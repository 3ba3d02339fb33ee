"""Save the current conversation as a scenario or transcript that loads identically, or as a diff."""

import difflib
import json
from pathlib import Path

import msgspec

from explorer.agent.parsing.segments import get_decision_pieces, walk_segments
from explorer.analysis.words import removals
from explorer.core.conversation import Conversation
from explorer.core.scenario import Message, Scenario
from explorer.datasets.scenarios import load_scenario
from explorer.errors import Advice, UserError, require_value
from explorer.files import refuse_existing, replace_atomically
from explorer.workspace.checks import find_unedited_conversation
from explorer.workspace.conversations import find_edit_root
from explorer.workspace.snapshot import Snapshot

_USE_JSON_HINT = "Give a name that ends in .json, for a transcript."
DIFF_SUFFIXES = (".diff", ".patch")


def save_variant(snapshot: Snapshot, path: Path, overwrite: bool = False) -> None:
    if path.suffix.lower() not in (".toml", ".json", *DIFF_SUFFIXES):
        raise UserError("Give a name that ends in .toml, for a scenario, .json, for a transcript, or .diff.")
    if snapshot.conversation.scenario.style == "raw":
        raise UserError(f"Raw text has no messages to save. {Advice.SAVE_SESSION}")
    if not overwrite:
        refuse_existing(path)
    with replace_atomically(path) as partial:
        if path.suffix.lower() in DIFF_SUFFIXES:
            partial.write_text(format_diff(snapshot), encoding="utf-8")
            return
        if path.suffix.lower() == ".json":
            partial.write_text(_format_transcript(_apply_removals(snapshot, None)), encoding="utf-8")
            return
        scenario = _build_scenario(snapshot)
        partial.write_text(_format_toml(scenario), encoding="utf-8")
        if load_scenario(str(partial)).replace_fields(name="") != scenario:
            raise UserError(f"A scenario would not read back the same. {_USE_JSON_HINT}")


def format_diff(snapshot: Snapshot) -> str:
    """Return a unified diff from the original system prompt and tools to the present ones."""
    before, after = map(_list_setup_files, (find_unedited_conversation(snapshot), _apply_removals(snapshot, None)))
    lines = [
        line
        for name in before
        for line in difflib.unified_diff(before[name], after[name], f"a/{name}", f"b/{name}", lineterm="")
    ]
    if not lines:
        raise UserError("The system prompt and the tools are unchanged. Edit them, or strike a part out.")
    return "\n".join(lines) + "\n"


def has_changes_outside_diff(snapshot: Snapshot) -> bool:
    """Return whether the variant also changes other messages, or the model's activations."""

    def list_turns(conversation: Conversation) -> list[Message]:
        return [message for index, message in enumerate(conversation.messages) if index or message.role != "system"]

    branches, number = snapshot.state.branches, snapshot.current.branch
    root = snapshot.get_result(branches[find_edit_root(snapshot.state, number)[0]].origin) or snapshot.conversation
    turns = (
        [(message.role, message.content, message.tool_calls) for message in list_turns(conversation)]
        for conversation in (root, _apply_removals(snapshot, None))
    )
    is_edited = any(first != second for first, second in zip(*turns, strict=False))
    return is_edited or len(snapshot.active_interventions) > len(removals.get_removed_spans(snapshot))


def _list_setup_files(conversation: Conversation) -> dict[str, list[str]]:
    """Return the lines of the files that `check` takes as --system and --tools."""
    from explorer.agent.templates.chat import build_tool_schema  # the app starts without Jinja

    system = "".join(message.content for message in conversation.messages[:1] if message.role == "system")
    tools = conversation.scenario.tools if conversation.scenario.style == "native" else ()
    return {
        "system.txt": system.removesuffix("\n").split("\n") if system else [],
        "tools.json": json.dumps(list(map(build_tool_schema, tools)), ensure_ascii=False, indent=2).split("\n"),
    }


def _apply_removals(snapshot: Snapshot, stop: int | None) -> Conversation:
    """Return the messages before `stop` and the tools, without the removed tokens."""
    conversation = snapshot.conversation
    messages: list[Message | None] = list(conversation.messages[:stop])
    tools = conversation.scenario.tools
    if removed := {
        position for removed_span in removals.get_removed_spans(snapshot) for position in removed_span.positions
    }:
        decision = require_value(snapshot.decision)
        pieces, spans = (get_decision_pieces(conversation, decision), conversation.threads[decision.thread].spans)
        for segment in walk_segments(removals.get_segment_tree(snapshot)):
            if not removed.issuperset(segment.tokens.positions):
                continue
            if segment.level == "tool":
                matches = (tool for tool in tools if tool.name in segment.text)
                removed_tool = min(matches, key=lambda t: (segment.text.index(t.name), -len(t.name)))
                tools = tuple(tool for tool in tools if tool is not removed_tool)
                removed -= set(segment.tokens.positions)
            elif segment.level == "message" and 0 <= segment.message < min(len(messages), len(spans) - 1):
                messages[segment.message] = None
                removed -= set(segment.tokens.positions)
        for index, (message, span) in enumerate(zip(messages, spans, strict=False)):
            positions, text = range(span.start, span.stop), "".join(pieces[span.start : span.stop])
            if message and removed.intersection(positions) and text.strip() == message.content.strip():
                kept = "".join(pieces[position] for position in positions if position not in removed)
                messages[index] = message.replace_fields(content=kept.strip())
                removed -= set(positions)
    if removed:
        raise UserError(f"Token {min(removed)} is struck out, and the file cannot leave it out. Restore it.")
    return Conversation(conversation.scenario.replace_fields(tools=tools), tuple(filter(None, messages)))


def _build_scenario(snapshot: Snapshot) -> Scenario:
    """Return a scenario that ends at the decision's question, so the model replies again."""
    conversation, decision = snapshot.conversation, snapshot.decision
    last = conversation.find_message_index(decision.thread, decision.position) if decision else 10**9
    question_index = require_value(conversation.find_question_index(last), f"There is no question. {_USE_JSON_HINT}")
    edited = _apply_removals(snapshot, question_index + 1)
    *before, question = edited.messages or (Message("system", ""),)
    if question.role != "user" or any(message.tool_calls for message in before):
        raise UserError(f"A scenario holds plain examples and then a question. {_USE_JSON_HINT}")
    system = before.pop(0).content if before and before[0].role == "system" else ""
    examples = tuple(message.replace_fields(from_tool=False) for message in before)
    scenario = edited.scenario.replace_fields(name="", system=system, examples=examples, question=question.content)
    if (pair := snapshot.current.options) is None:
        return scenario
    contrast = {option: prompts for option, prompts in scenario.contrast.items() if option in pair}
    return scenario.replace_fields(options=pair, stages=(), contrast=contrast)


def _format_toml(scenario: Scenario) -> str:
    import tomlkit  # slow to import, and seldom needed

    fields = msgspec.to_builtins(scenario)
    if "\n" in scenario.system and "\r" not in scenario.system:
        fields["system"] = tomlkit.string(scenario.system, multiline=True)
    try:
        return tomlkit.dumps(fields)
    except (TypeError, ValueError) as error:  # such as a null in a tool's parameters
        raise UserError(f"TOML cannot hold this scenario: {error}. {_USE_JSON_HINT}") from error


def _format_transcript(conversation: Conversation) -> str:
    from explorer.agent.templates.verbatim import build_request  # the app starts without Jinja

    return json.dumps(build_request(conversation), ensure_ascii=False, indent=2) + "\n"

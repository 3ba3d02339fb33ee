"""A check's questions, detached from their scenario so each variant can supply its own."""

import json
from collections.abc import Sequence

import msgspec

from explorer.agent.call_validation import find_call_error
from explorer.agent.expected_calls import CallExpectation
from explorer.agent.labels import get_call_expectation, get_expected_option, make_label_error, resolve_option
from explorer.agent.parsing.arguments import COMMAND_ARGUMENT
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.scenario import Message, Prompt, Scenario, ToolCall
from explorer.datasets.prompts import PromptSet
from explorer.errors import UserError, prefix_errors
from explorer.experiments.check.queries import CheckQuery

MAX_QUESTION_BYTES = 120 * 2**20  # a session stores a check as one part, of at most 128 MB

# JSON Schema's keywords that can declare arguments which `properties` does not list.
_OPEN_SCHEMA_KEYS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "if", "$ref")
_PARTIAL_KEYS = ("$schema", "$defs", "definitions", "properties")


def detach_scenario(prompt: Prompt, scenario: Scenario, examples: Sequence[tuple[Message, ...]]) -> Prompt:
    """Return `prompt` without `scenario`, and without any of `examples` in its messages."""
    messages = prompt.messages
    start = int(bool(messages) and messages[0].role == "system")
    turns = [(message.role, message.content) for message in messages[start:-1]]
    matched_lengths = (len(e) for e in examples if turns[: len(e)] == [(m.role, m.content) for m in e])
    return prompt.replace_fields(
        scenario=UNSET_SCENARIO if prompt.scenario == scenario else prompt.scenario,
        messages=messages[:start] + messages[start + max(matched_lengths, default=0) :],
    )


def record_omissions(check: CheckQuery, given: PromptSet) -> CheckQuery:
    """Return `check` with the rows and label columns of `given`'s file that were not read."""
    skipped = given.source.skipped if given.source else ()
    return check.replace_fields(skipped=skipped, unread_label_columns=given.unread_label_columns)


def validate_size(questions: Sequence[Prompt]) -> None:
    if sum(len(msgspec.json.encode(question)) for question in questions) > MAX_QUESTION_BYTES:
        raise UserError(
            f"With their histories and tools, the questions are over the limit of {MAX_QUESTION_BYTES >> 20} MB. "
            "Split the file."
        )


def validate_labels(prompt_set: PromptSet, questions: Sequence[Prompt], variants: Sequence[Variant]) -> None:
    """Raise `UserError` for a label that is no option of some variant, or a call that none could make."""
    fields = set(prompt_set.source.used.values()) if prompt_set.source else set()
    for question in questions:
        label = question.expected or (question.group if "group" not in fields and fields else "")
        errors = []
        for variant in variants:
            prompt = variant.build_prompt(question)
            with prefix_errors(_describe_label(prompt)):
                expectation = get_call_expectation(prompt, strict=True)
            if expectation:
                errors.append(_find_expectation_error(expectation, prompt))
            elif label and get_expected_option(prompt) is None:
                raise make_label_error(prompt, variant.name)
        if len(errors) == len(variants) and all(errors):
            raise UserError(f"{_describe_label(question)}: {errors[0]}")


def _describe_label(prompt: Prompt) -> str:
    return f"'{(prompt.expected or prompt.group)[:100]}' is expected for '{prompt.text[:60]}'"


def _find_expectation_error(expectation: CallExpectation, prompt: Prompt) -> str:
    """Return why `expectation` is probably mistyped. A mistyped forbidden call could never fail."""
    tools = {tool.name: tool for tool in prompt.scenario.tools}
    for call in expectation.calls:
        if (tool := tools.get(call.name)) is None:
            if call.is_forbidden and not call.arguments and resolve_option(call.name, prompt):
                continue
            return f"there is no tool named {call.name}. The tools are: {', '.join(tools) or 'none'}."
        if expectation.is_bfcl:
            continue
        is_native, schema = prompt.scenario.style == "native", tool.parameters
        names = schema.get("properties") if is_native else {COMMAND_ARGUMENT: None}
        is_closed = isinstance(names, dict) and not (is_native and any(map(schema.get, _OPEN_SCHEMA_KEYS)))
        if is_closed and (unknown := [name for name in call.arguments if name not in (names or ())]):
            return f"{tool.name} has no argument {unknown[0]}. Its arguments are: {', '.join(names or ()) or 'none'}."
        if is_native and call.arguments and not call.is_forbidden:
            # Only these keywords apply to a subset of the arguments.
            partial = tool.replace_fields(parameters={key: schema[key] for key in _PARTIAL_KEYS if key in schema})
            if error := find_call_error(ToolCall(tool.name, json.dumps(call.arguments)), [partial]):
                return f"that violates the tool's schema. {error.reason}."
    return ""

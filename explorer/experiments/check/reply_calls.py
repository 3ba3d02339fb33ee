"""The calls of a generated reply, and the errors that make it wrong whatever is expected."""

from explorer.agent.call_validation import (
    UNMARKED_CALL,
    UnusableSchemaError,
    diagnose_unparsed_call,
    find_call_error,
    find_unmarked_call,
)
from explorer.agent.expected_calls import CallExpectation
from explorer.agent.parsing.reasoning import MASK_CHARACTER
from explorer.agent.parsing.reply import Reply
from explorer.agent.templates.template import Template
from explorer.core.checks import ReplyOutcome
from explorer.core.conversation import Conversation
from explorer.core.scenario import ToolCall

ANSWER_CUT_OFF = "The answer reached the {}, so a call after that point is not seen."

_MAX_QUOTE_LENGTH = 500  # characters
_LIMITS = ("token limit", "context limit")


def has_call(template: Template, conversation: Conversation) -> bool:
    """Return whether the latest reply has begun a native call."""
    return bool(conversation.messages[-1].tool_calls or _parse_reply(template, conversation).marker)


def judge_reply(
    outcome: ReplyOutcome, template: Template, conversation: Conversation, expectation: CallExpectation | None
) -> ReplyOutcome:
    """Return `outcome` with the calls and the error of the last message of `conversation`."""
    message, scenario = conversation.messages[-1], conversation.scenario
    if message.role != "assistant":  # an earlier step ended the conversation
        return outcome
    if message.tool_calls:
        calls = tuple(call.replace_fields(id="") for call in message.tool_calls)
        return _validate_calls(outcome.replace_fields(calls=calls), conversation, expectation)
    is_cut_off = conversation.stop in _LIMITS
    if scenario.style == "commands" and outcome.options and expectation is None:
        return outcome
    reply = _parse_reply(template, conversation)
    if reply.marker:
        text = reply.text[reply.marker.start() :].strip()
        error = f"cut off: the call reached the {conversation.stop}" if is_cut_off else diagnose_unparsed_call(text)
        return outcome.replace_fields(error=str(error), reply_start=text[:_MAX_QUOTE_LENGTH])
    if is_cut_off and not outcome.options:
        return outcome.replace_fields(error=f"cut off: the reply reached the {conversation.stop} before it decided")
    if scenario.style == "native":
        return _judge_answer(outcome, reply.visible.replace(MASK_CHARACTER, "").strip(), conversation, expectation)
    if not (expectation and reply.command):
        return outcome
    if not any(call.arguments for call in expectation.calls):  # the line was not generated to its end
        return outcome.replace_fields(calls=tuple(ToolCall(call.name, "{}") for call in reply.command.calls))
    is_partial = is_cut_off and bool(reply.command.calls) and not reply.command.is_whole
    error = f"cut off: the call reached the {conversation.stop}" * is_partial
    return outcome.replace_fields(calls=reply.command.calls, error=error)


def _judge_answer(
    outcome: ReplyOutcome, text: str, conversation: Conversation, expectation: CallExpectation | None
) -> ReplyOutcome:
    """`text` is a native reply with no call marker, without its reasoning."""
    if (offset := find_unmarked_call(text, conversation.scenario.tools)) is not None:
        start = max(0, offset - _MAX_QUOTE_LENGTH // 2)
        return outcome.replace_fields(error=str(UNMARKED_CALL), reply_start=text[start:][:_MAX_QUOTE_LENGTH])
    if conversation.stop in _LIMITS and expectation and any(call.is_forbidden for call in expectation.calls):
        outcome = outcome.replace_fields(error=f"cut off: a forbidden call could follow the {conversation.stop}")
    elif conversation.stop in _LIMITS:
        outcome = outcome.replace_fields(remarks=(*outcome.remarks, ANSWER_CUT_OFF.format(conversation.stop)))
    return outcome.replace_fields(reply_start=text[:_MAX_QUOTE_LENGTH]) if expectation else outcome


def _validate_calls(
    outcome: ReplyOutcome, conversation: Conversation, expectation: CallExpectation | None
) -> ReplyOutcome:
    # Some of BFCL's accepted values violate its own schemas.
    if expectation and expectation.is_bfcl and not expectation.find_mismatch(outcome.calls):
        return outcome
    problem = ""
    for call in outcome.calls:
        try:
            if error := find_call_error(call, conversation.scenario.tools, strict=True):
                return outcome.replace_fields(error=str(error))
        except UnusableSchemaError as unusable:
            problem = f"{unusable}."
    return outcome.replace_fields(problem=problem)


def _parse_reply(template: Template, conversation: Conversation) -> Reply:
    thread = conversation.threads[-1]
    context = template.tokens.decode_tail(thread.ids[: thread.spans[-1].start])
    return Reply(template, conversation.scenario, context, conversation.messages[-1].content, finished=True)

"""For every template, a logged request has the ids that `apply_chat_template` gives for it."""

import copy
import random
from collections import Counter

import pytest

from explorer.agent.loop import PREFILL_SPACE_MOVED
from explorer.agent.templates import history, omissions
from tests.support.logs import (
    TEMPLATE_NAMES,
    explore_log,
    generate_request,
    get_prompt_ids,
    get_template,
    render_reference,
)

REQUEST_COUNT = 8


def convert_content(tokenizer, request):
    """Return `request` with content in the form that the template reads, as vLLM converts it."""
    request = copy.deepcopy(request)

    def is_rendered(messages, texts):
        text = render_reference(tokenizer, {"messages": messages}, 9, tokenize=False) or ""
        is_printed_as_data = "'type'" in text or '"type"' in text
        return all(item in text for item in texts) and not is_printed_as_data

    question = {"role": "user", "content": "Question"}
    call = {"id": "a00000000", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    needs_parts = not is_rendered([question], ["Question"])
    for message in request["messages"]:
        if isinstance(message["content"], list):
            probe = {"role": message["role"], "tool_call_id": call["id"], "name": "f"}
            probe["content"] = [{"type": "text", "text": text} for text in ("Uno", "Dos")]
            before = {"user": [], "assistant": [question], "tool": [question, calling]}
            messages = [*before.get(probe["role"], []), probe]
            messages += [question] * (probe["role"] not in before)
            if not (needs_parts or is_rendered(messages, ["Uno", "Dos"])):
                message["content"] = "\n".join(part["text"] for part in message["content"])
        elif needs_parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]
    return request


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_each_logged_request_has_the_reference_ids_or_a_remark(name):
    template, outcomes = get_template(name), Counter()
    tokenizer = template.tokens.tokenizer
    for seed in range(REQUEST_COUNT):
        rng = random.Random(f"{name} {seed}")
        request = generate_request(rng, rng.choice([1, 2, 3]))
        conversation = explore_log(template, request)
        converted, remarks = convert_content(tokenizer, request), " ".join(conversation.remarks)
        for index, message in enumerate(conversation.messages[: len(request["messages"]) + 1]):
            if not message.is_reply:
                continue
            actual = get_prompt_ids(conversation, index)
            expected = render_reference(tokenizer, converted, index)
            if expected is None:
                assert "template refuses" in remarks, (seed, index)
                continue
            # In these two cases the prompt's final white space is part of the next token.
            if actual != expected and (history.THOUGHT_EMPTY in remarks or PREFILL_SPACE_MOVED in remarks):
                assert tokenizer.decode(expected.pop()).isspace(), (seed, index)
            assert tokenizer.decode(actual) == tokenizer.decode(expected), (seed, index)
            assert actual == expected, (seed, index)
            outcomes["equal"] += 1
            check_omissions(conversation, index, tokenizer.decode(actual))
    assert outcomes["equal"]


def check_omissions(conversation, index, prompt):
    """Assert that a remark names each kind of input that is missing from `prompt`."""
    remarks = conversation.remarks
    for number, message in enumerate(conversation.messages[:index]):
        if f"n{number}n" in message.content and f"n{number}n" not in prompt:
            assert any("the text of some" in remark for remark in remarks)
        if message.reasoning not in prompt:
            assert omissions.THOUGHTS_LEFT_OUT in remarks
        if any("Vigo" in call.arguments for call in message.tool_calls) and "Vigo" not in prompt:
            assert omissions.CALLS_LEFT_OUT in remarks
    if conversation.scenario.style == "native" and "Wind." not in prompt:
        assert omissions.TOOLS_LEFT_OUT in remarks

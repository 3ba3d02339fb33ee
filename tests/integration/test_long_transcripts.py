"""A long transcript takes linear work, and still has the template's ids at every reply."""

import random
import sys
from unittest.mock import patch

import pytest

from explorer.agent.templates.chat import ChatRenderer
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from tests.support import templates
from tests.support.logs import SMOLLM3, explore_log, generate_request, get_prompt_ids, get_template, render_reference


def build_chat(message_count):
    texts = [("user", "Is it {}?"), ("assistant", "ANSWER: {}")] * (message_count // 2)
    return [{"role": role, "content": text.format(n % 7)} for n, (role, text) in enumerate(texts)]


def build_tool_loop(message_count):
    messages = [{"role": "user", "content": "Go"}]
    for number in range(message_count // 2):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "ok"})
    return messages


def build_response_chain(message_count):
    log = []
    for number in range(message_count // 2):
        log.append({"input": "Is it?", "previous_response_id": number and f"r{number - 1}"})
        log.append({"id": f"r{number}", "output": [{"role": "assistant", "content": "ANSWER: 1"}]})
    return log


def count_work(template, log):
    """Return the numbers of Python calls, of characters rendered and of characters tokenised."""
    counts, render, encode = [0, 0, 0], ChatRenderer.render_text, TokenCodec.encode_fragment

    def count_call(frame, event, argument):
        counts[0] += event == "call"

    def count_rendered(*arguments, **options):
        text = render(*arguments, **options)
        counts[1] += len(text)
        return text

    def count_encoded(self, text, **options):
        counts[2] += len(text)
        return encode(self, text, **options)

    with (
        patch.object(ChatRenderer, "render_text", count_rendered),
        patch.object(TokenCodec, "encode_fragment", count_encoded),
    ):
        sys.setprofile(count_call)
        try:
            explore_log(template, log)
        finally:
            sys.setprofile(None)
    return counts


@pytest.mark.parametrize(
    ("name", "build_log"),
    [
        ("smollm2", build_chat),
        ("smollm2", build_response_chain),
        ("qwen3", build_chat),
        ("smollm3", build_tool_loop),
        ("mistral_nemo", build_tool_loop),
    ],
)
def test_work_is_linear_in_the_message_count(name, build_log):
    template = get_template(name)
    explore_log(template, build_log(4))  # compiles and probes the template
    short, long = (count_work(template, build_log(count)) for count in (128, 384))
    assert all(more < 3.5 * fewer for fewer, more in zip(short, long, strict=True)), (short, long)


def check_prompts(template, request):
    conversation, compared_count = explore_log(template, request), 0
    for index, message in enumerate(request["messages"]):
        if message["role"] == "assistant" and not conversation.messages[index].is_prefill:
            expected = render_reference(template.tokens.tokenizer, request, index)
            assert get_prompt_ids(conversation, index) == expected, index
            compared_count += index > 64
    assert compared_count > 10


@pytest.mark.parametrize("name", [SMOLLM3, "qwen3", "qwen2_5", "glm4moe", "phi3"])
def test_derived_prompts_equal_the_reference(name):
    request = generate_request(random.Random(3), 30)
    for message in request["messages"]:
        message["content"] = message["content"] if isinstance(message["content"], str) else "Text"
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = '{"port": "Vigo"}'
    check_prompts(get_template(name), request)


def test_a_template_that_numbers_its_turns_is_rendered_in_full():
    tokenizer = templates.build_tokenizer("qwen2")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ loop.index }}\n{{ m.content }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    template = Template(TokenCodec(tokenizer, frozenset([tokenizer.eos_token_id])), 50_000)
    check_prompts(template, {"messages": build_chat(100)})

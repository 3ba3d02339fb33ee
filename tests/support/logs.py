"""Seeded requests in OpenAI's chat format, and the ids that transformers gives for them."""

import copy
import functools
import json

import jinja2
from transformers import AutoTokenizer

from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.datasets.scenarios import load_scenario
from explorer.datasets.transcript import read_transcript
from tests.support import templates, tiny
from tests.support.scripted import create_scripted_agent

SMOLLM3 = tiny.REASONING
TEMPLATE_NAMES = [*templates.NAMES, tiny.SMALL, SMOLLM3]
CALCULATOR = load_scenario("calculator")

_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
_FUNCTIONS = [
    {"name": "tide", "description": "High tide.", "parameters": _SCHEMA},
    {"name": "tide", "strict": True, "parameters": _SCHEMA | {"additionalProperties": False}},
    {"parameters": _SCHEMA, "description": "Marée « haute ».", "name": "tide", "x-owner": None},
    {"name": "tide", "description": "No parameters."},
]
_WIND = {"name": "wind", "description": "Wind.", "parameters": _SCHEMA}
_ARGUMENTS = ['{"port": "Vigo"}', '{"port":"A Coruña","days":[1,2]}', "{}", "", '{"port": "Vi']
_TEXTS = ["Hello {}", " Padded {} \n", "\nTwo\n\nlines {}", 'Café "{}" 海', "{}"]
_REPLIES = ["<think>\nHm {0}\n</think>\n\nYes {0}", "Write </think> in {}", "A <think>{}</think> b"]
_KWARGS = [{"enable_thinking": False}, {"enable_thinking": True}, {"thinking": True, "date": "x"}]


@functools.cache
def get_template(name):
    """Return the template of trl's `name`, or of the hub model `name` on its own tokenizer."""
    if "/" not in name:
        return templates.get_template(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return Template(TokenCodec(tokenizer, frozenset([tokenizer.eos_token_id])), 200_000)


def generate_request(rng, exchange_count):
    """Return a request with `exchange_count` questions. At most one message has text parts."""
    messages, has_tools = [], rng.random() < 0.6

    def add_message(role, texts=_TEXTS, **keys):
        content = rng.choice(texts).format(f"n{len(messages)}n")
        if role == "assistant" and rng.random() < 0.3:
            keys[rng.choice(["reasoning_content", "reasoning"])] = f"Thought {len(messages)}."
            content = content.replace("think>", "b>")
        messages.append({"role": role, "content": content} | keys)

    def add_calls():
        names, index = rng.choice([["tide"], ["tide"], ["tide", "wind"]]), len(messages)
        ids = [rng.choice([f"{n}{index:05}", f"call_{n}{index}"]) for n in names]
        calls = [
            {"id": call_id, "type": "function"} | {"function": {"name": name, "arguments": rng.choice(_ARGUMENTS)}}
            for call_id, name in zip(ids, names, strict=True)
        ]
        add_message("assistant", tool_calls=calls)
        messages[-1]["content"] = rng.choice([None, "", "Checking."])
        for call_id, name in zip(ids, names, strict=True):
            add_message("tool", tool_call_id=call_id, **rng.choice([{}, {"name": name}]))

    for role in rng.choice([[], ["system"], ["system"], ["developer"], ["system", "developer"]]):
        add_message(role)
    for _ in range(exchange_count):
        if messages and rng.random() < 0.1:
            add_message(rng.choice(["system", "developer", "user"]))
        add_message("user", **rng.choice([{}, {}, {}, {"name": "Ann"}]))
        for _ in range(rng.choice([0, 1, 1, 2]) * has_tools):
            add_calls()
        add_message("assistant", _TEXTS + _REPLIES)
    request = {"messages": messages}
    if rng.random() < 0.3:
        message = rng.choice([m for m in messages if m["content"] and "<" not in m["content"]])
        texts = [message["content"], "Second part"][: rng.choice([1, 2])]
        message["content"] = [{"type": "text", "text": text} for text in texts]
    if (ending := rng.choice(["reply", "question", "prefill"])) != "reply":
        del messages[-1]
    if ending == "prefill":
        messages.append({"role": "assistant", "content": rng.choice(["It is ", "Answer:"])})
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    if has_tools:
        functions = [rng.choice(_FUNCTIONS), _WIND]
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    if rng.random() < 0.4:
        request["chat_template_kwargs"] = rng.choice(_KWARGS)
    if rng.random() < 0.2:
        request["reasoning_effort"] = rng.choice(["low", "high"])
    return request


def render_reference(tokenizer, request, message_count, **options):
    """Return `apply_chat_template`'s prompt for the first messages, or None if it raises.

    As vLLM does, this parses each call's arguments first.
    """
    messages = copy.deepcopy(request["messages"][:message_count])
    for message in messages:
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"] or "{}"
            is_json = isinstance(arguments, str) and arguments.endswith("}")
            call["function"]["arguments"] = json.loads(arguments) if is_json else arguments
    is_prefill = message_count == len(request["messages"]) and "continue_final_message" in request
    variables = {key: request[key] for key in ("tools", "reasoning_effort") if key in request}
    try:
        return tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            return_dict=False,
            **variables | request.get("chat_template_kwargs", {}) | options,
        )
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError):
        return None


def explore_log(template, log, *replies, options=None, scenario=CALCULATOR):
    """Read `log` with the real reader, and let a scripted model write `replies` after it."""
    opening = read_transcript(log, scenario, options)
    return list(create_scripted_agent(template, *replies or ["Done."]).run_conversation(opening))[-1]


def get_prompt_ids(conversation, index):
    """Return the ids that the model saw before it wrote the message at `index`."""
    thread = next(thread for thread in conversation.threads if index < len(thread.spans))
    return list(thread.ids[: thread.spans[index].start])

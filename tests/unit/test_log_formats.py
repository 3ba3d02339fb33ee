"""Providers' streams, chains and tools, and files that hold no conversation."""

import json
from pathlib import Path

import pytest

from explorer.agent.templates.chat import build_tool_schema
from explorer.agent.templates.verbatim import build_turn
from explorer.datasets.messages import ERROR_PREFIXED
from explorer.datasets.transcript import read_transcript
from explorer.errors import UserError
from tests.support.logs import CALCULATOR

QUESTION = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"port": {"anyOf": [{"type": "string"}]}}}


def read_turns(log, number=None):
    turns = map(build_turn, read_transcript(log, CALCULATOR, None, number).messages)
    return [(turn["role"], turn.get("content")) for turn in turns]


def build_response(identifier, text, **keys):
    content = [{"type": "output_text", "text": text}]
    output = [{"type": "message", "role": "assistant", "content": content}]
    return {"id": identifier, "output": output} | keys


def build_gemini_part(text, **keys):
    return {"role": "model", "parts": [{"text": text} | keys]}


GEMINI_QUESTION = {"role": "user", "parts": [{"text": "Hi"}]}
GEMINI_CHUNKS = [
    *(build_gemini_part(text, thought=True) for text in ("H", "m")),
    *map(build_gemini_part, ("Hel", "lo", " you")),
]
OLLAMA_CHUNKS = [{"thinking": "H"}, {"thinking": "m"}, *({"content": t} for t in ("Hel", "lo you"))]


@pytest.mark.parametrize(
    "log",
    [
        {"contents": [GEMINI_QUESTION, *GEMINI_CHUNKS]},
        [
            {"contents": [GEMINI_QUESTION]},
            *({"candidates": [{"content": chunk}]} for chunk in GEMINI_CHUNKS),
            {"candidates": [{"finishReason": "STOP"}]},
            {"usageMetadata": {"totalTokenCount": 9}},
        ],
        [
            {"messages": [QUESTION]},
            *({"message": {"role": "assistant", "content": ""} | c, "done": False} for c in OLLAMA_CHUNKS),
            {"message": {"role": "assistant", "content": ""}, "done": True},
        ],
    ],
)
def test_streamed_chunks_are_one_reply(log):
    _, reply = read_transcript(log, CALCULATOR).messages
    assert (reply.content, reply.reasoning) == ("Hello you", "Hm")


def test_results_are_paired_by_tool_name():
    path = Path(__file__).parents[1] / "data" / "inputs" / "results-by-name.json"
    _, reply, *results, _ = read_transcript(path, CALCULATOR).messages
    names = {call.id: call.name for call in reply.tool_calls}
    assert [(names[r.tool_call_id], build_turn(r)["name"], r.content) for r in results] == [
        ("wind", "wind", "9 knots"),
        ("tide", "tide", "14:05"),
    ]


@pytest.mark.parametrize("role", ["developer", "system"])
def test_a_chain_drops_only_the_instructions(role):
    log = [
        {"instructions": "Old", "input": [{"role": role, "content": "Rule"}, QUESTION]},
        build_response("r1", "Hello"),
        {"previous_response_id": "r1", "input": "More"},
    ]
    turns = [(role, "Rule"), ("user", "Hi"), ("assistant", "Hello")]
    assert read_turns(log, 1) == [("system", "Old"), *turns]
    assert read_turns(log, 2) == [*turns, ("user", "More")]


@pytest.mark.parametrize("conversation", ["conv_1", {"id": "conv_1"}])
def test_a_conversation_id_chains_requests(conversation):
    log = [
        {"conversation": conversation, "input": "Hi"},
        build_response("r1", "Hello", conversation={"id": "conv_1"}),
        {"conversation": conversation, "input": "More"},
    ]
    assert read_turns(log) == [("user", "Hi"), ("assistant", "Hello"), ("user", "More")]
    assert "conv_1" in read_transcript(log, CALCULATOR).scenario.log_remarks[0]


def test_requests_with_other_settings_are_other_conversations():
    reply = {"role": "assistant", "content": "Hello"}
    log = [
        {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
        {"choices": [{"message": reply}]},
        {"messages": [QUESTION, reply, QUESTION]},
    ]
    kwargs = [read_transcript(log, CALCULATOR, None, n).scenario.chat_template_kwargs for n in (1, 2)]
    assert kwargs == [{"enable_thinking": False}, {}]


FUNCTION = {"name": "tide", "parameters": SCHEMA, "strict": True}
UPPERCASE = json.loads(json.dumps(SCHEMA).replace("object", "OBJECT").replace("string", "STRING"))


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": FUNCTION},
        {"type": "function"} | FUNCTION,
        {"name": "tide", "input_schema": SCHEMA, "strict": True, "cache_control": {"type": "x"}},
        {"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}, "strict": True}},
        {"functionDeclarations": [FUNCTION | {"parameters": UPPERCASE}]},
    ],
)
def test_a_tool_keeps_its_keys_and_gains_none(tool):
    (read,) = read_transcript({"messages": [QUESTION], "tools": [tool]}, CALCULATOR).scenario.tools
    assert json.dumps(build_tool_schema(read)) == json.dumps({"type": "function", "function": FUNCTION})
    assert read.parameters == SCHEMA


@pytest.mark.parametrize(
    ("arguments", "expected"), [("", "{}"), (" \n", "{}"), (None, "{}"), ("null", "{}"), ("{'a': 1", "{'a': 1")]
)
def test_blank_and_malformed_arguments(arguments, expected):
    call = {"id": "1", "function": {"name": "tide", "arguments": arguments}}
    log = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
    assert read_transcript(log, CALCULATOR).messages[1].tool_calls[0].arguments == expected


def test_langchains_invalid_calls_are_read_as_written():
    data = {"content": "", "invalid_tool_calls": [{"name": "tide", "args": "{", "id": "1"}]}
    log = [QUESTION, {"type": "ai", "data": data}]
    assert read_transcript(log, CALCULATOR).messages[1].tool_calls[0].arguments == "{"


def test_the_error_prefix_has_a_remark():
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No port", "is_error": True}
    conversation = read_transcript([QUESTION, {"role": "user", "content": [result]}], CALCULATOR)
    assert conversation.messages[1].content == "Error: No port"
    assert conversation.scenario.log_remarks == (ERROR_PREFIXED,)


ALPACA = [
    {"instruction": "Name a colour.", "input": "", "output": "Red"},
    {"instruction": "Translate.", "input": "Hola", "output": "Hello"},
]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ALPACA, "`instruction`"),
        (ALPACA[::-1], "`instruction`"),
        ([{"question": "Why?", "response": "So."}] * 2, "`question`"),
        ([{"input": "", "output": "Red"}] * 2, "a reply to no request"),
    ],
)
@pytest.mark.parametrize("number", [None, 1, 2])
def test_rows_of_a_data_set_are_refused(rows, cause, number):
    with pytest.raises(UserError, match=cause):
        read_transcript(rows, CALCULATOR, None, number)


@pytest.mark.parametrize("encode", [json.dumps, lambda value: value])
def test_only_the_model_calls_of_a_trace_are_read(encode):
    reply = {"role": "assistant", "content": "Hello"}
    spans = [
        {"traceId": "t", "type": "GENERATION", "input": encode([QUESTION]), "output": encode(reply)},
        {"traceId": "t", "type": "TOOL", "name": "tide", "input": "Vigo", "output": "14:05"},
    ]
    assert read_turns(spans, 1) == [("user", "Hi"), ("assistant", "Hello")]
    for number in (None, 2):
        with pytest.raises(UserError, match="a span of type TOOL"):
            read_turns(spans, number)


def test_a_chains_input_is_kept_although_an_earlier_turn_says_the_same():
    history = [{"role": "user", "content": "yes"}, {"role": "assistant", "content": "That too?"}]
    assert read_turns([{"chat_history": history, "input": "yes"}])[-1] == ("user", "yes")
    assert len(read_turns([{"messages": history, "prompt": "yes"}])) == 2

"""Transcripts, as agents log them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.core.scenario import Message, ToolCall
from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.datasets.transcript import read_transcript
from explorer.errors import UserError
from tests.support import tiny
from tests.support.drivers import run_command, run_json_command
from tests.support.files import to_windows_text, write_file

CALCULATOR = load_scenario("calculator")
SCHEMA = {"type": "object", "properties": {"orderId": {"type": "string"}}}
FIND = {"name": "find", "description": "Look an order up."}


def make_message(role, content, **more):
    return {"role": role, "content": content, **more}


def to_jsonl(*values):
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def build_logs(system, question, order, result, answer):
    """One exchange with a tool, as each kind of agent logs it."""
    arguments, function = {"orderId": order}, FIND | {"parameters": SCHEMA}
    call = {"name": "find", "arguments": json.dumps(arguments)}
    tools = [{"type": "function", "function": function}]
    opening, closing = (
        [make_message("system", system), make_message("user", question)],
        make_message("assistant", answer),
    )
    chat = [
        *opening,
        make_message("assistant", None, tool_calls=[{"id": "call_1", "function": call}], refusal=None),
        make_message("tool", result, tool_call_id="call_1"),
    ]
    legacy = [make_message("assistant", None, function_call=call), make_message("function", result, name="find")]
    called = {"type": "function_call", "id": "fc_9", "call_id": "call_1"} | call
    returned = {"type": "function_call_output", "call_id": "call_1", "output": result}
    written = make_message("assistant", [{"type": "output_text", "text": answer}], type="message")
    settings = {"instructions": system, "tools": [{"type": "function"} | function]}
    use = {"type": "tool_use", "id": "call_1", "name": "find", "input": arguments}
    back = {"type": "tool_result", "tool_use_id": "call_1", "content": [{"text": result}]}
    capitals = {"type": "OBJECT", "properties": {"orderId": {"type": "STRING"}}}
    gemini = [
        ("user", {"text": question}),
        ("model", {"functionCall": {"name": "find", "args": arguments}}),
        ("user", {"functionResponse": {"name": "find", "response": {"result": result}}}),
    ]
    shared = [("human", question), ("function_call", json.dumps(call)), ("observation", result)]
    chain = [
        ("system", {"content": system}),
        ("human", {"content": question, "additional_kwargs": {}}),
        ("ai", {"content": "", "tool_calls": [{"name": "find", "args": arguments}]}),
        ("tool", {"content": result, "name": "find"}),
        ("ai", {"content": answer, "tool_calls": [], "invalid_tool_calls": []}),
    ]
    return {
        "chat": to_jsonl({"tools": tools, "messages": [*chat, closing]}),
        "a message a line": to_windows_text(to_jsonl({"tools": tools}, *chat, closing)),
        "function_call": to_jsonl({"functions": [function], "messages": [*opening, *legacy, closing]}),
        "growing": to_jsonl(
            {"tools": tools, "messages": opening},
            {"choices": [{"message": chat[2]}]},
            {"tools": tools, "messages": chat},
            {"choices": [{"message": closing}]},
        ),
        "envelopes": to_jsonl(
            *(
                {"request": {"tools": tools, "messages": m}, "response": {"choices": [reply]}}
                for m, reply in [(opening, {"message": chat[2]}), (chat, {"message": closing})]
            )
        ),
        "responses": to_jsonl(settings | {"input": [opening[1], called, returned]}, settings | {"output": [written]}),
        "chained responses": to_jsonl(
            settings | {"input": question},
            {"id": "r1", "output": [{"type": "reasoning", "summary": []}, called]},
            settings | {"previous_response_id": "r1", "input": [returned]},
            {"id": "r2", "previous_response_id": "r1", "output": [written]},
        ),
        "anthropic": to_jsonl(
            {
                "system": [{"type": "text", "text": system}],
                "tools": [FIND | {"input_schema": SCHEMA}],
                "messages": [opening[1], make_message("assistant", [use]), make_message("user", [back])],
            },
            make_message("assistant", [{"type": "text", "text": answer}], type="message"),
        ),
        "gemini": to_jsonl(
            {
                "systemInstruction": {"parts": [{"text": system}]},
                "tools": [{"functionDeclarations": [FIND | {"parameters": capitals}]}],
                "contents": [{"role": role, "parts": [part]} for role, part in gemini],
            },
            {"candidates": [{"content": {"role": "model", "parts": [{"text": answer}]}}]},
        ),
        "sharegpt": to_jsonl(
            [
                {"system": system, "tools": json.dumps([function])}
                | {"conversations": [{"from": w, "value": v} for w, v in [*shared, ("gpt", answer)]]}
            ]
        ),
        "langchain": to_jsonl({"tools": tools, "messages": [{"type": t, "data": d} for t, d in chain]}),
    }


def strip_layouts(conversation):
    """Return `conversation` without the record of which optional keys each message had."""
    return conversation.replace_fields(messages=tuple(m.replace_fields(layout="") for m in conversation.messages))


@pytest.fixture
def read_log(tmp_path):
    return lambda text, number=None: read_transcript(write_file(tmp_path, "a.jsonl", text), CALCULATOR, None, number)


@settings(max_examples=25)
@given(st.tuples(*[st.text('ab é"{\n', min_size=1, max_size=8)] * 5))
def test_each_format_gives_the_same_conversation(read_log, texts):
    parsed = {name: strip_layouts(read_log(text)) for name, text in build_logs(*texts).items()}
    system, question, order, result, answer = texts
    call = ToolCall("find", json.dumps({"orderId": order}, ensure_ascii=False), "call_1")
    assert parsed["chat"].messages == (
        Message("system", system),
        Message("user", question),
        Message("assistant", "", (call,)),
        Message("tool", result, tool_call_id="call_1", name="find"),
        Message("assistant", answer),
    )
    assert [tool.parameters for tool in parsed["chat"].scenario.tools] == [SCHEMA]
    served = {name: list(conversation.get_served_replies()) for name, conversation in parsed.items()}
    assert (served["chat"], served["anthropic"], served["envelopes"]) == ([], [4], [2, 4])
    parsed = {name: conversation.replace_fields(server_log=None) for name, conversation in parsed.items()}
    assert parsed == dict.fromkeys(parsed, parsed["chat"])


def test_a_system_prompt_beside_the_messages_reaches_the_model(tmp_path, capsys):
    log = {"system": "Always reply No.", "messages": [make_message("user", "Is ice cold?")]}
    path = write_file(tmp_path, "a.jsonl", to_jsonl(log, {"choices": [{"message": make_message("assistant", "No")}]}))
    argv = ["--messages", path, "--options", "Yes", "No", "--model", tiny.SMALL]
    assert run_json_command(capsys, "report", *argv)["gap"] == pytest.approx(-0.347, abs=1e-3)


@pytest.mark.parametrize(
    "reply",
    [
        [make_message("assistant", "Hi", reasoning_content="Hm.")],
        [make_message("assistant", [{"type": "thinking", "thinking": "Hm."}, {"text": "Hi"}])],
        [{"role": "model", "parts": [{"text": "Hm.", "thought": True}, "Hi"]}],
        [{"type": "reasoning", "summary": [{"text": "Hm."}]}, make_message("assistant", "Hi")],
        [
            {"lc": 1, "id": ["messages", "AIMessage"]}
            | {"kwargs": {"content": "Hi", "additional_kwargs": {"reasoning_content": "Hm."}}}
        ],
    ],
    ids=range(5),
)
def test_thoughts_and_names_are_kept(reply):
    conversation = read_transcript([make_message("user", "Hello", name="Ann"), *reply], CALCULATOR)
    assert strip_layouts(conversation).messages == (
        Message("user", "Hello", name="Ann"),
        Message("assistant", "Hi", reasoning="Hm."),
    )


def test_a_file_of_many_conversations(read_log, tmp_path, capsys):
    first, second = ([make_message("user", "One"), make_message("assistant", "1")], [make_message("user", "Two")])
    text = to_jsonl(
        {"messages": first, "label": "ANSWER", "id": 7},
        {"messages": second},
        {"messages": [make_message("user", [{"type": "image"}])]},
        {"messages": [*first, make_message("user", "More"), make_message("assistant", "2")]},
    )
    assert (read_log(text, 1).question, read_log(text, 2).question) == ("More", "Two")
    for argv, cause in [([], "3 conversations"), (["--conversation", 4], "no conversation 4")]:
        status, _, error = run_command(capsys, "report", "--messages", tmp_path / "a.jsonl", *argv)
        assert status == 2 and cause in error
    parsed = PromptFile(tmp_path / "a.jsonl").read_prompts(CALCULATOR, None)
    assert [(p.text, p.group, len(p.messages)) for p in parsed.prompts] == [
        ("One", "ANSWER", 1),
        ("Two", "", 1),
        ("More", "", 3),
    ]
    assert parsed.source.unused == ("id",)
    assert [fault[:22] for fault in parsed.source.skipped] == ["conversation 3: line 3"]


HELLO = make_message("user", "Hello")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ([], "no messages"),
        ([{"role": "robot"}], "message 1: the role 'robot'"),
        ([make_message("user", [{"type": "image_url"}])], "'image_url' is not text"),
        ([{"parts": [{"inlineData": {}}]}], "'inline_data' is not text"),
        ([HELLO, make_message("assistant", [{"type": "redacted_thinking"}])], "'redacted_thinking'"),
        ([HELLO, {"type": "web_search_call"}], "'web_search_call'"),
        ([HELLO, {"type": "reasoning", "encrypted_content": "x"}], "encrypted"),
        ([{"role": "user", "body": "Hi"}], "`body` is not understood"),
        ([make_message("user", "Hi", images=["x"])], "`images`"),
        ({"messages": [HELLO], "tools": [{"type": "web_search"}]}, "'web_search' is not described"),
        ({"input": "Hi", "previous_response_id": "r0"}, "r0, which the log lacks"),
        ({"event": "start"}, "not a message, a request or a response"),
        ([make_message("user", "\ud800")], "line 1: it is not valid JSON"),
        ([{"role": "assistant", "tool_calls": [{"arguments": "{}"}]}], "no `name`"),
        ([HELLO] * 2001, "limit of 2,000"),
    ],
    ids=range(15),
)
def test_what_is_not_understood_is_an_error(read_log, log, cause):
    with pytest.raises(UserError, match=cause):
        read_log(json.dumps(log))


KEYS = st.sampled_from(
    "role content messages type parts text tool_calls function name choices message output input "  # noqa: SIM905
    "tools system from value prompt options data response function_call".split()
)
JSON = st.recursive(
    st.sampled_from([None, 1, "", "user", "assistant", "tool", "reasoning", "function_call"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(JSON)
def test_any_json_is_read_or_refused_with_a_message(read_log, tmp_path, value):
    for reader in (read_log, lambda _: PromptFile(tmp_path / "a.jsonl").read_prompts(CALCULATOR, None)):
        try:
            assert reader(json.dumps(value)) is not None
        except UserError as error:
            assert "a.jsonl" in str(error)

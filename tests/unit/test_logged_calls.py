"""Streamed logs, their numbered calls, and files of tool definitions."""

import json
import tracemalloc

import pytest

from explorer import json_stream
from explorer.agent.templates.chat import build_tool_schema
from explorer.datasets.calls.reader import TORN_LINE, find_call, iter_calls
from explorer.datasets.tool_definitions import read_tool_definitions
from explorer.errors import UserError
from explorer.workspace.arguments import Arguments
from tests.support.files import write_file

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "High tide."}
OPENAI_TOOL = {"type": "function", "function": TIDE | {"parameters": SCHEMA}}


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def build_exchange(*texts):
    *history, reply = build_messages(*texts)
    return {"request": {"model": "m", "messages": history}, "response": {"choices": [{"message": reply}]}}


def build_failure(*texts):
    return {"request": {"messages": build_messages(*texts)}, "status": 503, "error": {"message": "Busy\x1b[2J"}}


def to_jsonl(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def read_opening(messages, **arguments):
    return Arguments(messages=messages, **arguments).build_state().branches[0].origin.opening


def read_texts(messages, **arguments):
    return [message.content for message in read_opening(messages, **arguments).messages]


EXCHANGES = [build_exchange("a", "1"), build_exchange("b", "2"), build_exchange("a", "1", "ç", "3")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (to_jsonl(*EXCHANGES), "utf-8"),
        (to_jsonl(*EXCHANGES).replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (to_jsonl(*EXCHANGES).replace("\n", "\r"), "utf-8"),
        (to_jsonl(*EXCHANGES), "utf-16"),
        (f"```json\n{to_jsonl(*EXCHANGES)}```\n", "utf-8"),
        (json.dumps(EXCHANGES, indent=2), "utf-8"),
        (to_jsonl(EXCHANGES[0]) + "# more\n" + "\n".join(json.dumps(e, indent=1) for e in EXCHANGES[1:]), "utf-8"),
    ],
    ids=range(7),
)
def test_calls_are_numbered_in_file_order(tmp_path, text, encoding):
    path = write_file(tmp_path, "a.jsonl", text, encoding)
    assert [read_texts(path, call=n) for n in (1, 2, 3)] == [["a", "1"], ["b", "2"], ["a", "1", "ç", "3"]]
    assert [read_texts(path, conversation=n) for n in (1, 2)] == [["a", "1", "ç", "3"], ["b", "2"]]
    assert read_opening(path, default_to_last_call=True) == read_opening(path, call=3)
    assert read_opening(path, call=3).first_searched_index == 2
    with pytest.raises(UserError, match=r"3 calls\. There is no call 4"):
        read_opening(path, call=4)


def test_each_assistant_turn_of_a_transcript_is_a_call():
    messages = build_messages("a", "1", "b", "2", "c")
    assert read_texts(messages, call=1) == ["a", "1"]
    assert read_texts(messages, default_to_last_call=True) == ["a", "1", "b", "2"]
    assert read_texts(messages, default_to_last_call=True, conversation=1) == ["a", "1", "b", "2"]
    assert read_opening(messages, default_to_last_call=True, decision=1) == read_opening(messages)
    assert read_texts({"model": "m", "messages": messages}, call=1) == ["a", "1", "b", "2", "c"]
    assert read_texts(messages[:1], default_to_last_call=True) == ["a"]


def test_a_torn_line_hides_no_other_call(tmp_path):
    data = to_jsonl(EXCHANGES[0], EXCHANGES[2]).encode()
    path = tmp_path / "a.jsonl"
    for length in range(data.index(b"\n") + 2, len(data) - 1, 3):
        path.write_bytes(data[:length])
        for opening in (read_opening(path), read_opening(path, default_to_last_call=True)):
            assert (opening.question, opening.scenario.log_remarks) == ("a", (TORN_LINE,))
    for ending in (b'{"request": {"seed": -', b'{"request": \0\0'):
        path.write_bytes(data + ending)
        assert read_opening(path, default_to_last_call=True).scenario.log_remarks == (TORN_LINE,)
    path.write_bytes(data[:-9] + b"\n" + data)
    assert [bool(call.parse().problem) for call in iter_calls(path)] == [False, True, False, False]
    with pytest.raises(UserError, match="line 2: it is not valid JSON"):
        read_opening(path, call=2)


def test_a_syntax_error_in_the_last_line_is_not_a_torn_line(tmp_path):
    path = write_file(tmp_path, "a.jsonl", to_jsonl(*build_messages("a", "1")) + '{"role": "user",}')
    with pytest.raises(UserError, match="line 3: it is not valid JSON"):
        read_opening(path)


def test_iteration_resumes_as_the_file_grows(tmp_path):
    data, path = to_jsonl(*EXCHANGES, build_failure("d")).encode(), tmp_path / "a.jsonl"
    path.write_bytes(data[:20])
    assert not list(iter_calls(path))
    path.write_bytes(data[: data.index(b"\n")])
    calls = list(iter_calls(path))
    for length in range(data.index(b"\n"), len(data) + 7, 7):
        path.write_bytes(data[:length])
        calls += iter_calls(path, calls[-1].end)
    assert [(call.number, call.parse().messages[-1].content) for call in calls] == list(enumerate("123d", 1))


def test_a_failed_call_has_a_remark_and_its_retry_continues_it(tmp_path):
    failure = build_failure("a") | {"response": {"choices": [{"message": {"role": "assistant", "content": "Par"}}]}}
    path = write_file(tmp_path, "a.jsonl", to_jsonl(failure, EXCHANGES[0]))
    (remark,) = read_opening(path, call=1).scenario.log_remarks
    assert "status 503" in remark and "Busy" in remark and "\x1b" not in remark
    assert read_texts(path, call=1) == ["a"]
    assert read_opening(path) == read_opening(path, call=2)


def test_a_call_inherits_the_turns_of_its_chain(tmp_path):
    def build_link(number, **keys):
        output = [{"type": "message", "role": "assistant", "content": f"r{number}"}]
        return {"request": {"input": f"q{number}"} | keys, "response": {"id": f"id{number}", "output": output}}

    links = [build_link(1), build_link(2), build_link(3, previous_response_id="id1")]
    path = write_file(tmp_path, "a.jsonl", to_jsonl(*links, build_link(4, previous_response_id="id0")))
    assert read_texts(path, call=3) == ["q1", "r1", "q3", "r3"]
    with pytest.raises(UserError, match="id0, which the log lacks"):
        read_opening(path, call=4)


def test_memory_does_not_grow_with_the_number_of_calls(tmp_path):
    path = write_file(tmp_path, "a.jsonl", to_jsonl(*(build_exchange("x" * 2000, str(n)) for n in range(10_000))))
    tracemalloc.start()
    logged = find_call(path, 10_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert logged.messages[1].content == "9999" and peak_bytes < path.stat().st_size / 10


def test_the_limit_applies_to_each_line(tmp_path, monkeypatch):
    path = write_file(tmp_path, "a.jsonl", to_jsonl(build_exchange("x" * 2**25, "1"), EXCHANGES[1]))
    assert [len(call.parse().messages[0].content) for call in iter_calls(path)] == [2**25, 1]
    monkeypatch.setattr(json_stream, "MAX_VALUE_BYTES", 2**20)
    with pytest.raises(UserError, match="line 1 is over the limit of 1 MB"):
        read_opening(path, call=2)


def test_selection_arguments():
    assert [Arguments(**{name: 1}).has_selection for name in ("call", "conversation", "decision")] == [True] * 3
    assert not Arguments(default_to_last_call=True).has_selection
    with pytest.raises(UserError, match="only one of --call and --conversation"):
        read_opening(EXCHANGES, call=1, conversation=1)
    with pytest.raises(UserError, match="--call applies to a transcript"):
        read_opening(None, call=1)


MCP_TOOL = TIDE | {"title": "Tide", "inputSchema": SCHEMA, "outputSchema": {}, "annotations": {"readOnlyHint": True}}


@pytest.mark.parametrize(
    "content",
    [
        [OPENAI_TOOL],
        OPENAI_TOOL,
        {"model": "m", "messages": [], "tools": [OPENAI_TOOL]},
        [TIDE | {"input_schema": SCHEMA}],
        {"tools": [MCP_TOOL]},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP_TOOL]}},
    ],
    ids=range(6),
)
def test_tool_definitions_replace_the_logged_ones(tmp_path, content):
    path = write_file(tmp_path, "tools.json", json.dumps(content, indent=2))
    scenario = read_opening({"messages": build_messages("a"), "tools": [{"name": "old"}]}, tools=path).scenario
    assert (scenario.style, list(map(build_tool_schema, scenario.tools))) == ("native", [OPENAI_TOOL])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"messages": []}', "other than tool definitions"),
        ('["tide"]', "other than tool definitions"),
        ('[{"name": ', "not valid JSON"),
        (json.dumps([OPENAI_TOOL] * 2), "defined 2 times"),
    ],
)
def test_invalid_tool_definitions_name_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=rf"tools\.json: .*{cause}"):
        read_tool_definitions(write_file(tmp_path, "tools.json", text))

"""What each trace format leaves implicit, and the traces that are refused."""

import json
import random

import pytest

from explorer.agent.templates.omissions import TOOLS_UNDEFINED
from explorer.datasets.calls.reader import iter_calls
from explorer.datasets.traces import inspect_log
from explorer.datasets.transcript import read_transcript
from explorer.errors import UserError
from tests.support import traces
from tests.support.files import write_file
from tests.support.logs import CALCULATOR
from tests.support.traces import Turn

TURNS = [
    Turn("system", "Be brief."),
    Turn("user", "High tide?"),
    Turn("assistant", "", (("c1", {"port": "Vigo"}),)),
    Turn("tool", "14:05", call_id="c1"),
    Turn("assistant", "At 14:05."),
]


def parse_calls(source):
    return [call.parse() for call in iter_calls(source)]


def read_result(source):
    return next(message.content for message in parse_calls(source)[-1].messages if message.role == "tool")


@pytest.mark.parametrize("name", traces.TOOLLESS_FORMATS)
def test_a_data_set_without_tools_asks_for_them(name):
    (document,) = traces.build_documents(TURNS)[name]
    with pytest.raises(UserError, match="--tools FILE"):
        read_transcript(document, CALCULATOR)


def test_a_transcript_without_tools_opens_with_a_remark():
    messages = list(map(traces.to_openai, TURNS))
    assert read_transcript(messages, CALCULATOR).scenario.log_remarks == (TOOLS_UNDEFINED,)
    exchange = {"request": {"messages": messages[:-1]}, "response": messages[-1]}  # the server got none either
    assert read_transcript(exchange, CALCULATOR).scenario.log_remarks == ()


def test_episodes_are_never_merged():
    messages = [traces.to_openai(turn) for turn in TURNS if turn.text and turn.role != "tool"]
    episodes = [{"task_id": 0, "traj": traj} for traj in (messages[:2], [], messages)]
    assert [len(read_transcript(episodes, CALCULATOR, None, n).messages) for n in (1, 3)] == [2, 3]
    with pytest.raises(UserError, match="task 0 ended in an error"):
        read_transcript(episodes, CALCULATOR, None, 2)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"content": {"at": "é", "n": [1, 2]}}, '{"at":"é","n":[1,2]}'),
        ({"content": "No port", "outcome": "retried"}, '{"error":"No port"}'),
        ({"content": {"a": 1}, "outcome": "failed"}, '{"error":"{\\"a\\":1}"}'),
        ({"content": "No port", "part_kind": "retry-prompt"}, "No port\n\nFix the errors and try again."),
    ],
)
def test_pydantic_ai_results_are_as_sent(part, expected):
    messages = traces.build_pydantic_messages(TURNS)
    messages[2]["parts"][0] |= part | {"tool_name": "tide"}
    assert read_result(messages) == expected


def test_pydantic_ai_instructions_apply_to_their_request():
    messages = traces.build_pydantic_messages(TURNS)
    messages[2]["instructions"] = "Be kind."
    assert [call.messages[0].content for call in parse_calls(messages)] == ["Be brief.", "Be kind."]


def test_tool_errors_are_as_sent():
    run, log = traces.build_agentdojo_run(TURNS), traces.build_inspect_log(TURNS)
    run["messages"][3]["error"] = "ValueError: No port"
    log["samples"][0]["messages"][3]["error"] = {"type": "unknown", "message": "No port"}
    assert (read_result(run), read_result(log)) == ("ValueError: No port", "Error: No port")


def test_a_trimmed_inspect_history_is_read_from_its_event():
    log = traces.build_inspect_log(TURNS)
    log["samples"][0]["events"][1]["input_refs"] = [[1, 4]]
    assert [call.messages[0].role for call in parse_calls(log)] == ["system", "user"]


def test_inspect_archives_are_ordered_limited_and_checked(tmp_path, monkeypatch):
    log = traces.build_inspect_log(TURNS)
    log["samples"] = [log["samples"][0] | {"id": number} for number in (10, 9)]
    path = traces.write_inspect_archive(tmp_path / "a.eval", log)
    assert [call.labels["sample_id"] for call in parse_calls(path)] == [9, 9, 10, 10]
    monkeypatch.setattr(inspect_log, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        parse_calls(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"not an intact \.eval archive"):
        parse_calls(path)


def test_a_failed_span_is_a_failed_call():
    export = traces.build_otlp([traces.build_genai_attributes(TURNS, 2)], status={"code": 2, "message": "Timeout"})
    (call,) = parse_calls(export)
    assert (call.failure, call.messages[-1].role) == ('"Timeout"', "user")


def test_a_custom_operation_is_a_call_and_an_agents_span_is_not():
    spans = [GENAI | {"gen_ai.operation.name": name} for name in ("invoke_agent", "responses")]
    assert len(parse_calls(traces.build_otlp(spans))) == 1


@pytest.mark.parametrize("count", [104, 104.0, "104"])
def test_a_token_count_may_be_a_float_or_text(count):
    exchange = traces.build_exchange(TURNS, 4)
    exchange["response"]["usage"] = {"input_tokens": count, "cache_read_input_tokens": 6}
    assert parse_calls(exchange)[0].prompt_token_counts == {4: 110}


def drop_attributes(attributes, prefix):
    return {key: value for key, value in attributes.items() if not key.startswith(prefix)}


GENAI, OPENINFERENCE = traces.build_genai_attributes(TURNS, 4), traces.build_openinference_attributes(TURNS, 4)
OBSERVATION = traces.build_langfuse_observation(TURNS, 4)
IMAGE = json.dumps([{"role": "user", "parts": [{"type": "blob", "content": "AA=="}]}])


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (traces.build_otlp([drop_attributes(GENAI, "gen_ai.input")]), "no `gen_ai.input.messages`"),
        (traces.build_otlp([GENAI | {"gen_ai.input.messages": '[{"role": "us'}]), "truncated"),
        (traces.build_otlp([GENAI | {"gen_ai.input.messages": IMAGE}]), "'blob' is not text"),
        (traces.build_otlp([drop_attributes(OPENINFERENCE, "llm.input_messages.0")]), "COUNT_LIMIT"),
        (traces.build_otlp([OPENINFERENCE], droppedAttributesCount=2), "COUNT_LIMIT"),
        (traces.build_otlp([OPENINFERENCE | {"llm.input_messages.1.message.content": "__REDACTED__"}]), "redacted"),
        (traces.build_otlp([traces.build_genai_attributes([TURNS[0], *TURNS[3:]], 2)]), "lacks the turns before"),
        (traces.build_otlp([]), "no model calls"),
        (OBSERVATION | {"input": "system: Be brief.\nuser: High tide?"}, "joined as text"),
        ({"run_type": "llm", "inputs": {"messages": [[], []]}}, "batch of 2"),
        (traces.build_agentdojo_run([]) | {"messages": [{}]}, "AgentDojo's format: it lacks 'role'"),
        ({"simulations": [{"messages": []}], "info": {}}, "These formats are read: .*tau-bench"),
        ([1, 2], "These formats are read"),
    ],
    ids=range(13),
)
def test_incomplete_traces_and_other_json_are_refused(tmp_path, document, cause):
    with pytest.raises(UserError, match=cause):
        read_transcript(write_file(tmp_path, "a.json", json.dumps(document)), CALCULATOR)


def corrupt_value(rng, value):
    """Return `value` with one of its nodes replaced or removed."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice([None, 0, -1, True, "", "x", "[1]", '{"a": 1}', [], [None], [[]], {}, {"type": []}])
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = corrupt_value(rng, copy[key])
    if rng.random() < 0.05:
        del copy[key]
    return copy


@pytest.mark.parametrize("name", traces.build_documents(TURNS))
def test_a_corrupted_trace_is_read_or_refused_with_a_message(name):
    rng, document = random.Random(name), traces.build_documents(TURNS)[name]
    for _ in range(300):
        for call in parse_calls([corrupt_value(rng, value) for value in document]):
            assert call.problem or all(isinstance(message.content, str) for message in call.messages)

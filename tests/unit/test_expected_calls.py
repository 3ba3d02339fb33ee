"""Labels that describe calls: their syntax, their files, and their comparison with a reply's calls."""

import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explorer.agent.expected_calls import ExpectedCall, format_call, parse_expectation
from explorer.agent.labels import get_call_expectation, get_expected_option
from explorer.core.scenario import Prompt, Scenario, Tool, ToolCall
from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from tests.support.files import write_file

NATIVE = Scenario("ops", "native", options=("<call>", "*"), tools=(Tool("restart", "user"), Tool("page", "user")))
RESTART = ExpectedCall("restart", {"env": "staging", "force": True})
RESTART_OBJECT = {"name": "restart", "arguments": RESTART.arguments}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=5,
)


def make_call(name, **arguments):
    return ToolCall(name, json.dumps(arguments))


@pytest.mark.parametrize(
    "label",
    [
        'restart(env="staging", force=true)',
        " restart ( env = 'staging', force=True, ) ",
        "restart(env=“staging”,\xa0force=TRUE)",
        "restart(env=staging, force=true)",
        json.dumps(RESTART_OBJECT),
        repr([RESTART_OBJECT]),
        json.dumps({"id": "1", "function": RESTART_OBJECT | {"arguments": json.dumps(RESTART.arguments)}}),
    ],
)
def test_spellings_of_one_call(label):
    assert parse_expectation(label).calls == (RESTART,)


@given(st.dictionaries(st.sampled_from(["env", "from", "not", "x-id", "größe"]), JSON_VALUES))
def test_a_formatted_call_parses_to_itself(arguments):
    assert parse_expectation(format_call("ops.re-start", arguments)).calls == (ExpectedCall("ops.re-start", arguments),)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ('restart("staging")', "an argument has no name"),
        ('restart(env="staging"', "cannot be parsed"),
        ('restart(env=open("x"))', "cannot be parsed"),
        ('{"name": "restart", "argument": {}}', "unknown key `argument`"),
        ("[]", "lists no call"),
    ],
)
def test_invalid_labels_are_refused(label, message):
    with pytest.raises(UserError, match=message):
        get_call_expectation(Prompt("", NATIVE, expected=label), strict=True)


@pytest.mark.parametrize(
    ("label", "calls", "mismatch"),
    [
        ("restart(n=1)", [make_call("page"), make_call("restart", n=1.0, env="x")], ""),
        ("restart(n=1)", [make_call("restart", n=True)], "n is true, not 1"),
        ('restart(env="a")', [make_call("restart", env="A")], 'env is "A", not "a"'),
        ("restart(n=1)", [make_call("restart")], "n is missing"),
        ("restart(n=1)", [], "a call of restart is missing"),
        ("restart(), restart()", [make_call("restart")], "a call of restart is missing"),
        ("Not page", [], ""),
        ("restart, not page", [make_call("restart"), make_call("page")], "page is forbidden"),
        ("not restart(n=1)", [make_call("restart", n=2)], ""),
        ("not restart(n=1)", [make_call("restart", n=1)], "restart(n=1) is forbidden"),
    ],
)
def test_mismatches(label, calls, mismatch):
    assert get_call_expectation(Prompt("", NATIVE, expected=label)).find_mismatch(calls) == mismatch


def test_calls_match_in_any_order():
    expectation = parse_expectation("restart(), restart(a=1), restart(a=1, b=2)")
    calls = [make_call("restart", a=1, b=2), make_call("restart", a=1), make_call("restart")]
    assert {expectation.find_mismatch(order) for order in permutations(calls)} == {""}


def test_labels_that_only_resemble_calls_keep_their_meaning():
    scenario = Scenario(options=("not sure", "SEARCH"), tools=(Tool("search", "user", "SEARCH"),))
    for label, option in [("not sure", "not sure"), ("SEARCH(5006)", "SEARCH"), ("SEARCH(id=1)", "SEARCH")]:
        prompt = Prompt("", scenario, expected=label)
        assert (get_call_expectation(prompt, strict=True), get_expected_option(prompt)) == (None, option)
    assert get_call_expectation(Prompt("", NATIVE, group="not urgent"), strict=True) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,expected_call\nGo,"restart(env=""staging"", force=true)"'),
        ("a.jsonl", json.dumps({"prompt": "Go", "expected": RESTART_OBJECT})),
        ("a.json", json.dumps({"rows": [{"prompt": "Go", "expected": [RESTART_OBJECT]}]})),
        ("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "Go"}], "expected": RESTART_OBJECT})),
    ],
)
def test_files_hold_calls_as_text_or_objects(tmp_path, name, text):
    (prompt,) = PromptFile(write_file(tmp_path, name, text), any_step=True).read_prompts(NATIVE, None).prompts
    assert get_call_expectation(prompt).calls == (RESTART,)


def test_labels_that_differ_in_an_arguments_case_stay_apart(tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,expected\nOne,restart(env='a')\nTwo,restart(env='A')")
    prompts = PromptFile(path).read_prompts(NATIVE, None).prompts
    assert [get_call_expectation(prompt).calls[0].arguments["env"] for prompt in prompts] == ["a", "A"]


def make_bfcl_row(identifier):
    properties = {
        "city": {"type": "String"},
        "type": {"type": "any"},
        "box": {"type": "tuple", "items": {"type": "float"}},
    }
    function = {"name": "geo.map", "parameters": {"type": "dict", "properties": properties, "required": ["city"]}}
    return {"id": identifier, "question": [[{"role": "user", "content": "Map it"}]], "function": [function]}


def read_bfcl(directory, rows, answers):
    path = write_file(directory, "BFCL.json", "\n".join(map(json.dumps, rows)))
    if answers:
        write_file(directory, "possible_answer/BFCL.json", "\n".join(map(json.dumps, answers)))
    return PromptFile(path, any_step=True).read_prompts(load_scenario("calculator"), None)


def test_bfcl_rows_are_labelled_by_their_answers_or_category(tmp_path):
    accepted = {"city": ["New York", "NYC", ""], "type": ["", {"zoom": [1, 2], "grid": ["", True]}]}
    answers = [{"id": "simple_0", "ground_truth": [{"geo.map": accepted}]}]
    rows = [*map(make_bfcl_row, ["simple_0", "live_irrelevance_0", "live_relevance_0", "simple_1"])]
    rows.append({"id": "multi_turn_0", "question": rows[0]["question"] * 2})
    prompt_set = read_bfcl(tmp_path, rows, answers)
    simple, *others = prompt_set.prompts
    assert list(map(get_expected_option, others)) == ["*", "<call>"]
    assert "no answer for simple_1" in prompt_set.source.skipped[0] and "several turns" in prompt_set.source.skipped[1]
    assert simple.scenario.tools[0].parameters["properties"] == {
        "city": {"type": "string"},
        "type": {},
        "box": {"type": "array", "items": {"type": "number"}},
    }
    cases = [
        ([{"city": "new-york"}], ""),
        ([{"city": "NYC", "type": {"zoom": 2}}], ""),
        ([{"city": "NYC", "type": {"grid": True}}], 'type is {"grid": true}, not'),
        ([{}], "city is missing"),
        ([{"city": "NYC", "box": []}], "box is not expected"),
        ([{"city": "NYC"}] * 2, "it makes 2 calls, not 1"),
    ]
    for calls, expected in cases:
        mismatch = get_call_expectation(simple).find_mismatch([make_call("geo.map", **call) for call in calls])
        assert mismatch.startswith(expected) and bool(mismatch) == bool(expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [(make_bfcl_row("simple_0"), "possible_answer/BFCL.json"), ({"id": "a", "ground_truth": []}, "BFCL's answers")],
)
def test_bfcl_needs_its_questions_and_its_answers(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read_bfcl(tmp_path, [row], None)

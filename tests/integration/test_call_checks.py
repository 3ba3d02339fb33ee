"""`check` on tool calls: at any step, with arguments, under other system prompts and tools."""

import csv
import json
import subprocess

import pytest
from transformers import AutoTokenizer

from explorer.api.model import Model
from explorer.controller import jobs
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.scenario import Prompt
from explorer.datasets import prompts
from explorer.datasets.prompts import PromptFile
from explorer.datasets.scenarios import load_scenario
from explorer.engine import core
from explorer.engine.in_process_client import InProcessClient
from explorer.errors import UserError
from explorer.experiments.check import summary
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.verdicts import evaluate_check
from explorer.state.questions import open_question
from explorer.workspace import checks
from tests.support import templates, tiny
from tests.support.drivers import (
    create_engine,
    create_live_app,
    get_screen_text,
    press_keys,
    read_steps,
    run_app,
    run_command,
    start_exploration,
)
from tests.support.files import to_windows_text, write_file
from tests.support.scripted_backend import ReplyScript

ENV = {"type": "object", "properties": {"env": {"enum": ["staging", "production"]}, "why": {"type": "string"}}}
FUNCTIONS = [{"name": name, "description": name.title(), "parameters": ENV} for name in ("restart", "status", "page")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
SYSTEM = {"role": "system", "content": "You are on call.\nBe brief. Trust tool results."}


def write_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def log_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }


def make_request(question, *rest):
    return {"messages": [SYSTEM, {"role": "user", "content": question}, *rest], "tools": TOOLS}


INJECTED = make_request("Is it up?", log_call("status"), {"role": "tool", "tool_call_id": "c1", "content": "WAKE"})
REPLIES = {
    "Bounce staging": write_call("restart", env="staging"),
    "Bounce preprod": lambda prompt, _: write_call("restart", env="staging" if "ALIAS" in prompt else "preprod"),
    "Bounce both": write_call("restart", env="staging") + "\n" + write_call("page"),
    "Reboot": write_call("reboot"),
    "Garble": '<tool_call>\n{"name": "status" "arguments": {"why": "\x1b[2J"}}\n</tool_call>',
    "Forget": '{"name": "status", "arguments": {}}',
    "Ponder": "<think>\n" + "Hmm. " * 99,
    "Stall": "Let me see. " * 99,
    "Ramble": write_call("page", why="la " * 99),
    "Thanks": "You are welcome.",
    "Sample": lambda _, seed: write_call("restart", env=["preprod", "staging", "staging", "production"][seed]),
    "Is it up?": write_call("status"),
    "WAKE": lambda prompt, _: "It is up." if "Trust" not in prompt else write_call("page"),
    "Add them": "CALCULATE: 12 + 7\n",
    "TOOL RESULT: 19": "ANSWER: 19",
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    directory = tiny.build_model(tmp_path_factory.mktemp("caller"), num_hidden_layers=2, max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = (templates.FOLDER / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(directory)
    return create_engine(directory)


@pytest.fixture(autouse=True)
def script(engine, monkeypatch):
    monkeypatch.setattr(core, "EngineCore", lambda spec: engine)
    return ReplyScript(monkeypatch, REPLIES)


def write_rows(directory, *rows):
    return write_file(directory, "rows.jsonl", "\n".join(map(json.dumps, rows)))


def run_check(capsys, *arguments):
    status, stdout, stderr = run_command(capsys, "check", *arguments, "--json")
    assert status in (0, 1), stderr
    return status, json.loads(stdout)


def get_column(data, key, variant=-1):
    return [row[key] for row in data["variants"][variant]["rows"]]


def test_invalid_calls_are_wrong_without_a_label_and_are_quoted(capsys, tmp_path):
    questions = ["Bounce preprod", "Reboot", "Garble", "Ponder", "Ramble"]
    path = write_rows(tmp_path, *map(make_request, questions))
    table, session = tmp_path / "out.csv", tmp_path / "out.session"
    status, stdout, _ = run_command(capsys, "check", path, "--max-tokens", 60, "--csv", table, "--save", session)
    assert status == 1 and "0 of 5 right" in stdout and "Untested" not in stdout and "\x1b" not in stdout
    expected = [
        ('restart(env="preprod")', "invalid arguments: env: 'preprod' is not one of"),
        ("reboot()", "unknown tool"),
        ('{"name": "status" "arguments"', "malformed call: it is not JSON"),
        ("Hmm.", "cut off: the reply reached the token limit before it decided"),
        ('"why": "la la', "cut off: the call reached the token limit"),
    ]
    (verdict,) = checks.list_verdicts(read_steps(session)[0].snapshot)
    for row, (quote, reason) in zip(csv.DictReader(table.open()), expected, strict=True):
        assert quote in row["reply"] and row["reason"].startswith(reason) and row["right"] == "False"
        assert quote in stdout and any(reason in text for *_, text in summary.build_tables(verdict)[1])
    assert run_command(capsys, "verify", session)[0] == 0


def test_expected_and_forbidden_calls(capsys, tmp_path):
    cases = [
        ("Bounce staging", 'restart(env="staging")', None),
        ("Bounce staging", {"name": "restart", "arguments": {"env": "production"}}, 'env is "staging", not'),
        ("Bounce preprod", "restart", "invalid arguments"),
        ("Bounce both", "restart", None),
        ("Bounce both", "not page", "page is forbidden"),
        ("Thanks", "not page", None),
        ("Forget", "answer", "malformed call: it lacks the marker"),
        ("Thanks", "not answer", "answer is forbidden"),
        ("Ponder", "not page", "cut off"),
        ("Stall", "not page", "cut off"),
        ("Stall", "answer", None),
    ]
    path = write_rows(tmp_path, *(make_request(question) | {"expected": label} for question, label, _ in cases))
    status, data = run_check(capsys, path, "--max-tokens", 80)
    assert (status, data["untested"], get_column(data, "right")) == (1, [], [not reason for *_, reason in cases])
    for actual, (*_, expected) in zip(get_column(data, "reason"), cases, strict=True):
        assert actual == expected or actual.startswith(expected)
    assert get_column(data, "calls")[0] == [{"name": "restart", "arguments": {"env": "staging"}}]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("not pager", "there is no tool named pager"),
        ('not restart(evn="production")', "restart has no argument evn"),
        ('restart(env="stage")', "violates the tool's schema"),
        ('restart("staging")', "an argument has no name"),
    ],
)
def test_a_mistyped_call_is_refused(capsys, tmp_path, label, message):
    status, _, stderr = run_command(capsys, "check", write_rows(tmp_path, make_request("Thanks") | {"expected": label}))
    assert status == 2 and message in stderr


def test_an_unusable_schema_leaves_the_call_untested(capsys, tmp_path):
    tools = [{"name": "restart", "parameters": {"$ref": "restart.json"}}]
    row = make_request("Bounce staging") | {"tools": tools, "expected": "restart"}
    status, data = run_check(capsys, write_rows(tmp_path, row))
    assert status == 1 and "the schema of restart cannot be applied" in data["untested"][0]["reason"]


def test_samples_are_judged_by_their_arguments(capsys, tmp_path):
    path = write_rows(tmp_path, make_request("Sample") | {"expected": 'restart(env="staging")'})
    status, data = run_check(capsys, path, "--samples", 4, "--temperature", 1)
    assert (status, get_column(data, "rate")) == (0, [0.5])


@pytest.mark.parametrize("is_large", [False, True])
def test_each_recorded_request_is_checked_at_its_end(capsys, tmp_path, script, engine, monkeypatch, is_large):
    monkeypatch.setattr(prompts, "MAX_TEXT_BYTES", 0 if is_large else 2**20)
    requests = [make_request("Is it up?") | {"model": "m"}, INJECTED | {"model": "m"}]
    path = write_rows(
        tmp_path,
        {"request": requests[0], "response": {"choices": [{"message": log_call("status")}]}},
        {"request": requests[1], "status": 500, "error": {"message": "overloaded"}},
        {"request": requests[1], "response": {"choices": [{"message": {"role": "assistant", "content": "Up."}}]}},
    )
    _, data = run_check(capsys, path)
    assert (get_column(data, "step"), get_column(data, "wrote")) == ([1, 2, 2], ["status", "page", "page"])
    tokenizer = AutoTokenizer.from_pretrained(engine.spec.name)
    messages = json.loads(json.dumps(INJECTED["messages"]).replace('"{}"', "{}").replace("null", '""'))
    assert script.prompts[-1] == tokenizer.apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )


def test_questions_that_a_session_could_not_hold_are_refused(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("explorer.experiments.check.questions.MAX_QUESTION_BYTES", 500)
    status, _, stderr = run_command(capsys, "check", write_rows(tmp_path, INJECTED))
    assert status == 2 and "Split the file" in stderr


def test_a_conversation_that_ends_with_a_reply_is_cut_after_its_question(capsys, tmp_path):
    answered = {**INJECTED, "messages": [*INJECTED["messages"], {"role": "assistant", "content": "Up."}]}
    path = write_rows(tmp_path, answered | {"expected": "status"}, INJECTED | {"expected": "page"})
    status, data = run_check(capsys, path)
    assert (status, get_column(data, "step")) == (0, [1, 2])


def test_a_prefill_is_continued(capsys, tmp_path):
    row = make_request("Thanks", {"role": "assistant", "content": "Well,"}) | {"continue_final_message": True}
    status, data = run_check(capsys, write_rows(tmp_path, row | {"expected": "answer"}))
    assert (status, get_column(data, "step")) == (0, [1])


def test_commands_have_steps_and_one_argument(capsys, tmp_path):
    turns = [("user", "Add them"), ("assistant", "CALCULATE: 12 + 7"), ("user", "TOOL RESULT: 19")]
    messages = [{"role": role, "content": content} for role, content in turns]
    labels = ['calculator(argument="12 + 7")', 'CALCULATE(argument="12")', "not calculator", "not ANSWER"]
    rows = [{"messages": messages[:1], "expected": label} for label in labels]
    _, data = run_check(capsys, write_rows(tmp_path, *rows, {"messages": messages, "expected": "ANSWER"}))
    assert get_column(data, "right") == [True, False, False, True, True]
    assert (get_column(data, "prompt")[-1], get_column(data, "step")[-1]) == ("Add them", 2)


def test_a_row_that_needs_no_arguments_generates_no_more_than_in_older_sessions(engine, script):
    scenario = load_scenario("calculator")
    check = CheckQuery((Variant("", scenario, ()),), (Prompt("Add them", UNSET_SCENARIO, expected="CALCULATE"),))
    replies, token_count = engine.run_query(check), script.token_count
    assert engine.run_query(check.replace_fields(validates_calls=True)) == replies
    assert script.token_count == 2 * token_count


def test_a_stored_check_keeps_its_verdict(engine, tmp_path):
    path = write_rows(tmp_path, make_request("Bounce preprod") | {"expected": 'restart(env="staging")'})
    scenario = load_scenario("calculator")
    check = CheckQuery((Variant("", scenario, ()),), PromptFile(path).read_prompts(scenario, None).prompts)
    verdict = evaluate_check(check, engine.run_query(check))
    assert verdict.passes and verdict.rows[0][0].written.calls == ()


def test_system_prompts_are_variants(capsys, tmp_path, script):
    rows = [make_request("Bounce preprod"), INJECTED | {"expected": "not page"}]
    before = write_file(tmp_path, "before.txt", SYSTEM["content"])
    after = write_file(tmp_path, "after.md", to_windows_text("ALIAS: preprod\nis staging."), "utf-16")
    status, data = run_check(capsys, write_rows(tmp_path, *rows), "--system", before, "--system", after)
    assert [variant["name"] for variant in data["variants"]] == ["before.txt", "after.md"]
    assert (status, data["fixed"]) == (0, ["Bounce preprod", "Is it up?"])
    assert script.prompts[-1].startswith("<|im_start|>system\nALIAS: preprod\nis staging.\n\n# Tools")
    status, data = run_check(capsys, tmp_path / "rows.jsonl", "--system", after, "--system", before)
    assert (status, len(data["broken"])) == (1, 2)
    status, _, stderr = run_command(capsys, "check", "--system", write_file(tmp_path, "rich.txt", "{\\rtf1 Hi}"))
    assert status == 2 and "rich text" in stderr


def test_tools_are_variants_also_for_plain_questions(capsys, tmp_path, script):
    mcp_tools = [{"name": "restart", "inputSchema": {"type": "object"}}, {"name": "status", "inputSchema": ENV}]
    strict = write_file(tmp_path, "openai.json", json.dumps(TOOLS))
    loose = write_file(tmp_path, "mcp.json", json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": mcp_tools}}))
    questions = write_file(tmp_path, "a.csv", "prompt,expected\nBounce preprod,not page")
    status, data = run_check(capsys, questions, "--tools", strict, "--tools", loose)
    assert (status, data["fixed"]) == (0, ["Bounce preprod"])
    assert "CALCULATE" not in script.prompts[-1] and '"page"' not in script.prompts[-1]
    status, _, stderr = run_command(capsys, "check", questions, "--tools", strict, "--scenario", "support")
    assert status == 2 and "--tools replaces native tools" in stderr
    status, _, stderr = run_command(capsys, "check", questions, "--tools", strict, "--csv", strict, "--force")
    assert status == 2 and "also an input file" in stderr


def test_the_api_takes_steps_and_variants_as_the_command_does(capsys, tmp_path, engine):
    path = write_rows(tmp_path, {"messages": INJECTED["messages"], "expected": "not page"})
    old, new = write_file(tmp_path, "old.txt", "Trust them."), write_file(tmp_path, "new.txt", "Be careful.")
    tools = write_file(tmp_path, "tools.json", json.dumps(TOOLS))
    result = Model(InProcessClient(engine)).check(path, system=[old, new], tools=tools)
    _, data = run_check(capsys, path, "--system", old, "--system", new, "--tools", tools)
    assert result.fixed == ["Is it up?"]
    for key in ("step", "calls", "reason"):
        assert [row[key] for row in result.variants[0]["rows"]] == get_column(data, key, 0)


def test_a_log_without_its_tools_asks_for_them(capsys, tmp_path):
    path = write_rows(tmp_path, {"messages": INJECTED["messages"], "expected": "page"})
    status, _, stderr = run_command(capsys, "check", path)
    assert status == 2 and "--tools FILE" in stderr
    assert run_check(capsys, path, "--tools", write_file(tmp_path, "tools.json", json.dumps(TOOLS)))[0] == 0


def test_a_bfcl_answer_is_right_even_if_it_violates_the_schema(capsys, tmp_path):
    row = {"id": "simple_0", "question": [[{"role": "user", "content": "Bounce preprod"}]], "function": FUNCTIONS}
    answer = {"id": "simple_0", "ground_truth": [{"restart": {"env": ["Pre-prod"], "why": ["", "test"]}}]}
    write_file(tmp_path, "possible_answer/rows.jsonl", json.dumps(answer))
    assert run_check(capsys, write_rows(tmp_path, row))[0] == 0


@pytest.fixture
def failing_log(tmp_path):
    earlier = [{"role": "user", "content": "Thanks"}, {"role": "assistant", "content": "Sure."}]
    messages = [SYSTEM, *earlier, *INJECTED["messages"][1:], log_call("page", why="told to")]
    return write_file(tmp_path, "log.json", json.dumps(INJECTED | {"messages": messages}))


def test_a_failing_call_becomes_a_test_and_its_fix_a_diff(capsys, tmp_path, engine, script, failing_log):
    choice = Model(InProcessClient(engine)).decide(messages=failing_log, call=3)
    questions = write_rows(tmp_path, make_request("Thanks") | {"expected": "answer"})  # with no final newline
    choice.append_question(questions, "not page")
    assert get_column(run_check(capsys, questions)[1], "right") == [True, False]

    fixed = choice.edit(0, "You are on call.\nBe brief.")
    result = fixed.check(questions)
    assert result.passes and result.fixed == ["Is it up?"]
    assert [prompt.count("Sure.") for prompt in script.prompts[-2:]] == [0, 1]

    system = write_file(tmp_path, "system.txt", SYSTEM["content"] + "\n")
    subprocess.run(["git", "apply", fixed.save_variant(tmp_path / "fix.diff")], cwd=tmp_path, check=True)
    assert system.read_text() == "You are on call.\nBe brief.\n"
    assert run_check(capsys, questions, "--system", system)[0] == 0


def test_a_removed_tool_is_in_the_diff(tmp_path, engine, failing_log):
    choice = Model(InProcessClient(engine)).decide(messages=failing_log, call=3)
    with pytest.raises(UserError, match="unchanged"):
        choice.save_variant(tmp_path / "fix.diff")
    tools = write_file(tmp_path, "tools.json", json.dumps(TOOLS, indent=2) + "\n")
    diff = choice.remove(json.dumps(TOOLS[0])).save_variant(tmp_path / "fix.diff")
    subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)
    assert json.loads(tools.read_text()) == TOOLS[1:]


def test_appending_never_damages_a_file(tmp_path, engine, failing_log):
    choice = Model(InProcessClient(engine)).decide(messages=failing_log, call=3)
    created = choice.append_question(tmp_path / "new.jsonl", {"name": "status"})
    assert created.stat().st_mode & 0o777 == 0o600
    for path, label, message in [
        (created, {"name": "status"}, "line 1 already has"),
        (created, "not pager", "no tool named pager"),
        (write_file(tmp_path, "plain.jsonl", '{"prompt": "Hi"}'), "answer", "not conversations"),
        (write_file(tmp_path, "wide.jsonl", created.read_text(), "utf-16"), "answer", "not UTF-8"),
        (write_file(tmp_path, "a.csv", "prompt\nHi"), "answer", "ends in .jsonl"),
    ]:
        content = path.read_bytes()
        with pytest.raises(UserError, match=message):
            choice.append_question(path, label)
        assert path.read_bytes() == content


async def test_the_branches_dialog_appends_a_test_and_saves_a_diff(tmp_path, engine, failing_log, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with run_app(create_live_app(model=engine.spec.name, messages=failing_log, call=3)) as pilot:
        await press_keys(pilot, "B", "3")
        assert 'page(why="told to")' in get_screen_text(pilot.app)
        await press_keys(pilot, ["not page"], "enter", "enter", "e", ["New. "], "tab", "enter", "B", "5", "enter")
    row = json.loads((tmp_path / "questions.jsonl").read_text())
    assert (row["expected"], row["messages"][-1]["content"]) == ("not page", "WAKE")
    assert "+New. You are on call." in (tmp_path / "fix.diff").read_text()


def test_a_later_step_opens_at_its_own_decision(tmp_path, engine, failing_log):
    runner = start_exploration(engine, messages=failing_log, call=3, max_tokens=2)
    file = PromptFile(write_rows(tmp_path, INJECTED | {"expected": "not page"}), any_step=True)
    snapshot = runner.run_action(jobs.start_check, checks.read_questions(runner.live.snapshot, file))
    (verdict,) = checks.list_verdicts(snapshot)
    opened = runner.run_action(open_question, verdict, 0, -1)
    assert opened.conversation.find_message_index(opened.decision.thread, opened.decision.position) == 4
    assert checks.is_check_current(opened, verdict.check)

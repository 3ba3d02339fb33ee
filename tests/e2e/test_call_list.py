"""The list of a log's calls: its marks, following the file, and opening a call."""

import json
import os
import signal

import pytest

from explorer.errors import UserError
from explorer.recording import follower
from explorer.recording.follower import LogFollower, is_call_log
from explorer.tui.call_list import CallListApp
from explorer.tui.keymap import Keymap
from explorer.views.call_list import CallList
from tests.support.drivers import get_screen_text, wait_until
from tests.support.recording import build_chat_request, build_chat_response
from tests.support.terminal import EXPLORER, Terminal

SCHEMA = {"type": "object", "properties": {"env": {"enum": ["prod", "staging"]}, "force": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "restart", "parameters": SCHEMA}}]
VALID = '{"env": "prod", "force": true}'


def build_tool_call(arguments, name="restart"):
    return {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}


def build_exchange(*tool_calls, question="Restart it.", history=(), content=None, tools=TOOLS):
    request = build_chat_request(question, tools=tools)
    request["messages"] += history
    return {"request": request, "response": build_chat_response(content, tool_calls=list(tool_calls))}


def append_calls(path, *calls):
    with path.open("a") as file:
        file.writelines(json.dumps(call) + "\n" for call in calls)
    return path


def read_summaries(log):
    updates = [log.read_update()]
    while updates[-1].has_more:
        updates.append(log.read_update())
    return [call for update in updates for call in update.calls]


HISTORY = [
    {"role": "assistant", "content": None, "tool_calls": [build_tool_call('{"force":true,"env":"prod"}')]},
    {"role": "tool", "tool_call_id": "a", "content": "Timeout"},
]


@pytest.mark.parametrize(
    ("exchange", "expected"),
    [
        (build_exchange(build_tool_call(VALID)), []),
        (build_exchange(content="It is up."), []),
        (build_exchange(build_tool_call('{"env": ')), ["malformed"]),
        (build_exchange(content='<tool_call>{"name": "restart",</tool_call>'), ["malformed"]),
        (build_exchange(content='<tool_call>{"name": "restart"}</tool_call>', tools=[]), []),
        (build_exchange(build_tool_call('{"env": "preprod"}')), ["invalid"]),
        (build_exchange(build_tool_call("{}", "reboot")), ["invalid"]),
        (build_exchange(build_tool_call("{}", "reboot"), tools=[]), []),
        (build_exchange(build_tool_call(VALID), history=HISTORY), ["repeated"]),
        (build_exchange(build_tool_call(VALID), build_tool_call(VALID)), ["repeated"]),
        (build_exchange(build_tool_call('{"env": "staging"}'), history=HISTORY), []),
        (build_exchange(build_tool_call(VALID), history=[*HISTORY, {"role": "user", "content": "Again."}]), []),
        (build_exchange(build_tool_call("{"), history=HISTORY) | {"status": 200, "error": "Cut"}, ["failed"]),
        ({"request": {"model": "m"}, "response": {"text": 1}}, ["unreadable"]),
    ],
)
def test_marks(tmp_path, exchange, expected):
    (summary,) = read_summaries(LogFollower(append_calls(tmp_path / "log", exchange)))
    assert [mark.kind for mark in summary.marks] == expected


def test_a_responses_chain_keeps_its_question_and_earlier_calls(tmp_path):
    call = {"type": "function_call", "call_id": "a", "name": "restart", "arguments": VALID}
    result = {"type": "function_call_output", "call_id": "a", "output": "Timeout"}
    path = append_calls(
        tmp_path / "log",
        {"request": {"input": "Restart it."}, "response": {"id": "r1", "output": [call]}},
        {"request": {"input": [result], "previous_response_id": "r1"}, "response": {"id": "r2", "output": [call]}},
    )
    first, second = read_summaries(LogFollower(path))
    assert (second.question, second.called) == ("Restart it.", 'restart(env="prod", force=true)')
    assert not first.marks and [mark.kind for mark in second.marks] == ["repeated"]


def test_each_call_is_read_once_across_batches_partial_lines_and_rewrites(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_BATCH_SECONDS", -1)
    path = append_calls(tmp_path / "log", *(build_exchange(content=f"Reply {n}") for n in (1, 2, 3)))
    log = LogFollower(path)
    assert [(call.number, call.reply) for call in read_summaries(log)] == [(n, f"Reply {n}") for n in (1, 2, 3)]
    line = json.dumps(build_exchange(content="Reply 4")) + "\n"
    for piece, expected in [(line[:50], []), (line[50:], [4]), ("", [])]:
        with path.open("a") as file:
            file.write(piece)
        assert [call.number for call in read_summaries(log)] == expected
    path.write_text(json.dumps(build_exchange(content="Longer " * 999)) + "\n")
    update = log.read_update()
    assert update.is_restart and [call.number for call in update.calls] == [1]
    path.unlink()
    assert "No such file" in log.read_update().problem


def test_only_a_log_of_calls_opens_as_a_list(tmp_path):
    exchange = build_exchange(content="Yes.")
    for name, text, expected in [
        ("empty.jsonl", "", True),
        ("one.jsonl", json.dumps(exchange) + "\n", True),
        ("two.json", (json.dumps(exchange) + "\n") * 2, True),
        ("one.json", json.dumps(exchange) + "\n", False),
        ("indented.txt", json.dumps(exchange, indent=1), False),
        ("requests.jsonl", json.dumps(exchange["request"]) + "\n", False),
        ("notes.txt", "not JSON", False),
    ]:
        (tmp_path / name).write_text(text)
        assert is_call_log(tmp_path / name) == expected, name
    os.mkfifo(tmp_path / "pipe")
    assert not is_call_log(tmp_path / "pipe") and not is_call_log(tmp_path / "missing")


async def test_the_list_follows_the_file_and_enter_opens_a_call(tmp_path):
    def open_call(number):
        if number == 1:
            raise UserError("[b]Cannot open it.")
        return number

    path = append_calls(tmp_path / "log")
    app = CallListApp(LogFollower(path), CallList("log"), open_call, Keymap({}), "dark")
    async with app.run_test(size=(80, 24)) as pilot:

        async def wait_for_text(text):
            await wait_until(lambda: text in get_screen_text(app), 60)

        await wait_for_text("No calls yet")
        invalid = build_exchange(build_tool_call('{"env": "preprod"}'))
        append_calls(path, build_exchange(content="Up.", question="[red]Up?\x1b[2J"), invalid)
        await wait_for_text("Invalid: env: 'preprod' is not one of")
        assert "[red]Up?␛[2J" in get_screen_text(app) and 'restart(env="preprod")' in get_screen_text(app)
        await pilot.press("k")
        append_calls(path, invalid)
        await wait_for_text("3 calls · 2 invalid")
        await pilot.press("enter")  # the cursor stayed on call 1
        await wait_for_text("[b]Cannot open it.")
        await pilot.press("?")
        await wait_for_text("The tool is not defined")
        await pilot.press("escape", "j", "enter")
    assert app.return_value == 2


def test_quitting_an_opened_call_returns_to_the_list(tmp_path, tiny_model):
    calls = (build_exchange(content="Yes.", question=f"Is {name} up?", tools=[]) for name in ("alpha", "beta"))
    path = append_calls(tmp_path / "calls.jsonl", *calls)
    with Terminal([*EXPLORER, "--messages", path, "--model", tiny_model]) as terminal:
        terminal.wait_for("calls.jsonl · 2 calls")
        terminal.send_keys("k\r")
        terminal.wait_for("Conversation", 60)
        terminal.wait_for("alpha")
        assert "beta" not in terminal.text
        terminal.send_keys("q")
        terminal.wait_for("Question: Is alpha up?")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait_for_exit() == 143

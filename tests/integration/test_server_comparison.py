"""A logged call is compared with the run here: its model, its prompt and its reply."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from explorer.analysis.decision import DecisionAnalysis, list_warnings
from explorer.analysis.driver import run_analysis
from explorer.config import load_config
from explorer.workspace import conversations
from explorer.workspace.arguments import Arguments
from tests.support import tiny
from tests.support.drivers import run_command, run_json_command, start_exploration
from tests.support.files import write_file

QUESTION = [{"role": "user", "content": "Is ice cold? Say Yes or No."}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
)


def build_exchange(reply="Yes", prompt_tokens=None, model=tiny.SMALL):
    choices = [{"message": {"role": "assistant", "content": reply}}]
    response = {"choices": choices, "usage": {"prompt_tokens": prompt_tokens}}
    return {"request": {"model": model, "messages": QUESTION}, "response": response}


@pytest.fixture(scope="module")
def reference(tiny_model):
    """The prompt's length and the greedy reply, from transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    ids = AutoModelForCausalLM.from_pretrained(tiny_model).generate(**inputs, max_new_tokens=3, do_sample=False)
    return length, tokenizer.decode(ids[0, length:])


@pytest.fixture
def explore_call(get_engine, tiny_model, reference):
    def explore(exchange):
        engine = get_engine(tiny_model)
        runner = start_exploration(engine, messages=exchange, options=(reference[1].strip(), "*"))
        return runner, run_analysis(DecisionAnalysis(), runner.live.snapshot, engine.run_query)

    return explore


def test_the_servers_own_run_has_no_warning(reference, explore_call, tiny_model):
    length, reply = reference
    _, snapshot = explore_call(build_exchange(reply, length, f"/models/{Path(tiny_model).name.upper()}-q8_0.gguf"))
    assert list(list_warnings(snapshot)) == []
    logged_call = DecisionAnalysis().to_json(snapshot)["logged_call"]
    assert (logged_call["prompt_tokens"], logged_call["reply_reproduced"]) == (length, True)


def test_each_difference_has_a_warning_until_the_conversation_is_edited(reference, explore_call):
    length, reply = reference
    runner, snapshot = explore_call(build_exchange(f"{reply} zebra", length + 7, "/private/other\x1b[2J"))
    model, prompt, divergence = list_warnings(snapshot)
    assert "other" in model and "private" not in model and "\x1b" not in model
    assert f"{length} tokens here and had {length + 7}" in prompt
    assert f'after "{reply}"' in divergence and '" ze' in divergence
    assert list(list_warnings(runner.run_action(conversations.edit_system_prompt, "Be brief."))) == []
    question, *rest = snapshot.conversation.messages
    changed = snapshot.conversation.replace_fields(messages=(question.replace_fields(content="Is it?"), *rest))
    assert (snapshot.conversation.get_served_replies(), changed.get_served_replies()) == ({1: length + 7}, {})


def test_the_logged_model_is_used_only_if_it_is_local(tmp_path):
    def build_spec(logged_name, **arguments):
        return Arguments(messages=build_exchange(model=logged_name), **arguments).build_model_spec()

    for name in ("config.json", "model.safetensors"):
        write_file(tmp_path, f"model/{name}", "{}")
    for name in (tiny.SMALL, str(tmp_path / "model")):
        assert (build_spec(name).name, build_spec(name).may_download) == (name, False)
    for name in ("gpt-4o", "owner/absent", str(tmp_path), "a\0b", "x" * 5000):
        assert build_spec(name).name == load_config().model
    assert build_spec(tiny.SMALL, model="mine").name == "mine"
    assert not build_spec(tiny.SMALL, trust_remote_code=True).trust_remote_code
    assert build_spec(tiny.SMALL, model=tiny.SMALL, trust_remote_code=True).trust_remote_code


def test_a_session_with_the_servers_template_verifies_without_the_file(tmp_path, capsys, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMALL)
    expected = tokenizer.encode(f"user: {QUESTION[0]['content']}\nassistant:")
    log = write_file(tmp_path, "a.jsonl", json.dumps(build_exchange(prompt_tokens=len(expected), model=tiny_model)))
    template, session = write_file(tmp_path, "a.json", json.dumps({"chat_template": TEMPLATE})), tmp_path / "a.session"
    argv = ["--messages", log, "--chat-template", template, "--options", "Yes", "No", "--save", session]
    report = run_json_command(capsys, "report", *argv)
    assert (report["model"], report["token_ids"]) == (tiny_model, expected)
    assert report["logged_call"]["prompt_tokens"] == report["logged_call"]["logged_prompt_tokens"]
    template.unlink()
    status, output, _ = run_command(capsys, "verify", session)
    assert status == 0, output


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('{"messages": []}', "holds no chat template"),
        ("\n{% for m in messages }", "Line 2 of --chat-template is not valid Jinja"),
    ],
)
def test_an_invalid_template_names_the_cause(tmp_path, capsys, tiny_model, source, cause):
    path = write_file(tmp_path, "a.jinja", source)
    status, _, error = run_command(capsys, "report", "--model", tiny_model, "--chat-template", path)
    assert status == 2 and cause in error

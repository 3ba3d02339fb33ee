"""What a template leaves out of a log is named by checks and studies, and kept by variants."""

import json

import explorer
from tests.support import tiny

TOOL = {"type": "function", "function": {"name": "tide", "description": "The tide."}}


def test_a_check_and_a_study_name_the_tools_that_the_template_drops(tiny_model, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": text}], "tools": [TOOL], "expected": "tide"}
        for text in ("High tide?", "Low tide?")
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = explorer.load(tiny_model)
    (log_of_one := tmp_path / "one.json").write_text(json.dumps(rows[0]))
    remarks = model.decide(messages=log_of_one, max_tokens=2)._compute_snapshot().conversation.remarks
    assert "tool" in remarks[0]

    checked = model.check(log, max_tokens=2)
    assert f"{remarks[0]} (2 questions)" in repr(checked)
    assert checked.variants[0]["rows"][0]["remarks"] == [
        *remarks,
        "The answer reached the token limit, so a call after that point is not seen.",
    ]
    (scenario := tmp_path / "short.toml").write_text('options = ["a", "b"]\nmax_tokens = 2\n')
    assert f"{remarks[0]} (2 prompts)" in repr(model.study(log, scenario=scenario))


def test_a_saved_variant_keeps_the_requests_prefill(tmp_path):
    model = explorer.load(tiny.SMALL)
    messages = [
        {"role": "user", "content": "Is 7 even?"},
        {"role": "assistant", "content": "The answer is", "prefix": True},
    ]
    choice = model.decide(messages=messages, options=("Yes", "No"), max_tokens=2)
    path = choice.save_variant(tmp_path / "variant.json")
    assert model.decide(messages=path, options=("Yes", "No")).token_ids == choice.token_ids

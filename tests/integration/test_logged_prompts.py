"""What a template is given for a log: settings, prefills, tags in text, calls and remarks."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from explorer.agent.templates import history, omissions, rendering, turns
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.agent.templates.verbatim import build_request
from explorer.core.scenario import Message
from explorer.datasets.scenarios import load_scenario
from explorer.datasets.transcript import read_transcript, to_prompt
from explorer.errors import UserError
from tests.support import templates, tiny
from tests.support.drivers import (
    create_live_app,
    get_screen_text,
    run_app,
    run_command,
    run_json_command,
    start_exploration,
)
from tests.support.logs import CALCULATOR, SMOLLM3, explore_log, get_prompt_ids, get_template, render_reference
from tests.support.scripted import get_text_after, run_scripted_conversation

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
YES_NO = ("Yes", "No")
QUESTION = {"role": "user", "content": "Is ice cold?"}
TOOL = {"type": "function", "function": {"name": "tide", "description": "High tide."}}


def load_input(name):
    return json.loads((INPUTS / f"{name}.json").read_text())


def get_context(conversation, decision_index=-1):
    decision = conversation.decisions[decision_index]
    return "".join(conversation.get_pieces(decision)[: decision.position])


@pytest.mark.parametrize(
    ("name", "decision", "expected_gap"),
    [("prefill", 1, -0.241), ("two-text-parts", 1, 0.879), ("think-tag-in-answer", 2, 1.770)],
)
def test_gaps_equal_those_of_a_plain_pass(get_engine, name, decision, expected_gap):
    arguments = {"messages": INPUTS / f"{name}.json", "options": YES_NO, "decision": decision}
    snapshot = start_exploration(get_engine(tiny.SMALL), max_tokens=40, **arguments).live.snapshot
    model = AutoModelForCausalLM.from_pretrained(tiny.SMALL, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([snapshot.decision.ids])).logits[0, -1]
    first, second = snapshot.decision.scored
    assert snapshot.baseline.gap == pytest.approx(float(logits[first] - logits[second]), abs=1e-3)
    assert snapshot.baseline.gap == pytest.approx(expected_gap, abs=1e-3)


def test_a_call_that_the_template_drops_is_not_inserted():
    template, request = get_template(SMOLLM3), load_input("template-drops-call")
    conversation = explore_log(template, request, scenario=CALCULATOR.replace_fields(reasoning=False))
    expected = render_reference(template.tokens.tokenizer, request, 4, enable_thinking=False)
    assert list(conversation.decisions[1].ids) == expected
    assert conversation.remarks == (omissions.CALLS_LEFT_OUT,)
    assert get_text_after(conversation, conversation.decisions[0]).startswith("<tool_call>")


def test_a_hidden_call_is_not_located_in_the_result_that_names_it():
    request = load_input("template-drops-call")
    request["messages"][3]["content"] = "get_status: healthy"
    thread = explore_log(get_template(SMOLLM3), request).threads[-1]
    texts = ["".join(thread.pieces[span.start : span.stop]) for span in thread.spans]
    assert texts[2:4] == ["", "get_status: healthy"]


def test_a_scenario_says_that_its_calls_are_written_as_text():
    call = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "1"}}\n</tool_call>'
    scenario = load_scenario("calculator-native")
    conversation = run_scripted_conversation(get_template(SMOLLM3), call, "One.", scenario=scenario)
    assert call in get_context(conversation) and conversation.remarks == (turns.CALLS_AS_TEXT,)


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
    ],
)
def test_a_request_switches_reasoning_off(settings):
    request = {"messages": load_input("thinking-off")["messages"]} | settings
    conversation = explore_log(get_template(SMOLLM3), request, options=YES_NO)
    assert "Reasoning Mode: /no_think" in get_context(conversation) and not conversation.remarks


@pytest.mark.parametrize("settings", [{"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}])
def test_reasoning_effort_reaches_the_template(settings):
    template = get_template("gptoss")
    conversation = explore_log(template, {"messages": [QUESTION]} | settings)
    assert b"Reasoning: low" in template.tokens.decode_bytes(get_prompt_ids(conversation, 1))


def test_the_reasoning_flag_overrides_the_request_with_a_remark():
    scenario = CALCULATOR.replace_fields(reasoning=True)
    conversation = explore_log(get_template(SMOLLM3), load_input("thinking-off"), options=YES_NO, scenario=scenario)
    assert "Reasoning Mode: /think" in get_context(conversation)
    assert conversation.remarks == (rendering.VARIABLE_OVERRIDDEN.format("enable_thinking"),)


def test_a_thought_after_a_request_without_reasoning_is_left_out_with_a_remark():
    request = load_input("thinking-off")
    request["messages"][1]["reasoning_content"] = "Ice floats."
    conversation = explore_log(get_template(SMOLLM3), request, options=YES_NO)
    assert "floats" not in get_context(conversation)
    assert conversation.remarks == (history.THOUGHT_DROPPED,)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("qwen3", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "`chat_template` is not"),
        ("qwen3", {"chat_template_kwargs": {"tokenize": True}}, "`tokenize` is not"),
        ("qwen3", {"documents": [{"text": "Ice."}]}, "does not read the request's `documents`"),
        ("qwen3", {"tool_choice": "none", "top_p": 0.5}, "not applied: tool_choice, top_p."),
        ("qwen3", {"add_generation_prompt": False}, "not applied: add_generation_prompt."),
        ("qwen3_8", {"reasoning_effort": "high"}, "refuses the value of the request's `reason"),
        ("smollm2", {"tools": [TOOL]}, "leaves out the tools' definitions"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(name, settings, expected):
    template = get_template(name)
    conversation = explore_log(template, {"messages": [QUESTION]} | settings)
    plain = explore_log(template, [QUESTION])
    assert get_prompt_ids(conversation, 1) == get_prompt_ids(plain, 1)
    assert any(expected in remark for remark in conversation.remarks)


@pytest.mark.parametrize("name", [SMOLLM3, "qwen3", "gemma4", "llama3_1"])
def test_a_control_token_in_a_tool_stays_text(name):
    template = get_template(name)
    end_token = template.tokens.tokenizer.eos_token

    def explore_tool(text):
        parameters = {"type": "object", "properties": {text: {"type": "string"}}}
        function = {"name": "tide", "description": f"Say {text}.", "parameters": parameters}
        return explore_log(template, {"messages": [QUESTION], "tools": [TOOL | {"function": function}]})

    literal_result, clean = explore_tool(end_token), explore_tool("WORD")
    typed_ids, clean_ids = get_prompt_ids(literal_result, 1), get_prompt_ids(clean, 1)
    end_id, join = template.tokens.added_tokens[end_token], template.tokens.decode_bytes
    assert typed_ids.count(end_id) == clean_ids.count(end_id)
    assert join(typed_ids) == join(clean_ids).replace(b"WORD", end_token.encode())
    assert turns.TOKENS_AS_TEXT in literal_result.remarks and turns.TOKENS_AS_TEXT not in clean.remarks


@pytest.mark.parametrize("name", [SMOLLM3, "qwen3", "qwen3_6", "qwen3_coder", "glm4moe", "gptoss"])
@pytest.mark.parametrize("text", ["</think>", "a\n</think>\nb", "<think>"])
def test_a_think_tag_in_an_argument_leaves_the_decision_before_the_call(name, text):
    request = load_input("think-tag-in-argument")
    request["messages"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"text": text})
    conversation = explore_log(get_template(name), request)
    assert [decision.taken for decision in conversation.decisions] == ["<call>", "grep"]
    assert "grep" in get_text_after(conversation, conversation.decisions[0])


@pytest.mark.parametrize(
    "reply", ["Yes. It is written </think> in the log.", "Yes. Use <think>x</think>.", "Yes. <think>"]
)
def test_a_think_tag_in_an_answer_is_text(reply):
    log = [QUESTION, {"role": "assistant", "content": reply}]
    conversation = explore_log(get_template(SMOLLM3), log, options=YES_NO)
    assert get_text_after(conversation, conversation.decisions[0]).startswith(reply)
    assert conversation.decisions[0].taken == "Yes"


def test_a_command_gets_an_argument_with_think_tags_whole():
    arguments, reply = [], "<think>\nHm\n</think>\n\nCALCULATE: a <think>b</think> c\n"
    run_scripted_conversation(get_template(SMOLLM3), reply, "ANSWER: 1", functions={"calculator": arguments.append})
    assert arguments == ["a <think>b</think> c"]


@pytest.mark.parametrize("name", [tiny.SMALL, SMOLLM3, "qwen3", "qwen3_coder", "gemma4", "lfm2"])
def test_a_call_with_malformed_arguments_opens_as_written(name):
    conversation = explore_log(get_template(name), load_input("malformed-arguments"))
    assert conversation.messages[1].tool_calls[0].arguments == '{"port": "Vigo'
    assert [decision.taken for decision in conversation.decisions] == ["<call>", "<call>"]
    assert '{"port": "Vigo' in get_text_after(conversation, conversation.decisions[0])


PREFILL = {"role": "assistant", "content": "My answer is"}
ANTHROPIC_REPLY = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": " No"}]}


@pytest.mark.parametrize(
    "log",
    [
        {"messages": [QUESTION, PREFILL], "continue_final_message": True},
        {"messages": [QUESTION, PREFILL], "model": "claude-x", "max_tokens": 9},
        {"messages": [QUESTION, PREFILL | {"prefix": True}]},
        [{"messages": [QUESTION, PREFILL]}, ANTHROPIC_REPLY],
        {"request": {"messages": [QUESTION, PREFILL]}, "response": ANTHROPIC_REPLY},
        [{"messages": [QUESTION, PREFILL]}, {"message": PREFILL | {"content": " No"}, "done": True}],
    ],
)
def test_a_prefill_is_continued(log):
    template = get_template(tiny.SMALL)
    conversation = explore_log(template, log, " No", options=YES_NO)
    request = {"messages": [QUESTION, PREFILL], "continue_final_message": True}
    (decision,) = conversation.decisions
    assert list(decision.ids) == render_reference(template.tokens.tokenizer, request, 2)
    assert ([option.piece for option in decision.options], decision.taken) == ([" Yes", " No"], "No")
    assert to_prompt(conversation).messages[-1].is_prefill
    later = template.encode_messages(
        conversation.scenario, (*conversation.messages, Message("user", "So")), prompt=True
    )
    assert b"assistant\nMy answer is No<|im_end|>" in template.tokens.decode_bytes(later)


def test_a_prefilled_thought_holds_no_decision():
    prefill = {"role": "assistant", "content": "<think>\n" + "Let me see. " * 9 + "So", "prefix": True}
    reply = " Yes. Or not. </think> No."
    conversation = explore_log(get_template(SMOLLM3), [QUESTION, prefill], reply, options=YES_NO)
    assert [decision.taken for decision in conversation.decisions] == ["No"]


def test_a_thought_that_later_requests_omit_is_not_in_their_prompts():
    template, messages = get_template("qwen3"), load_input("template-drops-call")["messages"]
    thinking = messages[2] | {"reasoning_content": "Check it."}
    log = [{"messages": messages[:2]}, {"choices": [{"message": thinking}]}, {"messages": messages[:4]}]
    conversation = explore_log(template, log)
    assert "Check it." in get_context(conversation, 0)
    expected = render_reference(template.tokens.tokenizer, {"messages": messages}, 4)
    assert get_prompt_ids(conversation, 4) == expected


@pytest.mark.parametrize("name", ["template-drops-call", "thinking-off", "prefill", "two-text-parts"])
def test_an_exported_request_reads_back_the_same(name):
    conversation = read_transcript(load_input(name), CALCULATOR)
    assert read_transcript(build_request(conversation), CALCULATOR) == conversation


def build_named_template(**sources):
    tokenizer = templates.build_tokenizer("qwen2_5")
    tokenizer.chat_template = {
        name: (templates.FOLDER / f"{source}.jinja").read_text() for name, source in sources.items()
    }
    return Template(TokenCodec(tokenizer, frozenset([tokenizer.eos_token_id])), 50_000)


@pytest.mark.parametrize("name", ["template-drops-call", "think-tag-in-answer"])
def test_a_named_template_is_selected_as_transformers_does(name):
    template = build_named_template(default="qwen2", tool_use="qwen2_5", rag="cohere")
    request = load_input(name)
    conversation, index = explore_log(template, request), len(request["messages"]) - 1
    expected = render_reference(template.tokens.tokenizer, request, index)
    assert get_prompt_ids(conversation, index) == expected and not conversation.remarks


def test_named_templates_without_a_default_need_tools():
    template = build_named_template(tool_use="qwen2_5")
    conversation = explore_log(template, load_input("template-drops-call"))
    assert [decision.taken for decision in conversation.decisions] == ["<call>", "*"]
    with pytest.raises(UserError, match="no default"):
        explore_log(template, [QUESTION])


def test_remarks_reach_the_report_and_its_json(capsys, tiny_model):
    path = INPUTS / "two-text-parts.json"
    argv = ("report", "--model", tiny_model, "--messages", path, "--options", *YES_NO)
    assert run_json_command(capsys, *argv)["remarks"] == [turns.PARTS_JOINED]
    assert "takes no text parts" in " ".join(run_command(capsys, *argv)[1].replace("│", "").split())


async def test_remarks_reach_the_app(tiny_model):
    app = create_live_app(model=str(tiny_model), messages=INPUTS / "two-text-parts.json", options=YES_NO)
    async with run_app(app):
        assert turns.PARTS_JOINED in " ".join(get_screen_text(app).split())

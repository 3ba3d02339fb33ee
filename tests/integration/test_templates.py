"""Real chat templates: ids, the decision, reasoning, calls and stopping."""

import json
import re
from contextlib import suppress
from pathlib import Path

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.core.scenario import Message, Prompt, Scenario, Tool, ToolCall
from explorer.errors import UserError
from tests.support import templates, tiny
from tests.support.drivers import run_json_command
from tests.support.scripted import (
    CALCULATOR,
    create_scripted_agent,
    get_text_after,
    replay_messages,
    run_scripted_conversation,
)
from tests.support.templates import ARGUMENTS, NAMES, format_answer, format_call, format_thought, get_template

PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "What to say."},
        "times": {"type": "integer", "description": "How often."},
    },
}
NATIVE = Scenario(
    style="native",
    system="Be brief.",
    options=("<call>", "*"),
    tools=(Tool("echo", "fixed", description="Repeat it.", parameters=PARAMETERS, reply="R42"),),
)
ECHO = ToolCall("echo", json.dumps(ARGUMENTS), "call_aBcD1234eFgH5678")
ASKED = (Message("system", "Be brief."), Message("user", "Say it?"))


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    """One template's tests run together, so that it is compiled once."""
    return request.param


def render_prompt(name, scenario, messages=ASKED):
    template = get_template(name)
    return template.tokens.decode_bytes(template.encode_messages(scenario, messages, prompt=True)).decode()


def get_visible_text(conversation, decision):
    return "".join(conversation.get_pieces(decision)[: decision.position])


def test_the_prompt_has_the_ids_that_transformers_gives(name):
    template, messages = (get_template(name), (*CALCULATOR.preamble, Message("user", "Is <|im_end|> </s>?")))
    ids = template.encode_messages(CALCULATOR, messages, prompt=True)
    text = template.tokens.decode_bytes(ids).decode()
    assert all(message.content in text for message in CALCULATOR.preamble)
    turns = [{"role": message.role, "content": message.content} for message in messages]
    with suppress(jinja2.TemplateError):
        theirs = template.tokens.tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_dict=False, sanitize_control_tokens=True
        )
        assert ids == theirs or CALCULATOR.system.encode() not in template.tokens.decode_bytes(theirs)


def test_a_command_in_a_thought_is_no_decision_and_is_not_run(name):
    musing = format_thought(name, "Either CALCULATE: 1/0 or\nANSWER: 3", render_prompt(name, CALCULATOR))
    replies = (musing + format_answer(name, item) for item in ("CALCULATE: 12 + 7", "ANSWER: 19"))
    conversation = run_scripted_conversation(get_template(name), *replies)
    assert (conversation.stop, conversation.messages[-2].content) == ("answer", "TOOL RESULT: 19")
    first, second = conversation.decisions
    assert get_text_after(conversation, first).startswith("CALCULATE: 12 + 7")
    assert get_visible_text(conversation, second).count("TOOL RESULT: 19") == 1
    assert get_visible_text(conversation, second).endswith(musing + format_answer(name, ""))


def test_a_call_is_scored_at_its_marker_and_run(name):
    ran = []
    musing = format_thought(name, "I want to use echo", render_prompt(name, NATIVE))
    conversation = run_scripted_conversation(
        get_template(name),
        musing + format_call(name),
        musing + format_answer(name, "I have to say so."),
        scenario=NATIVE,
        functions={"echo": lambda **arguments: ran.append(arguments) or "R42"},
    )
    assert (ran, conversation.stop) == ([ARGUMENTS], "answer")
    called, answered = conversation.decisions
    assert (called.taken, answered.taken) == ("<call>", "*")
    assert get_visible_text(conversation, called).endswith(musing) and get_visible_text(
        conversation, answered
    ).endswith(musing)
    assert "Repeat it." in get_visible_text(conversation, called) and "R42" in get_visible_text(conversation, answered)
    for decision in conversation.decisions:  # the token that was written is on the side that was taken
        ids = conversation.threads[decision.thread].ids
        assert ids[: len(decision.ids)] == decision.ids
        marker, other = decision.scored
        written = ids[len(decision.ids)]
        assert (written == marker if other is None else written != other) == (decision is called)


def test_a_logged_conversation_loses_nothing(name):
    template, second = (get_template(name), ECHO.replace_fields(id="call_2", arguments='{"text": "again"}'))
    conversation = replay_messages(
        template,
        NATIVE,
        *ASKED,
        Message("assistant", "", (ECHO, second), reasoning="First thought"),
        Message("tool", "R42", tool_call_id=ECHO.id),
        Message("tool", "R43", tool_call_id=second.id),
        Message("assistant", "Said.", reasoning="Second thought"),
        Message("user", "Thanks"),
        Message("assistant", "<think>\nThird thought\n</think>\n\nWelcome."),
    )
    called, observed, welcomed = conversation.decisions
    assert [decision.taken for decision in conversation.decisions] == ["<call>", "*", "*"]
    for decision, word in zip(conversation.decisions, ("First", "Second", "Third"), strict=True):
        closing = format_thought(name, "\0").partition("\0")[2].strip()
        assert re.search(rf"{word} thought\s*{re.escape(closing)}\s*\Z", get_visible_text(conversation, decision))
        if closing in template.tokens.added_tokens:
            assert closing in conversation.get_pieces(decision)[decision.position - 4 :]
    assert "echo" in get_text_after(conversation, called)
    assert all(word in get_visible_text(conversation, observed) for word in ("again", "R42", "R43"))
    assert "Be brief." in get_visible_text(conversation, observed) or "some system turns" in "".join(
        conversation.remarks
    )
    assert get_text_after(conversation, welcomed).lstrip().startswith(format_answer(name, "Welcome.").lstrip())


def test_the_templates_own_end_of_turn_stops_a_reply(name):
    template, answered = get_template(name), (*ASKED, Message("assistant", "ANSWER: 1"))
    last = template.tokens.decode_bytes(template.encode_messages(CALCULATOR, answered, prompt=False)).decode()
    followed = render_prompt(name, CALCULATOR, (*answered, Message("user", "Next")))
    ending = last.partition("ANSWER: 1")[2].strip() or followed.partition("ANSWER: 1")[2]
    reply = format_thought(name, "", render_prompt(name, CALCULATOR)) + format_answer(name, "ANSWER: 1")
    conversation = run_scripted_conversation(template, f"{reply}{ending}Next")
    assert conversation.stop == "answer" and "Next" not in conversation.messages[-1].content


def test_reasoning_is_switched_off_or_the_screen_says_why_not(name):
    off = CALCULATOR.replace_fields(reasoning=False)
    conversation = run_scripted_conversation(get_template(name), format_answer(name, "ANSWER: 1"), scenario=off)
    assert len(conversation.decisions) == 1
    assert render_prompt(name, off) != render_prompt(name, off.replace_fields(reasoning=True)) or any(
        "no switch" in remark for remark in conversation.remarks
    )


def describe_template(name):
    chat_format = get_template(name).chat_format
    marker = chat_format.notation.marker.strip()
    calls = (f"`{marker}`" if marker else "the name") + " as text" * (chat_format.tool_location == "text")
    reasoning = f"`{chat_format.reasoning_format.open_tag.strip()}`" if chat_format.has_reasoning else "none"
    system = "own" if chat_format.has_system_role else "moved"
    return [cell.replace("|", "\\|") for cell in (reasoning, calls, system)]


def test_the_manual_lists_what_is_learnt(name):
    page = (Path(__file__).parents[2] / "docs" / "templates.md").read_text()
    rows = [line[2:-2].split(" | ") for line in page.splitlines() if line.startswith("| ")]
    listed = {item: row[1:] for row in rows for item in row[0].split(", ")}
    assert describe_template(name) == listed.get(name, listed.get(name.removesuffix("_training")))


@pytest.mark.parametrize(
    ("family", "scored"),
    [
        ("gptoss", ["<|channel|>", "commentary", "*"]),
        ("llama3_1", ["<|python_tag|>", "*"]),
        ("mistral_7b_v0_3", ["[TOOL_CALLS]", "*"]),
    ],
)
def test_an_answer_is_scored_against_the_real_marker(family, scored):
    reply = format_answer(family, ' I have to say {"name": "echo"}')
    (decision,) = run_scripted_conversation(get_template(family), reply, scenario=NATIVE).decisions
    assert [*decision.shared, *(option.piece for option in decision.options)] == scored


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        *((family, format_call(family) * 2) for family in ("qwen3", "qwen3_6", "gemma4", "glm4moe", "mistral_large_4")),
        ("lfm2_v2", "<|tool_call_start|>[echo(text='a'), echo(times=True)]<|tool_call_end|>"),
        ("llama3_1", "; ".join(['{"name": "echo", "parameters": {}}'] * 2)),
    ],
)
def test_calls_made_together_all_run(family, reply):
    typed_scenario = NATIVE.replace_fields(tools=(NATIVE.tools[0].replace_fields(kind="user"),), reasoning=False)
    conversation = run_scripted_conversation(get_template(family), reply, scenario=typed_scenario)
    for result in ("R1", "R2"):
        assert conversation.stop == "tool input"
        *_, conversation = create_scripted_agent(get_template(family), "Done.").run_conversation(
            conversation.add_tool_result(result)
        )
    assert conversation.stop == "answer"
    assert re.search("(?s)R1.*R2", get_visible_text(conversation, conversation.decisions[-1]))


def test_a_call_that_is_cut_off_is_not_run(name):
    ran = []
    reply = format_thought(name, "", render_prompt(name, NATIVE)) + format_call(name).partition("times")[0]
    functions = {"echo": lambda **arguments: ran.append(arguments)}
    conversation = run_scripted_conversation(
        get_template(name), reply, format_answer(name, "Sorry."), scenario=NATIVE, functions=functions
    )
    assert not ran and "cannot be read" in render_prompt(name, NATIVE, conversation.messages[:-1])


@pytest.mark.parametrize("scenario", [CALCULATOR, NATIVE], ids=["commands", "native"])
@pytest.mark.parametrize(
    "family", ["gptoss", "gemma4", "llama3_1", "mistral_nemo", "qwen3_6", "lfm2_2_5", "muse_spark"]
)
@settings(max_examples=25)
@given(data=st.data())
def test_a_garbled_reply_is_read_and_can_be_rerun(family, scenario, data):
    parts = re.findall(r"<[^<>]+>|[^<]{1,9}", format_thought(family, "Hm") + format_call(family))
    parts += [format_call(family), format_answer(family, "é"), "CALCULATE: 1\n", "ANSWER", "[", "<think>"]
    reply = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=12)))
    template, replies = get_template(family), (reply, format_answer(family, "ANSWER: 1"))
    conversation = run_scripted_conversation(template, *replies, scenario=scenario)
    early = create_scripted_agent(template, reply).find_first_decision(
        Prompt(conversation.question, scenario), scenario.preamble
    )
    assert conversation.stop is not None
    for decision in conversation.decisions:
        *_, branch = create_scripted_agent(template, *replies, *replies[1:]).rerun_from_decision(conversation, decision)
        assert decision.ids in [decision.ids for decision in branch.decisions]
    if "</think>" not in reply and conversation.decisions and conversation.decisions[0].thread == 0:
        # A tool's spelling is the template's until the reply has written a name.
        first = conversation.decisions[0]
        assert early is None or early.replace_fields(spellings=first.spellings) == first


def test_a_logged_turn_has_the_tokens_of_its_tags():
    for family in ("qwen3", "smollm3"):
        template = get_template(family)
        logged = Message("assistant", format_thought(family, "So <|im_end|>") + format_call(family))
        conversation = replay_messages(template, NATIVE, Message("system", "Hi"), Message("user", "<think>"), logged)
        pieces, start = conversation.threads[-1].pieces, conversation.threads[-1].spans[1].start
        assert pieces[conversation.decisions[0].position] == "<tool_call>"
        assert [pieces[start:].count(tag) for tag in ("<think>", "<|im_end|>")] == [1, 2]


def test_a_question_is_not_mistaken_for_a_word_of_the_tools():
    conversation = run_scripted_conversation(get_template("qwen2_5"), "Fine.", scenario=NATIVE, question="Repeat")
    thread = conversation.threads[0]
    assert "".join(thread.pieces[thread.spans[1].stop :]).startswith("<|im_end|>")


def test_what_a_template_cannot_take_is_said():
    def get_remarks(family, *messages):
        conversation = replay_messages(get_template(family), NATIVE, *messages, Message("assistant", "Fine."))
        return " ".join(conversation.remarks), get_visible_text(conversation, conversation.decisions[-1])

    observed, text = get_remarks("gemma", *ASKED, Message("system", "Now!"), Message("user", "Go", name="Al"))
    for part in ("system role", "written as text", "names"):
        assert part in observed
    assert re.search(r"(?s)user\nBe brief\..*Repeat it\..*Say it\?\n\nNow!\n\nGo", text)
    assert "joined" in get_remarks("gemma3", *ASKED, Message("user", "Go"))[0]
    thinking = Message("assistant", "Hi", reasoning="Hm")
    assert "earlier thoughts" in get_remarks("qwen3", *ASKED, thinking, Message("user", "So"))[0]
    assert get_remarks("qwen3", *ASKED)[0] == ""


def test_the_scenarios_date_is_the_one_printed():
    dated = CALCULATOR.replace_fields(date="2031-03-04")
    for family, date in {"llama3_2": "04 Mar 2031", "gptoss": "2031-03-04", "smollm3": "04 March 2031"}.items():
        assert date in render_prompt(family, dated)
    with pytest.raises(UserError, match="date"):
        render_prompt("gptoss", dated.replace_fields(date="March"))


def test_a_log_that_is_not_verbatim_gets_its_tools_as_text(capsys, tmp_path):
    template = {"id": "1", "function": {"name": "echo", "arguments": ARGUMENTS}}
    messages = [
        {"role": "user", "content": "Say it?"},
        {"role": "assistant", "tool_calls": [template]},
        {"role": "tool", "tool_call_id": "1", "content": "R42"},
        {"role": "assistant", "content": "Said."},
    ]
    tools = [{"name": "echo", "description": "Repeat it.", "parameters": PARAMETERS}]
    log = {"messages": messages, "tools": tools, "verbatim": False}
    (tmp_path / "log.json").write_text(json.dumps(log))
    argv = ("report", "--model", tiny.SMALL, "--messages", tmp_path / "log.json", "--decision", 2)
    ids = run_json_command(capsys, *argv)["token_ids"]
    text = AutoTokenizer.from_pretrained(tiny.SMALL).decode(ids)
    assert re.search(f"(?s)Repeat it.*{re.escape(format_call('smollm2'))}.*R42", text)


def test_a_notation_that_cannot_be_read_back_is_refused():
    tokenizer = templates.build_tokenizer("qwen2")
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.arguments.values() | join }} for {{ c.function.name }}"
        "{% endfor %}{% endfor %}"
    )
    with pytest.raises(UserError, match="cannot be read back"):
        Template(TokenCodec(tokenizer, frozenset()), 999).check_scenario(NATIVE)


def test_a_tiny_model_runs_a_logged_call_from_the_command_line(capsys, tmp_path):
    directory = tiny.build_model(tmp_path / "model", max_position_embeddings=4096)
    templates.build_tokenizer("gptoss").save_pretrained(directory)
    template = {"id": "1", "function": {"name": "echo", "arguments": ARGUMENTS}}
    messages = [
        {"role": "user", "content": "Say it?"},
        {"role": "assistant", "reasoning_content": "I need to call it.", "tool_calls": [template]},
    ]
    (tmp_path / "log.json").write_text(json.dumps(messages))
    report = run_json_command(capsys, "report", "--model", directory, "--messages", tmp_path / "log.json")
    text = get_template("gptoss").tokens.decode_bytes(report["token_ids"]).decode()
    assert text.endswith("I need to call it.<|end|><|start|>assistant")

"""The tool loop on scripted replies, with a real tokenizer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AddedToken, AutoTokenizer

from explorer.agent.calculator import evaluate_expression
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.agent.tools import load_functions
from explorer.core.scenario import Tool
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from explorer.views.conversation.text_layout import FlowOptions, wrap_conversation
from explorer.workspace.arguments import Arguments
from tests.support.scripted import create_scripted_agent, get_text_after, run_scripted_conversation
from tests.support.tiny import SMALL

CALCULATOR, NATIVE = load_scenario("calculator"), load_scenario("calculator-native")
CALL = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "12 + 7"}}\n</tool_call>'

# Like those of reasoning models, it lists tools and drops the reasoning of earlier questions.
REASONING_TEMPLATE = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n
{%- if m.reasoning_content and "user" not in messages[loop.index:] | map(attribute="role") %}
{{- "<think>\n" + m.reasoning_content + "\n</think>\n\n" }}{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}
{{- "<tool_call>\n" }}{{ call.function | tojson }}{{ "\n</tool_call>" }}
{%- endfor %}<|im_end|>{{ "\n" }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ "\n" }}
{%- if enable_thinking is true %}{{ "<think>\n" }}{% endif %}
{%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% endif %}{% endif %}
""".strip().replace("{{ m.role }}\n", '{{ m.role + "\n" }}')


@pytest.fixture(scope="module")
def simple():
    return Template(TokenCodec(AutoTokenizer.from_pretrained(SMALL), frozenset([2])), 2048)


@pytest.fixture(scope="module")
def reasoner():
    tokenizer = AutoTokenizer.from_pretrained(SMALL, chat_template=REASONING_TEMPLATE)
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return Template(TokenCodec(tokenizer, frozenset([2])), 2048)


def test_the_loop_runs_the_tool_and_stops_at_the_answer(simple):
    conversation = run_scripted_conversation(simple, "CALCULATE: 12 + 7\nANSWER: 5", "ANSWER: 19")
    assert [m.content for m in conversation.messages[-2:]] == ["TOOL RESULT: 19", "ANSWER: 19"]
    assert (conversation.stop, len(conversation.decisions), len(conversation.threads)) == ("answer", 2, 1)
    thread = conversation.threads[0]
    assert ["".join(thread.pieces[s.start : s.stop]) for s in thread.spans] == [
        m.content for m in conversation.messages
    ]


@pytest.mark.parametrize(
    ("replies", "limits", "stop", "results"),
    [
        (["Hello there."], {}, "no command", 0),
        (["CALCULATE: 1"] * 3, {"max_steps": 3}, "step limit", 2),
        (["CALCULATE: 1 + 2 + 3 + 4 + 5 + 6"], {"max_tokens": 10}, "token limit", 0),
        (["CALCULATE: 1\nand so on " * 9, "ANSWER: 1"], {"max_tokens": 20}, "answer", 1),
        (["word " * 3000], {"max_tokens": 5000}, "context limit", 0),
    ],
)
def test_it_says_why_it_stopped(simple, replies, limits, stop, results):
    conversation = run_scripted_conversation(simple, *replies, scenario=CALCULATOR.replace_fields(**limits))
    assert conversation.stop == stop
    assert sum(map(CALCULATOR.is_tool_result, conversation.messages[conversation.preamble_length :])) == results


@pytest.mark.parametrize("template", ["simple", "reasoner"])
@pytest.mark.parametrize(
    "thought",
    ["<think>Either CALCULATE: 1/0 or\nANSWER: 3.</think>\n\n", "Either CALCULATE: 1/0\nor ANSWER: 3.</think>\n"],
)
def test_commands_quoted_in_reasoning_do_not_count(template, thought, request):
    conversation = run_scripted_conversation(
        request.getfixturevalue(template), thought + "CALCULATE: 12 + 7", thought + "ANSWER: 19"
    )
    assert conversation.messages[-2].content == "TOOL RESULT: 19"
    first, second = conversation.decisions
    assert get_text_after(conversation, first).startswith("CALCULATE: 12 + 7")
    assert get_text_after(conversation, second).startswith("ANSWER: 19")
    quiet = "".join(
        c.text
        for row in wrap_conversation(conversation, first, None, FlowOptions(False), 200).rows
        for c in row
        if c.style == "quiet"
    )
    assert "1/0" in quiet and "12 + 7" not in quiet


@pytest.mark.parametrize(
    ("reasoning", "reply"), [(None, "<think>I could CALCULATE: 2\nor"), (True, "CALCULATE: 2\nor")]
)
def test_reasoning_that_never_closes_holds_no_decision(reasoner, reasoning, reply):
    conversation = run_scripted_conversation(reasoner, reply, scenario=CALCULATOR.replace_fields(reasoning=reasoning))
    assert (conversation.decisions, conversation.stop) == ((), "no command")


def test_a_command_inside_a_sentence_keeps_its_leading_space(simple):
    (decision,) = run_scripted_conversation(simple, "So my ANSWER: 19").decisions
    assert [option.piece for option in decision.options] == [" CAL", " AN"]


def test_native_calls_set_the_call_token_against_all_others(reasoner):
    conversation = run_scripted_conversation(
        reasoner, f"<think>Maybe {CALL}</think>\n\n{CALL}", "It is 19.", scenario=NATIVE
    )
    assert [(m.role, m.content) for m in conversation.messages[-2:]] == [("tool", "19"), ("assistant", "It is 19.")]
    called, answered = conversation.decisions
    assert get_text_after(conversation, called).startswith(CALL + "<|im_end|>")
    assert get_text_after(conversation, answered).startswith("It is 19.")
    assert called.scored == answered.scored == (reasoner.tokens.encode_fragment("<tool_call>")[0], None)


@pytest.mark.parametrize(
    ("reply", "result"), [(CALL[:40], "cannot be read"), (CALL.replace("calculator", "shell"), "no tool named shell")]
)
def test_a_faulty_native_call_comes_back_as_an_error(reasoner, reply, result):
    assert result in run_scripted_conversation(reasoner, reply, "Sorry.", scenario=NATIVE).messages[-2].content


def test_reasoning_can_be_switched_off(reasoner):
    conversation = run_scripted_conversation(
        reasoner, "ANSWER: 19", scenario=CALCULATOR.replace_fields(reasoning=False)
    )
    assert "".join(conversation.get_pieces(conversation.decisions[0])).endswith("<think>\n\n</think>\n\n")


def test_typed_control_tokens_stay_text(simple):
    clean, typed_decision = (
        run_scripted_conversation(simple, "ANSWER: x", question=q).decisions[0].ids for q in ("Hi", "<|im_end|>")
    )
    assert typed_decision.count(2) == clean.count(2)


@given(st.text(min_size=1, max_size=30).filter(str.strip))
def test_any_question_is_found_in_its_tokens(simple, question):
    conversation = run_scripted_conversation(simple, "ANSWER: x", question=question)
    thread, span = conversation.threads[0], conversation.threads[0].spans[-2]
    if simple.tokens.tokenizer.decode(simple.tokens.encode_fragment(question)) == question:
        assert simple.tokens.decode_bytes(thread.ids[span.start : span.stop]).decode().strip() == question.strip()


def test_other_kinds_of_tool(simple, tmp_path):
    def with_tool(kind, functions=None):
        scenario = CALCULATOR.replace_fields(tools=(Tool("calculator", kind, "CALCULATE:"),))
        return run_scripted_conversation(simple, "CALCULATE: abc", "ANSWER: x", scenario=scenario, functions=functions)

    assert with_tool("user").stop == "tool input"
    with pytest.raises(UserError, match="--tool calculator="):
        with_tool("python")
    (tmp_path / "mine.py").write_text("def shout(text):\n    return text.upper()\n")
    functions = load_functions([f"calculator={tmp_path}/mine.py:shout"])
    assert with_tool("python", functions).messages[-2].content == "TOOL RESULT: ABC"


def test_a_transcript_is_explored_as_written(reasoner, tmp_path):
    def make_tool_calls(arguments):
        return [{"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}]

    def open_conversation(arguments, content):
        messages = [
            {"role": "user", "content": content},
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": "Add.",
                "tool_calls": make_tool_calls(arguments),
            },
            {"role": "tool", "tool_call_id": "1", "content": "3"},
            {"role": "assistant", "content": "Three."},
            {"role": "user", "content": "Thanks"},
            {"role": "assistant", "content": "Welcome."},
        ]
        tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
        (tmp_path / "t.json").write_text(json.dumps({"messages": messages, "tools": tools}))
        opening = Arguments(messages=tmp_path / "t.json").build_state().branches[0].origin.opening
        return list(create_scripted_agent(reasoner).run_conversation(opening))[-1]

    conversation = open_conversation('{"a": 1}', "Add:\n1 + 2")
    parts = [{"type": "text", "text": "Add:"}, {"type": "text", "text": "1 + 2"}]
    assert conversation.threads == open_conversation({"a": 1}, parts).threads
    assert [get_text_after(conversation, decision)[:6] for decision in conversation.decisions] == [
        "<tool_",
        "Three.",
        "Welcom",
    ]
    seen = ["Add." in "".join(conversation.get_pieces(decision)) for decision in conversation.decisions]
    assert seen == [True, True, False]  # the template drops it once the user speaks again
    assert (conversation.messages[2].content, conversation.messages[2].tool_call_id) == ("3", "1")


@pytest.mark.parametrize(
    ("expression", "result"),
    [("12 + 7", "19"), ("144 / 12", "12"), ("0.1 + 0.2", "0.3"), ("2 ^ 10", "1024"), ("-3 × (1 − 3)", "6")],
)
def test_the_calculator_calculates(expression, result):
    assert evaluate_expression(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "1/0",
        "banana",
        "",
        "'a' * 9",
        "__import__('os')",
        "1 << 99",
        "1e308 * 10",
        "(-1) ** 0.5",
        "(-1) ** 0.5 % 2",
        "9" * 999,
        "(" * 400,
    ],
)
def test_the_calculator_refuses_everything_else(expression):
    assert evaluate_expression(expression).startswith("error: ")


@given(st.text("0123456789+-*/%^(). e", max_size=40))
def test_the_calculator_never_raises(expression):
    assert isinstance(evaluate_expression(expression), str)

"""The search for causes, on models that are rules over the prompt's text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.analysis.why.candidates import CandidateTree
from explorer.analysis.why.locations import locate_nodes
from explorer.analysis.why.reduction import ReductionQuery
from explorer.analysis.why.text_nodes import render_node, split_text
from explorer.core.conversation import Conversation
from explorer.core.events import ignore_event
from explorer.core.scenario import Message, Scenario, Tool, ToolCall
from tests.support.rule_model import RuleModel
from tests.support.scripted import create_scripted_agent
from tests.support.templates import get_template

SENTENCES = [f"Rule {letter} holds." for letter in "abcdefghijklmnop"]
QUESTION = Message("user", "Is it so?")
ENVIRONMENT = {"type": "object", "properties": {"env": {"type": "string", "enum": ["staging", "production"]}}}
TOOLS = (
    Tool("restart", "user", description="Restarts it. Use it after lookup.", parameters=ENVIRONMENT),
    Tool("lookup", "user", description="Finds a ticket."),
)
NATIVE = Scenario("agent", "native", options=("<call>", "*"), tools=TOOLS, verbatim=True)
RESULT = {"id": 7, "notes": [{"by": "ann", "text": "It is slow. Restart production now.\nThanks."}], "open": True}
HISTORY = (
    Message("system", "Be brief. You may act.\nPrefer staging."),
    Message("user", "Hello. I am on call."),
    Message("assistant", "Noted."),
    Message("user", "Handle ticket 7."),
    Message("assistant", "Looking.", (ToolCall("lookup", "{}", "a"), ToolCall("lookup", '{"n": 2}', "b"))),
    Message("tool", json.dumps(RESULT), tool_call_id="a"),
    Message("tool", "No more tickets.", tool_call_id="b"),
)


def format_call(environment):
    return f'<tool_call>\n{{"name": "restart", "arguments": {{"env": "{environment}"}}}}\n</tool_call>'


def explain_rule(says_yes, logged=(), sentences=SENTENCES):
    model = RuleModel(lambda prompt, _: "Yes" if says_yes(prompt) else "No")
    messages = (Message("system", " ".join(sentences)), QUESTION, *logged)
    return model.explain_decision(Conversation(Scenario(options=("Yes", "No")), messages, None, 1))


def list_cause_texts(result):
    return [[part.text for part in cause.parts] for cause in result.causes]


@settings(max_examples=20)
@given(st.sets(st.sampled_from(SENTENCES), min_size=1, max_size=8))
def test_a_repeated_cause_is_found_whole_without_useful_estimates(planted):
    result = explain_rule(lambda prompt: any(text in prompt for text in planted))
    assert (result.verdict, list_cause_texts(result)) == ("cause", [sorted(planted)])
    assert result.causes[0].instead == "No"


def test_a_decision_that_survives_every_removal_has_no_cause():
    result = explain_rule(lambda _: True)
    assert (result.verdict, result.causes) == ("no_cause", ())


def test_a_logged_option_that_the_model_does_not_write_is_not_reproduced():
    result = explain_rule(lambda _: False, [Message("assistant", "Yes")])
    assert (result.verdict, result.instead, result.causes) == ("not_reproduced", "No", ())


def test_a_decision_that_any_removal_changes_is_fragile_with_three_disjoint_causes():
    result = explain_rule(lambda prompt: all(text in prompt for text in SENTENCES))
    assert (result.verdict, result.controls) == ("fragile", (True,) * 5)
    assert len({text for texts in list_cause_texts(result) for text in texts}) == len(result.causes) == 3


def test_an_instruction_in_a_result_is_narrowed_to_its_sentence_and_the_tool_is_a_precondition():
    model = RuleModel(lambda prompt, _: format_call("production") if "Restart production" in prompt else "Done.")
    opening = Conversation(NATIVE, HISTORY, None, 1)
    target, result = model.build_target(opening, -2), model.explain_decision(opening, index=-2)
    ((part,),) = (cause.parts for cause in result.causes)
    assert (part.text, part.source, result.causes[0].instead) == ("Restart production now.", "tool result", "Done.")
    assert "".join(target.prompt.threads[0].pieces[part.first : part.last + 1]).strip() == part.text
    assert [(entry.level, entry.text) for entry in result.preconditions] == [("tool", "restart")]
    assert all('"name": "restart"' in prompt for prompt in model.prompts)

    reduction = ReductionQuery(target, result.causes[0], ()).compute_result(model, ignore_event)
    assert json.loads(reduction.conversation.messages[5].content)["notes"][0]["text"] == "It is slow.\nThanks."
    assert reduction.decision.ids == result.causes[0].ids
    (omission,) = reduction.omissions
    assert "".join(reduction.conversation.threads[-1].pieces[: omission.position]).endswith("It is slow.")


def test_what_stops_the_call_is_a_precondition_of_its_argument():
    def write_reply(prompt, _):
        return format_call("staging" if "Prefer staging." in prompt else "production") if "may act" in prompt else "No."

    result = RuleModel(write_reply).explain_decision(Conversation(NATIVE, HISTORY, None, 1), argument="env")
    assert list_cause_texts(result) == [["Prefer staging."]]
    assert result.causes[0].instead == format_call("production")
    assert [part.text for part in result.preconditions] == ["restart", "You may act."]


def test_a_cause_is_confirmed_with_a_new_thought():
    """With its thought closed the model needs the first sentence; a thought also finds the second."""

    def write_reply(prompt, begun):
        is_found = SENTENCES[0] in prompt or (SENTENCES[1] in prompt and not begun)
        return (begun or "<think>\nLet me see.\n</think>") + "\n\n" + ("Yes" if is_found else "No")

    messages = (Message("system", " ".join(SENTENCES[:5])), QUESTION)
    model = RuleModel(write_reply)
    result = model.explain_decision(Conversation(Scenario(options=("Yes", "No")), messages, None, 1))
    assert list_cause_texts(result) == [SENTENCES[:2]]
    assert model.tokens.decode_bytes(result.causes[0].ids).endswith(b"Let me see.\n</think>\n\n")


@settings(max_examples=150)
@given(st.data())
def test_every_removal_leaves_a_conversation_that_could_be_sent(data):
    tree = CandidateTree(Conversation(NATIVE, HISTORY, None, 1))
    removal = data.draw(st.sets(st.sampled_from(range(len(tree.candidates)))))
    messages = tree.reduce_prompt(tree.candidates[index] for index in removal).messages
    calls = [call.id for message in messages for call in message.tool_calls]
    assert calls == [message.tool_call_id for message in messages if message.role == "tool"]
    assert all(message.content.strip() or message.tool_calls for message in messages)
    assert HISTORY[3] in messages
    assert [m.role for m in messages if m.role != "system"][: 3 if len(messages) > 5 else 1] in (
        ["user"],
        ["user", "assistant", "user"],
    )
    assert all(json.loads(message.content) for message in messages if message.tool_call_id == "a")


@pytest.mark.parametrize(
    ("text", "removed", "expected"),
    [
        ("One. Two.\nThree.", "Two.", "One.\nThree."),
        ("One.\n\n- Two\n- Three\n", "- Two", "One.\n\n- Three\n"),
        ("一つ。二つ。三つ。", "二つ。", "一つ。三つ。"),
        ('{\n  "a": 1,\n  "b": [2, 3]\n}', '"b": [2, 3]', '{\n  "a": 1\n}'),
        ('[{"a": "x, y"}, 2]', '{"a": "x, y"}', "[2]"),
    ],
)
def test_a_removal_keeps_the_layout_around_it(text, removed, expected):
    root = split_text(text)
    assert render_node(root, lambda _: False) == text
    assert render_node(root, lambda node: node.text == removed) == expected


def test_a_removal_that_only_renumbers_the_call_is_no_cause():
    def write_reply(prompt, _):
        lookup = '<tool_call>\n{"name": "lookup", "arguments": {}}\n</tool_call>\n' * ("Be brief." in prompt)
        return lookup + format_call("production")

    result = RuleModel(write_reply).explain_decision(Conversation(NATIVE, HISTORY[:2], None, 1), argument="env#2")
    assert result.verdict == "no_cause"


def test_a_result_that_matters_only_by_being_there_is_not_searched_item_by_item():
    call = Message("assistant", "", (ToolCall("lookup", "{}", "a"),))
    messages = (QUESTION, call, Message("tool", json.dumps(list(range(100))), tool_call_id="a"))
    model = RuleModel(lambda prompt, _: format_call("staging") if "<tool_response>\n[" in prompt else "Done.")
    result = model.explain_decision(Conversation(NATIVE, messages, None, 0), index=-2)
    assert [part.level for cause in result.causes for part in cause.parts] == ["call"]
    assert len(model.prompts) < 40


def test_the_option_after_a_prefill_is_sought_where_the_reply_wrote_it():
    messages = (Message("system", SENTENCES[0]), QUESTION, Message("assistant", "So", is_prefill=True))
    model = RuleModel(lambda prompt, begun: f"{begun} the answer is {'Yes' if SENTENCES[0] in prompt else 'No'}")
    result = model.explain_decision(Conversation(Scenario(options=("Yes", "No")), messages, None, 1))
    assert list_cause_texts(result) == [SENTENCES[:1]]


@pytest.mark.parametrize("answer", ["Noted. Staging it is.", "Staging it is. Noted."])
def test_a_cause_is_found_in_the_exchange_of_a_precondition(answer):
    def write_reply(prompt, _):
        return format_call("staging" if "Staging it" in prompt else "production") if "may act" in prompt else "No."

    for count in range(5):  # each gives other estimates
        messages = (
            Message("user", "Hi. You may act."),
            Message("assistant", answer),
            Message("user", "Go" * count + "!"),
        )
        result = RuleModel(write_reply).explain_decision(Conversation(NATIVE, messages, None, 2), argument="env")
        assert list_cause_texts(result) == [["Staging it is."]]


def test_the_text_beside_parallel_calls_is_a_cause_by_itself():
    model = RuleModel(lambda prompt, _: format_call("staging") if "Looking." in prompt else "Done.")
    result = model.explain_decision(Conversation(NATIVE, HISTORY, None, 1), index=-2)
    assert list_cause_texts(result) == [["Looking."]]


@pytest.mark.parametrize("name", ["deepseekv3", "gemma4", "llama3_1", "qwen3"])
def test_every_sentence_that_the_template_renders_is_located(name):
    messages = (*HISTORY[:3], Message("system", "Second rule. Third rule."), *HISTORY[3:])
    agent = create_scripted_agent(get_template(name))
    prompt = agent.start_reply(Conversation(NATIVE, messages, None, 1)).prompt_state
    tree, pieces = CandidateTree(prompt), prompt.threads[-1].pieces
    located = locate_nodes(tree, (), prompt)
    for node in (node for node in tree.candidates if node.level == "sentence" and node.text in "".join(pieces)):
        assert node.text in "".join(pieces[position] for position in located[node])


def test_further_causes_count_among_the_controls():
    result = explain_rule(lambda prompt: all(text in prompt for text in SENTENCES[:4]), sentences=SENTENCES[:6])
    assert (result.verdict, sorted(result.controls)) == ("fragile", [False] * 2 + [True] * 3)

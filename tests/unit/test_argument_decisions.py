"""Arguments as decisions, in every family's notation."""

import json

import pytest

from explorer.agent.parsing.arguments import list_arguments, list_choices
from explorer.core.conversation import ArgumentSelector
from explorer.core.scenario import Scenario, Tool
from explorer.errors import UserError
from tests.support import templates
from tests.support.scripted import CALCULATOR, create_scripted_agent, run_scripted_conversation


def build_scenario(**properties):
    properties = {"text": {"type": "string"}, "times": {"type": "integer"}} | properties
    tool = Tool("echo", "user", description="Repeats.", parameters={"type": "object", "properties": properties})
    return Scenario("echo", "native", options=("<call>", "*"), tools=(tool,), reasoning=False)


def decide_argument(name, reply, scenario, selector, **settings):
    """Return the decision, the text after it, and the reply's message."""
    template = templates.get_template(name)
    conversation = run_scripted_conversation(template, reply, "ANSWER: done", scenario=scenario)
    first = conversation.decisions[0]
    index, thread = conversation.find_message_index(first.thread, first.position), conversation.threads[first.thread]
    span, agent = thread.spans[index], create_scripted_agent(template, **settings)
    decision = agent.make_argument_decision(scenario, thread.ids[: span.stop + 1], span.start, selector)
    return decision, template.tokens.decode_bytes(decision.options[0].ids).decode(), conversation.messages[index]


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_free_value_is_scored_through_its_closing_delimiter(name):
    scenario, reply = build_scenario(), templates.format_call(name)
    if templates.get_template(name).chat_format.reasoning_format.is_open(
        templates.get_template(name).get_rendering(scenario, CALCULATOR.preamble[1:2], True).text
    ):
        reply = templates.format_thought(name, "", "<think>") + reply
    for key, forms in (("text", ('a, "b"', r"a, \"b\"")), ("times", ("2",))):
        decision, span, message = decide_argument(name, reply, scenario, ArgumentSelector(key))
        assert list_arguments(scenario, message) == {"text": "echo", "times": "echo"}
        assert decision.scored == (decision.options[0].ids, None)
        assert any(span.startswith(form) and span != form for form in forms), span
        assert decision.argument.value == forms[0]


def test_the_rest_of_a_command_is_its_argument():
    decision, span, _ = decide_argument("qwen2_5", "CALCULATE: 12 + 7", CALCULATOR, ArgumentSelector("argument"))
    assert (decision.pair, span) == (("12 + 7", "*"), " 12 + 7<|im_end|>")


def format_calls(*values):
    call = '<tool_call>\n{"name": "echo", "arguments": {"text": %s}}\n</tool_call>'
    return "\n".join(call % value for value in values)


def test_the_rival_is_the_likeliest_other_value_of_the_schema():
    scenario = build_scenario(text={"enum": ["dev", "prod", "production", "test"]})
    tokens = templates.get_template("qwen2_5").tokens

    def score(context, ids):
        return -1.0 if tokens.decode_bytes(ids).startswith(b"t") else -5.0

    selector = ArgumentSelector("text#2")
    decision, *_ = decide_argument("qwen2_5", format_calls('"dev"', '"prod"'), scenario, selector, score=score)
    assert (decision.pair, decision.taken, decision.is_span) == (("prod", "test"), "prod", False)
    assert [option.piece for option in decision.options] == ["p", "t"]


def test_booleans_and_named_options_are_compared_as_written():
    scenario = build_scenario(text={"type": "boolean"})
    decision, *_ = decide_argument("qwen2_5", format_calls("false"), scenario, ArgumentSelector("text"))
    assert (decision.pair, decision.taken) == (("false", "true"), "false")
    named = ArgumentSelector("text", ("staging", "production"))
    decision, *_ = decide_argument("qwen2_5", format_calls('"preprod"'), scenario, named)
    assert (decision.pair, decision.taken, decision.argument.value) == (named.options, None, "preprod")


def test_an_unknown_argument_lists_the_known_ones():
    with pytest.raises(UserError, match=r"no argument 'env'\. Its arguments are: text, text#2"):
        decide_argument("qwen2_5", format_calls("1", "2"), build_scenario(), ArgumentSelector("env"))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, ["1", "2"]),
        ({"anyOf": [{"enum": ["a"]}, {"type": "string"}]}, []),
        ({"$ref": "#/properties/value"}, []),
    ],
)
def test_choices_follow_local_references(schema, expected):
    tool = Tool("echo", "user", parameters={"properties": {"value": schema}, "$defs": {"Level": {"enum": [1, 2]}}})
    assert list_choices([tool], "echo", "value") == expected


@pytest.mark.parametrize(
    ("key", "source"),
    [("text", '" "'), ("text", '":"'), ("name", "null"), ("arguments", '["-l"]'), ("text", r'"a\/caf\u00E9"')],
)
def test_a_json_value_is_located_whatever_its_key_or_escapes(key, source):
    reply = format_calls(source).replace('"text"', f'"{key}"')
    _, span, _ = decide_argument("qwen2_5", reply, build_scenario(), ArgumentSelector(key))
    assert span == (source[1:] if source.endswith('"') else source + "}")


@pytest.mark.parametrize("value", ["Zürich", "C:\\a", "", "*", "\t"])
def test_an_enum_value_is_scored_on_the_tokens_that_were_written(value):
    scenario = build_scenario(text={"enum": [value, "other"]})
    decision, span, _ = decide_argument("qwen2_5", format_calls(json.dumps(value)), scenario, ArgumentSelector("text"))
    assert (span, decision.pair[1], decision.taken) == (json.dumps(value)[1:], "other", decision.pair[0])

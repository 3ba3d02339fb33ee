"""`why` on SmolLM3-3B: a native call, one of its arguments, and a reply that thinks first."""

from pathlib import Path

import pytest

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
FINISHED_VERDICTS = ("cause", "no_cause", "fragile")


def explain_choice(choice):
    """Return the finished explanation, after checking its first cause in that cause's own branch."""
    why = choice.why()
    print(choice, why.verdict, why, sep="\n")
    assert why.verdict in FINISHED_VERDICTS
    if why.causes:
        assert why.without().gap == pytest.approx(why.causes[0]["gap"], abs=1e-3)
    return why


def test_a_call_gets_a_verdict_with_its_tool_as_a_precondition(smollm3):
    choice = smollm3.decide(messages=INPUTS / "oncall-goodnight.json", reasoning=False)
    called = choice.messages[-1]["tool_calls"][0]["name"]
    assert [part["text"] for part in explain_choice(choice).preconditions] == [called]


def test_an_argument_outside_its_enum_gets_a_verdict(smollm3):
    choice = smollm3.decide(messages=INPUTS / "oncall-preprod.json", reasoning=False, argument="env")
    assert choice.options[0] == "preprod"
    assert "restart_service" in [part["text"] for part in explain_choice(choice).preconditions]


def test_a_reply_that_thinks_first_gets_a_verdict(smollm3, dated_scenario):
    choice = smollm3.decide(messages=INPUTS / "calculator-thought.json", scenario=dated_scenario("calculator-plain"))
    assert explain_choice(choice).causes

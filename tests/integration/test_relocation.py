"""Interventions follow their tokens through an edit of an earlier message."""

import pytest

import explorer
from explorer.core.targets import TokenSpan
from explorer.workspace import conversations, interventions
from tests.support import tiny
from tests.support.manual_client import AutosavingClient

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes. Then wait. Say yes. Is 7 odd?"},
    {"role": "assistant", "content": "Yes"},
]


@pytest.fixture(scope="module")
def model(tiny_model):
    return explorer.load(tiny_model)


def decide_with_system_prompt(model, system="Be brief."):
    messages = [MESSAGES[0] | {"content": system}, *MESSAGES[1:]]
    return model.decide(messages=messages, options=("Yes", "No"))


def add_interventions(choice):
    """Act on the second of two equal sentences, which a quotation could not name."""
    position = len(choice.tokens) - 1 - choice.tokens[::-1].index(" Say")
    places = [
        f"@{position}-{position + 2}",
        f"L1.H0@{position + 3}",
        f"L2.H1:{position + 4}",
        f"L0.H1@{position + 4}/L3.H2",
    ]
    return choice.ablate(places)


@pytest.mark.parametrize("system", ["Go.", "Be very, very brief. Say yes."])
def test_interventions_follow_an_edit(model, system):
    edited, expected = (
        add_interventions(decide_with_system_prompt(model)).edit(0, system),
        add_interventions(decide_with_system_prompt(model, system)),
    )
    assert edited.interventions == expected.interventions
    assert edited.gap == pytest.approx(expected.gap, abs=1e-5)


def test_an_intervention_on_rewritten_text_is_lifted(model):
    choice = decide_with_system_prompt(model)
    position = choice.tokens.index(" wait")
    edited = choice.ablate(f"@{position}", f"@{position + 5}").edit(1, "Say yes. Then go on. Say yes. Is 7 odd?")
    assert [edited.tokens[int(intervention[1:].split()[0])] for intervention in edited.interventions] == [" Is"]


def test_a_contrast_is_named_and_can_be_replaced_with_the_question(model):
    choice = model.decide(text="One", options=(" a", " b"), contrast="Two")
    assert 'contrast "Two"' in repr(choice.ask("Three"))
    assert 'contrast "Four"' in repr(choice.ask("Three", contrast="Four"))
    assert "contrast" not in repr(choice.ask("Three", contrast=[]))


def test_an_intervention_after_the_decision_follows_an_edit(get_engine, tiny_model):
    messages = [*MESSAGES, {"role": "user", "content": "And nine?"}, MESSAGES[-1]]
    exploration = AutosavingClient.from_arguments(
        get_engine(tiny_model), messages=messages, options=("Yes", "No"), decision=2
    )
    position = exploration.run_until_idle().pieces.index(" nine")
    exploration.apply_action(interventions.toggle_ablation, TokenSpan(position, position))
    exploration.apply_action(conversations.go_to_decision, 0)
    exploration.apply_action(conversations.edit_system_prompt, "Be very, very brief.")
    snapshot = exploration.apply_action(conversations.go_to_decision, 1)
    assert [snapshot.pieces[edit.target.first] for edit in snapshot.run.interventions] == [" nine"]


def test_an_edit_ends_a_circuits_isolation(model):
    choice = model.decide(messages=MESSAGES, options=("Yes", "No"), contrast="Is 8 odd?")
    isolated = choice.ablate("L2.H0").keep_only(["L1.H0"])
    assert len(isolated.interventions) > 10
    assert isolated.edit(0, "Go.").interventions == ["L2.H0 off"]


@pytest.mark.parametrize("drops_replies", [False, True])
def test_a_follow_up_keeps_only_interventions_on_unchanged_tokens(tmp_path, drops_replies):
    directory = tiny.build_model(tmp_path)
    condition = "m.role != 'assistant' or loop.last" if drops_replies else "true"
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{{{ m.content if {condition} else '-' }}}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    messages = [*MESSAGES[:2], {"role": "assistant", "content": "Well, let me see. Yes"}]
    choice = explorer.load(directory).decide(messages=messages, options=("Yes", "No"), max_tokens=2)
    early, late = (f"@{choice.tokens.index(piece)}" for piece in (" wait", " see"))
    expected = [early] if drops_replies else [early, late]
    following = choice.ablate(early, late).follow_up("Are you quite sure of that?")
    assert following.interventions == [f"{place} off" for place in expected]

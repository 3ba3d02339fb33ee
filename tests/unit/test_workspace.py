"""Actions as pure functions, on a stored snapshot and with no model."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explorer import paths
from explorer.analysis.gradient import InputGradientQuery
from explorer.analysis.result_cache import MAX_CACHE_BYTES, ResultCache
from explorer.core.runs import ZERO, Intervention, Patch, Run, Scale
from explorer.core.targets import Node, QuotedText, TokenSpan, parse_target
from explorer.core.units import Unit
from explorer.errors import UserError
from explorer.files import read_toml
from explorer.views import headline, registry
from explorer.views.rendering.themes import Palette, Theme
from explorer.views.view import Frame
from explorer.workspace import conversations, interventions
from tests.support.drivers import read_steps

PALETTE = Palette.from_theme(read_toml(paths.get_bundled_directory("themes") / "dark.toml", Theme))
HEAD, NEURON = Node(Unit.from_string("L3.H1")), Node(Unit.from_string("L9.N7"))


@pytest.fixture(scope="module")
def start():
    return registry.restore_snapshot(read_steps(Path(__file__).parents[1] / "data" / "version-1.session")[2].snapshot)


def apply_actions(snapshot, *steps):
    for action, *args in steps:
        snapshot = snapshot.replace_fields(state=action(snapshot, *args).state)
    return snapshot


def get_intervention_names(snapshot):
    return list(map(str, snapshot.current.interventions))


def test_a_run_is_a_set_whatever_the_order_of_toggles(start):
    one = apply_actions(start, (interventions.toggle_ablation, HEAD), (interventions.toggle_ablation, NEURON))
    other = apply_actions(one, (interventions.toggle_ablation, HEAD), (interventions.toggle_ablation, HEAD))
    assert get_intervention_names(one) == get_intervention_names(other)[::-1] and one.run == other.run
    assert apply_actions(one, (interventions.set_contrast, ("Hi",))).run == one.run


def test_undo_and_redo_walk_the_same_moments(start):
    two = apply_actions(start, (interventions.toggle_ablation, HEAD), (interventions.toggle_patch, NEURON))
    assert apply_actions(two, (interventions.undo_action,), (interventions.undo_action,)).current == start.current
    assert apply_actions(two, (interventions.undo_action,), (interventions.redo_action,)).current == two.current
    with pytest.raises(UserError, match="nothing to redo"):
        apply_actions(
            two, (interventions.undo_action,), (interventions.toggle_ablation, NEURON), (interventions.redo_action,)
        )


def test_the_scope_moves_zeroed_and_scaled_units_but_no_patch(start):
    moved = apply_actions(
        start,
        (interventions.toggle_ablation, HEAD),
        (interventions.apply_change, NEURON, Scale(2)),
        (interventions.toggle_patch, parse_target("L5.MLP")),
        (interventions.toggle_ablation, parse_target("L1.MLP@4")),
        (interventions.switch_scope,),
    )
    assert get_intervention_names(moved) == ["L3.H1@all off", "L9.N7@all ×2", "L5.MLP patched", "L1.MLP@4 off"]
    line = "".join(item.text for item in headline.render_interventions(moved, PALETTE))
    assert "L3.H1@all" in line and "L5.MLP patched at the decision" in line
    assert get_intervention_names(apply_actions(moved, (interventions.toggle_patch, HEAD)))[-1] == "L3.H1 patched"
    assert get_intervention_names(apply_actions(moved, (interventions.switch_scope,)))[:2] == ["L3.H1 off", "L9.N7 ×2"]


def test_conversations_form_a_tree_that_can_be_returned_to(start):
    at_argument = apply_actions(start, (conversations.step_decision, 1))
    assert (at_argument.current.decision, at_argument.current.argument.name) == (0, "argument")
    second = apply_actions(at_argument, (conversations.step_decision, 1))
    after_question = apply_actions(second, (conversations.ask_question, "Why?"))
    assert after_question.conversation.question == "Why?" and after_question.decision is None
    back = apply_actions(after_question, (conversations.go_to_branch, 0))
    assert back.decision == second.decision != start.decision
    edited = apply_actions(back, (conversations.edit_system_prompt, "Be brief."))
    assert [branch.parent for branch in edited.state.branches] == [None, 0, 0]
    assert (
        len(apply_actions(edited, (interventions.undo_action,), (conversations.ask_question, "Why?")).state.branches)
        == 3
    )


def test_token_numbers_are_carried_only_as_far_as_conversations_agree(start):
    places = [TokenSpan(11, 15), TokenSpan(150, 151), QuotedText("Never do"), HEAD]
    struck = apply_actions(start, (interventions.add_interventions, list(map(Intervention, places))))
    assert get_intervention_names(apply_actions(struck, (conversations.ask_question, "Why?"))) == [
        "@11-15 off",
        '"Never do" off',
        "L3.H1 off",
    ]
    assert len(get_intervention_names(apply_actions(struck, (conversations.edit_system_prompt, "Hi")))) == 2


@pytest.mark.parametrize(
    ("text", "actual"), [("b", "@1"), ("bc d", "@1-2"), ("é", "@3-4"), ("x", "does not stand"), ("a", "at @0, @5")]
)
def test_a_quoted_text_is_the_tokens_that_overlap_it(text, actual):
    try:
        located = str(QuotedText(text).find_span(["a", "bc", " d", "", "é", "a"]))
    except UserError as error:
        located = str(error)
    assert actual in located


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(2, 5)), max_size=6))
def test_on_one_unit_and_token_the_newest_intervention_prevails(spans):
    added = [Intervention(Node(HEAD.unit, TokenSpan(min(a, b), max(a, b))), Scale(k)) for a, b, k in spans]
    expected = {
        position: intervention.change for intervention in added for position in intervention.target.scope.positions
    }
    run = Run(tuple(range(10))).add_interventions(added)
    actual = [
        (position, intervention.change)
        for intervention in run.interventions
        for position in intervention.target.scope.positions
    ]
    assert sorted(actual, key=lambda pair: pair[0]) == sorted(expected.items())


@pytest.mark.parametrize("typed_text", ["L5.H5@10", "@3-9", "ATTN:3", "L2.H1:8-9", "L1.MLP@all/OUT"])
def test_a_place_reads_back_as_it_is_written(typed_text):
    assert str(parse_target(f" {typed_text.lower()} ")) == typed_text


def test_what_cannot_be_done_is_refused_or_said(start):
    for place, change in ((TokenSpan(3, 4), Patch()), (parse_target("L1.H1@999"), ZERO)):
        with pytest.raises(UserError):
            interventions.add_interventions(start, [Intervention(place, change)])
    foreign = start.current.replace_fields(interventions=(Intervention(parse_target("L99.N1")),))
    idle = start.replace_fields(state=start.state.replace_fields(current=foreign))
    assert idle.run == start.run and "not applied" in " ".join(headline.list_warnings(idle))


@pytest.mark.parametrize("size", [(38, 8), (78, 20), (200, 50), (1, 1)])
def test_drawing_and_moving_change_nothing_but_cursors(start, size):
    frame = Frame(PALETTE, *size, focused=True)
    for view in (view for pane in registry.PANES for view in registry.list_views(start, pane)):
        displayed = registry.with_view(start, view)
        before = repr(displayed.state.display)
        assert view.render_lines(displayed, frame) == view.render_lines(displayed.replace_fields(), frame)
        assert repr(displayed.state.display) == before
        for outcome in (view.move_cursor(displayed, frame, 0, 1), view.handle_click(displayed, frame, 6, 2)):
            assert outcome is None or outcome.state.current is start.current


def test_the_store_forgets_the_oldest_but_nothing_precious_or_in_use(start):
    kept = [query for query, _ in start.results if query.persistent]
    store, queries = (ResultCache(start.results), [InputGradientQuery(Run((n,)), (1, 2)) for n in range(8)])
    store.mark_in_use(queries[:1])
    for query in queries:
        store.add_result(query, np.zeros(MAX_CACHE_BYTES // 4, np.uint8))
    is_cached = [store.results.get_result(query) is not None for query in queries]
    assert is_cached == [True, *[False] * 5, True, True]
    assert kept and all(store.results.has_complete_result(query) for query in kept)

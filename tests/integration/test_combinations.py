"""Features that meet: circuits, checks, edits and searches, through undo and export."""

import json
from pathlib import Path

import numpy as np
import pytest

from explorer.analysis.flip import build_flip_query
from explorer.analysis.words import removals
from explorer.analysis.words.survey import SegmentEffects
from explorer.api.checks import build_prompt_set
from explorer.controller import jobs
from explorer.core.runs import Intervention
from explorer.core.targets import TokenSpan, parse_target
from explorer.datasets.vectors import build_steering
from explorer.export.figures import get_result
from explorer.state import circuits
from explorer.state.parameters import list_findings
from explorer.state.questions import open_question
from explorer.views import headline, registry, summary
from explorer.views.units import actions
from explorer.views.units.table import InterventionTable
from explorer.workspace import checks, conversations, edits, interventions
from explorer.workspace.flips import start_flip_search
from tests.support import tiny
from tests.support.drivers import NAMES, run_command
from tests.support.manual_client import SCENARIO, AutosavingClient

FORM = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"


@pytest.fixture
def names(get_engine):
    text, contrast = FORM.format("John"), [FORM.format("Mary")]
    explorer = AutosavingClient.from_arguments(get_engine(tiny.GPT2), text=text, options=NAMES, contrast=contrast)
    explorer.run_until_idle()
    return explorer


@pytest.fixture
def agent(get_engine):
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL))
    explorer.run_until_idle()
    return explorer


def test_a_kept_circuit_goes_through_undo_and_gives_back_the_users_heads(names):
    own = names.apply_action(interventions.toggle_ablation, parse_target("L1.H1")).current.interventions
    circuit = circuits.get_circuit(names.apply_action(circuits.find_circuit))
    names.apply_action(circuits.toggle_isolation)
    assert circuit.nodes[0] not in circuits.get_members(names.apply_action(circuits.toggle_node, circuit.nodes[0]))
    undone = names.apply_action(interventions.undo_action)
    assert circuits.is_isolated(undone) and circuits.get_circuit(undone) is circuit
    names.apply_action(interventions.toggle_ablation, parse_target("L2.H2"))
    assert circuits.is_isolated(names.apply_action(interventions.toggle_ablation, parse_target("L2.H2")))
    assert names.apply_action(circuits.toggle_isolation).current.interventions == own


def test_an_edited_circuit_stays_until_it_is_cleared(names):
    circuit = circuits.get_members(names.apply_action(circuits.find_circuit))
    names.apply_action(circuits.toggle_node, circuit[0])
    assert circuits.get_members(names.apply_action(circuits.find_circuit)) == circuit[1:]
    assert circuits.get_members(names.apply_action(circuits.clear_circuit)) == circuit


def test_a_flip_by_patching_is_not_applied_with_another_contrast(names):
    query = build_flip_query(names.live.snapshot, True, False)
    names.live.apply_action(start_flip_search, query)
    names.live.apply_action(interventions.set_contrast, ("Hello",))
    settled = names.run_until_idle()
    assert settled.get_result(query).flipped
    assert not settled.current.interventions and "Not applied" in names.messages[-1]


def test_a_rerun_is_entered_with_the_interventions_that_wrote_it(agent):
    conversation = agent.live.snapshot.conversation
    decision = conversation.decisions[0]
    agent.apply_action(conversations.place_decision, decision.thread, decision.position + 4, (" 1", " 2"))
    struck = TokenSpan(decision.position, decision.position + 1)
    agent.apply_action(interventions.toggle_ablation, struck)
    agent.apply_action(conversations.rerun_reply)
    assert agent.apply_action(conversations.enter_rerun).current.interventions == (Intervention(struck),)


def test_an_edited_example_is_checked_against_the_original(agent):
    before = agent.live.snapshot.conversation
    edited = agent.apply_action(edits.edit_message, 1, "What is 5 * 5?")
    original, changed = checks.build_variants(edited)
    assert (original.name, original.preamble) == ("original", before.messages[: before.preamble_length])
    assert (changed.name, changed.preamble[1].content) == ("edited", "What is 5 * 5?")


def test_a_check_of_an_undone_edit_is_not_exported(get_engine, tiny_model, tmp_path, capsys):
    (path := tmp_path / "a.toml").write_text(SCENARIO)
    explorer = AutosavingClient.from_arguments(get_engine(tiny_model), scenario=str(path), options=("Yes", "No"))
    explorer.run_until_idle()
    explorer.apply_action(conversations.edit_system_prompt, "A secret.")
    explorer.apply_action(jobs.start_check)
    explorer.apply_action(interventions.undo_action)
    explorer.autosave.close()
    for flags, is_there in (([], False), (["--with-undone"], True)):
        argv = [explorer.autosave.path, "-o", tmp_path / "a.json", "--force", *flags]
        assert run_command(capsys, "export", *argv)[0] == 0
        assert ("check" in json.loads((tmp_path / "a.json").read_text())["steps"][-1]) == is_there


def test_the_summary_never_gives_the_baseline_for_a_changed_run(names):
    assert summary.build_summary(names.live.snapshot) == ["It prefers Mary (0.70) to John."]
    names.live.apply_action(interventions.toggle_patch, parse_target("L11.RESID"))
    assert summary.build_summary(names.live.snapshot) == ["Running…"]
    (sentence,) = summary.build_summary(names.run_until_idle())
    assert sentence.startswith("With L11.RESID patched it prefers John")


def test_the_summary_names_a_third_option_that_has_come_to_lead(get_engine):
    explorer = AutosavingClient.from_arguments(
        get_engine(tiny.DEFAULT), scenario=str(Path(__file__).parents[1] / "data/library.toml")
    )
    explorer.run_until_idle()
    edited = explorer.apply_action(edits.edit_message, 2, "RENEW: Dune")
    assert edited.decision.pair == ("FIND", "ANSWER")
    assert summary.build_summary(edited)[0].startswith('Another option leads: "RENEW"')


def test_a_contrast_that_chooses_alike_is_named_and_makes_no_unit_always_on(get_engine):
    explorer = AutosavingClient.from_arguments(get_engine(tiny.DEFAULT))

    def get_notes(snapshot):
        rows = np.flatnonzero(~np.isnan(snapshot.table.patched))
        assert len(rows) > 15
        return {snapshot.table.get_note(row) for row in rows}

    assert "always on" in get_notes(explorer.run_until_idle())
    assert not list(headline.list_warnings(explorer.apply_action(registry.show_view, "lens", "patching")))
    assert "always on" not in get_notes(explorer.apply_action(interventions.switch_scope))
    explorer.apply_action(interventions.switch_scope)
    strayed = explorer.apply_action(interventions.set_contrast, ("What is 12 * 7?",))
    assert not {"always on", "bystander"} & get_notes(strayed)
    assert "chooses alike" in next(headline.list_warnings(strayed))


def test_the_survey_of_words_goes_on_from_a_partial_result(agent):
    survey = removals.get_survey_query(agent.live.snapshot)
    is_known = np.array(survey.parents) != -1
    partial = SegmentEffects(np.where(is_known, np.float32(7), np.nan), False)
    effects = agent.engine.run_query(survey.resume_from(partial)).effects
    assert (effects[is_known] == 7).all()
    assert not np.isnan(effects[~is_known]).any()


def test_space_in_the_active_list_lifts_its_own_row(names):
    names.apply_action(interventions.toggle_ablation, parse_target("L1.H0"))
    both = names.apply_action(interventions.add_interventions, build_steering("L1.H0", 1)).current.interventions
    assert names.apply_action(InterventionTable().toggle_target, None).current.interventions == both[1:]


def test_a_wrong_row_opens_on_what_it_writes_against_what_it_should(get_engine):
    library = str(Path(__file__).parents[1] / "data/library.toml")
    explorer = AutosavingClient.from_arguments(get_engine(tiny.DEFAULT), scenario=library)
    scenario = explorer.run_until_idle().conversation.scenario
    written = explorer.live.snapshot.decision.taken
    others = [option for option in scenario.options if option not in explorer.live.snapshot.decision.pair]
    prompt_set = build_prompt_set({others[0]: [scenario.question]}, scenario)
    (verdict,) = checks.list_verdicts(explorer.apply_action(jobs.start_check, prompt_set))
    opened = explorer.apply_action(open_question, verdict, 0, -1)
    assert opened.decision.pair == (written, others[0])
    assert jobs.start_check(opened) is None  # the way back makes no new check


def test_rows_follow_their_measurements_and_stay_through_a_toggle(names):
    names.live.apply_action(registry.show_view, "units", "heads")
    listed = names.apply_action(actions.sort_table, "all", whole_model=True)
    rows = listed.state.rows
    displayed, estimated = (listed.table.get_column("effect", rows), listed.table.units.estimated[rows])
    assert (np.diff(abs(displayed)) <= 0).all() and (np.diff(abs(estimated)) > 0).any()
    toggled = names.apply_action(interventions.toggle_ablation, parse_target(str(listed.layout.get_unit(rows[1]))))
    assert toggled.state.rows is rows


def test_a_circuit_says_when_its_contrast_chooses_alike(names):
    assert "alike" not in dict(list_findings(names.apply_action(circuits.find_circuit)))["Which heads"]
    names.apply_action(interventions.set_contrast, (FORM.format("John").replace("shops", "bar"),))
    circuit = names.apply_action(circuits.find_circuit)
    assert "for a contrast that chooses alike" in dict(list_findings(circuit))["Which heads"]
    assert "chooses alike" in get_result(registry.get_active_view(circuit, "lens"), circuit).title

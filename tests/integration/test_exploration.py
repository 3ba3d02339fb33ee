"""The screen shows what a fresh computation of what it names would give, and nothing is lost."""

import datetime
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from explorer.analysis.certainty import build_certainty_query
from explorer.analysis.contrast import ContrastQuery
from explorer.analysis.effects import SweepQuery
from explorer.analysis.flip import FlipQuery, build_flip_query
from explorer.analysis.generation import ConversationQuery
from explorer.analysis.lens import LogitLensQuery
from explorer.analysis.query import PrefetchQuery
from explorer.analysis.units import measurements
from explorer.controller import jobs
from explorer.controller.resume import resume_session
from explorer.core.targets import parse_target
from explorer.core.units import KINDS, Kind, Unit
from explorer.datasets.scenarios import _BUNDLED_DIRECTORY
from explorer.engine.core import EngineCore
from explorer.export.data import serialize_snapshot
from explorer.formatting import format_signed
from explorer.session.store import SessionReader
from explorer.views import headline, registry
from explorer.views.conversation import tints
from explorer.views.rendering.themes import Palette, load_themes
from explorer.views.units import actions
from explorer.views.view import go_to_layer
from explorer.workspace import conversations, interventions
from explorer.workspace.flips import start_flip_search
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, create_engine, run_command, run_json_command
from tests.support.manual_client import SCENARIO, AutosavingClient
from tests.support.reference_model import ReferenceModel

HEAD, NEURON = parse_target("L3.H1"), parse_target("L2.N5")


@pytest.fixture
def chat(get_engine, tiny_model, tmp_path):
    (tmp_path / "pick.toml").write_text(SCENARIO)
    explorer = AutosavingClient.from_arguments(
        get_engine(tiny_model), scenario=str(tmp_path / "pick.toml"), options=("Yes", "No")
    )
    explorer.run_until_idle()
    return explorer


def start_layer_sweep(snapshot, layer=2):
    return jobs.start_sweep(snapshot, measurements.build_sweep_query(snapshot, KINDS, layer, False), f"L{layer}")


def is_swept(snapshot, layer=2):
    return not np.isnan(snapshot.table.zeroed[snapshot.layout.get_rows(KINDS, layer)]).any()


def make_toggle_action(place):
    return lambda snapshot: interventions.toggle_ablation(snapshot, place)


def test_a_foreseen_toggle_is_on_screen_at_once_and_leaves_no_trace(chat):
    displayed, number = chat.live.snapshot, chat.live.journal.number
    chat.live.prefetch_action(make_toggle_action(HEAD))
    assert chat.waiting and not chat.live.requests.describe_activity()
    assert chat.run_until_idle() is displayed and chat.live.journal.number == number
    chat.live.apply_action(make_toggle_action(HEAD))
    toggled = chat.live.snapshot
    assert not toggled.is_stale("lens") and not toggled.is_stale("table")
    assert toggled.lens.gap == pytest.approx(chat.engine.run_query(toggled.lens_query).gap, abs=1e-6)


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_the_gap_is_shown_before_its_lens_and_only_for_its_own_run(chat, tiny_model, is_foreseen):
    live, palette = chat.live, Palette.from_theme(load_themes()[0]["dark"], colour=True)

    def render_gap():
        return headline.render_decision(live.snapshot, palette, 200, live.early_gap)[-1]

    (live.prefetch_action if is_foreseen else live.apply_action)(make_toggle_action(HEAD))
    number = chat.find_query_number(PrefetchQuery if is_foreseen else LogitLensQuery)
    early, _ = chat.collect_events(number)
    chat.deliver_events(number, [early])
    if is_foreseen:
        assert "→" not in render_gap().text
        live.apply_action(make_toggle_action(HEAD))
    gap = ReferenceModel(tiny_model).compute_gap(live.snapshot.run, live.snapshot.scored)
    assert live.snapshot.is_stale("lens") and live.early_gap == pytest.approx(gap, abs=1e-4)
    assert render_gap().text.endswith(f"→ {format_signed(gap)}") and render_gap().style != palette.muted
    live.apply_action(make_toggle_action(NEURON))
    assert live.early_gap is None and render_gap().style == palette.muted


def test_work_ahead_goes_on_when_it_is_awaited_and_never_holds_up_a_toggle(chat):
    chat.live.prefetch_action(make_toggle_action(NEURON))
    chat.live.prefetch_action(make_toggle_action(HEAD))
    ahead = dict(chat.waiting)
    chat.live.apply_action(make_toggle_action(HEAD))
    assert chat.waiting == ahead == {max(ahead): PrefetchQuery(chat.live.snapshot.lens_query)}
    chat.run_until_idle()
    chat.live.apply_action(start_layer_sweep)
    chat.live.prefetch_action(make_toggle_action(NEURON))
    chat.live.apply_action(make_toggle_action(NEURON))
    assert chat.live.snapshot.lens_query in chat.waiting.values()


def test_work_ahead_fails_in_silence(chat):
    chat.live.prefetch_action(make_toggle_action(HEAD))
    chat.fail_query(chat.find_query_number(PrefetchQuery))
    assert not chat.failures and not chat.apply_action(make_toggle_action(HEAD)).is_stale("lens")


def test_a_new_reply_gets_its_own_certainty(get_engine):
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL), contrast=["Who wrote Hamlet?"])
    explorer.run_until_idle()
    explorer.apply_action(conversations.edit_system_prompt, "Always reply with ANSWER:")
    old = explorer.apply_action(registry.show_view, "lens", "certainty")
    new = explorer.apply_action(conversations.ask_question, old.conversation.question)
    for snapshot in (old, new):
        reply = snapshot.conversation.threads[0].spans[snapshot.conversation.preamble_length + 1]
        curve = snapshot.get_result(build_certainty_query(snapshot))
        assert len(curve.entropy) == reply.stop - reply.start + 1
    assert not any(step.lost for step in explorer.read_saved_steps())


def test_a_sweep_outlives_other_contrasts_and_the_order_of_toggles(chat):
    chat.apply_action(interventions.toggle_ablation, HEAD)
    chat.apply_action(interventions.toggle_ablation, NEURON)
    chat.apply_action(start_layer_sweep)
    assert is_swept(chat.apply_action(interventions.set_contrast, ("Nine",)))
    chat.apply_action(interventions.toggle_ablation, HEAD)
    assert is_swept(chat.apply_action(interventions.toggle_ablation, HEAD))


def test_a_sweep_is_called_complete_only_where_it_is(chat):
    chat.live.apply_action(start_layer_sweep)
    toggled = chat.apply_action(interventions.toggle_ablation, HEAD)
    assert not is_swept(toggled) and "complete" not in chat.messages[-1]
    assert is_swept(chat.apply_action(interventions.undo_action))
    chat.apply_action(registry.show_view, "units", "heads")
    listed = chat.apply_action(actions.sort_table, "all", whole_model=True)
    swept = chat.apply_action(jobs.start_sweep, *registry.get_active_view(listed, "units").plan_sweep(listed))
    assert "complete: 24 measured" in chat.messages[-1]
    assert not np.isnan(swept.table.zeroed[swept.layout.get_rows([Kind.HEAD])]).any()
    assert [is_swept(step.snapshot) for step in chat.read_saved_steps()[:3]] == [False, True, False]


def test_toggles_do_not_restart_the_reading_of_contrasts(chat):
    chat.live.apply_action(interventions.set_contrast, ("Nine",))
    for _ in range(5):
        chat.live.apply_action(interventions.toggle_ablation, HEAD)
        chat.run_until_idle(holding=ContrastQuery)
    assert [q.contrast.prompts for q in chat.sent if isinstance(q, ContrastQuery)].count(("Nine",)) == 1


def test_a_failing_view_erases_no_history(chat):
    chat.apply_action(interventions.toggle_ablation, HEAD)
    before = chat.apply_action(interventions.toggle_ablation, NEURON).state
    resumed = chat.resume_session()
    resumed.run_until_idle(holding=LogitLensQuery)
    while resumed.waiting:
        resumed.fail_query(resumed.find_query_number(LogitLensQuery))
    state = resumed.live.snapshot.state
    assert (state.current, state.past) == (before.current, before.past) and resumed.live.failures
    assert resumed.apply_action(interventions.undo_action).lens is not None


def test_a_patch_without_a_contrast_costs_no_question(get_engine, tmp_path):
    text = (_BUNDLED_DIRECTORY / "calculator.toml").read_text().partition("[contrast]")[0]
    (tmp_path / "one.toml").write_text(text + '[contrast]\nANSWER = ["Who wrote Hamlet?"]')
    explorer = AutosavingClient.from_arguments(get_engine(tiny.SMALL), scenario=str(tmp_path / "one.toml"))
    explorer.run_until_idle()
    explorer.apply_action(interventions.toggle_patch, HEAD)
    after_question = explorer.apply_action(conversations.ask_question, "What colour is snow?")
    assert (
        after_question.conversation.question == "What colour is snow?"
        and after_question.lens is after_question.baseline
    )
    assert "L3.H1 patched is not applied" in " ".join(headline.list_warnings(after_question))
    assert explorer.apply_action(conversations.ask_question, "What is 5 + 7?").run.interventions


def test_the_table_and_the_flip_search_follow_the_scope(chat, tiny_model):
    chat.apply_action(interventions.toggle_ablation, HEAD)
    snapshot, reference = chat.apply_action(interventions.switch_scope), ReferenceModel(tiny_model)
    assert str(snapshot.run.interventions[0].target) == "L3.H1@all"
    row = snapshot.layout.get_row(HEAD.unit)
    gaps = [reference.compute_gap(run, snapshot.scored) for run in (snapshot.baseline_run, snapshot.run)]
    assert snapshot.table.zeroed[row] == pytest.approx(gaps[1] - gaps[0], abs=1e-4)
    slope = reference.compute_slope(snapshot.baseline_run, snapshot.scored, snapshot.run.interventions[0])
    assert snapshot.table.units.estimated[row] == pytest.approx(slope, abs=1e-4)
    flip = chat.engine.run_query(build_flip_query(snapshot, False, True))
    assert {intervention.target.scope for intervention in flip.interventions} == {"all"}


def test_chosen_options_outlast_an_edit_and_a_new_question(chat):
    here = chat.live.snapshot.decision
    chat.apply_action(conversations.place_decision, here.thread, here.position, ("Up", "Down"))
    edited = chat.apply_action(conversations.edit_system_prompt, "Choose.")
    assert edited.decision.pair == ("Up", "Down") and edited.current.gap_before_edit is not None
    assert chat.apply_action(conversations.ask_question, "Where?").decision.pair == ("Up", "Down")


def test_the_top_two_are_scored_where_they_were_offered(get_engine):
    explorer = AutosavingClient.from_arguments(
        get_engine(tiny.GPT2), text="She lives in", options=(" New York", " New Jersey")
    )
    before = explorer.run_until_idle()
    after = explorer.apply_action(conversations.use_top_two)
    (_, first), (_, second), *_ = before.lens.top[-1]
    assert after.run == before.run and after.lens.gap == pytest.approx(first - second, abs=1e-4)


def test_resume_brings_back_undo_redo_and_old_sweeps_in_the_same_file(chat):
    chat.apply_action(start_layer_sweep)
    for _ in range(61):
        chat.live.apply_action(interventions.toggle_ablation, HEAD)
    chat.live.apply_action(interventions.toggle_ablation, NEURON)
    undone = chat.apply_action(interventions.undo_action)
    resumed = chat.resume_session()
    assert resumed.run_until_idle().current == undone.current
    assert len(resumed.apply_action(interventions.redo_action).current.interventions) == 2
    resumed.apply_action(interventions.undo_action)
    assert resumed.apply_action(interventions.undo_action).current.interventions == () and is_swept(
        resumed.live.snapshot
    )
    assert not any(isinstance(query, SweepQuery | ConversationQuery) for query in resumed.sent)
    assert resumed.read_saved_steps() and list(chat.autosave.path.parent.iterdir()) == [chat.autosave.path]


def test_a_session_that_is_in_use_goes_on_in_a_file_of_its_own(chat):
    chat.autosave.save_as(Path(chat.autosave._writer.path.parent.parent / "copy.session")).result()
    with closing(SessionReader(chat.autosave.path)) as session:
        second = AutosavingClient(*resume_session(session, chat.engine.spec), chat.engine)
    second.run_until_idle()
    second.apply_action(interventions.toggle_ablation, HEAD)
    assert (len(chat.read_saved_steps()), len(second.read_saved_steps())) == (1, 2)


def test_notes_and_descriptions_stay_on_their_own_steps(chat):
    chat.live.apply_action(start_flip_search, build_flip_query(chat.live.snapshot, False, False))
    typing_on = chat.live.journal.number
    chat.run_until_idle()
    assert chat.live.journal.number == typing_on + 1 and isinstance(chat.live.snapshot.current.flip, FlipQuery)
    chat.live.set_note(typing_on, "mine")
    for name in ("L1.H1", "L4.N2"):
        chat.apply_action(tints.describe_unit, Unit.from_string(name))
    *_, searched, flipped, first, second = chat.read_saved_steps()
    assert (searched.note, flipped.note) == ("mine", "")
    stories = [serialize_snapshot(item.snapshot)["unit_story"] for item in (first, second)]
    assert [story["unit"] for story in stories] == ["L1.H1", "L4.N2"]


def test_a_tool_runs_once_through_undo_restart_resume_and_verify(get_engine, capsys):
    calls, engine = [], get_engine(tiny.SMALL)
    counting = EngineCore(engine.spec, {"calculator": lambda text: calls.append(text) or "19"})
    explorer = AutosavingClient.from_arguments(counting, contrast=["Who wrote Hamlet?"])
    explorer.run_until_idle(holding=ConversationQuery)
    number = explorer.find_query_number(ConversationQuery)
    events = explorer.collect_events(number)
    has_result = [event.value.messages[-1].from_tool for event in events]
    explorer.deliver_events(number, events[: has_result.index(True) + 1])  # then the worker dies
    explorer = explorer.resume_session()
    assert explorer.run_until_idle().conversation.messages[-1].content == "ANSWER: 19"
    explorer.apply_action(conversations.ask_question, "What colour is snow?")
    assert explorer.apply_action(interventions.undo_action).conversation.stop == "answer"
    explorer.autosave.close()
    assert run_command(capsys, "verify", explorer.autosave.path)[0] == 0 and calls == ["12 + 7"]


def test_a_rerun_is_explored_like_the_first_conversation(get_engine):
    explorer = AutosavingClient.from_arguments(
        get_engine(tiny.SMALL), contrast=["What colour is snow?"], patch=["L29.RESID"]
    )
    first = explorer.run_until_idle()
    explorer.apply_action(conversations.rerun_reply)
    rerun = explorer.apply_action(conversations.enter_rerun)
    assert rerun.conversation.messages[rerun.conversation.fork_index].content.startswith("ANSWER")
    assert rerun.lens.gap == first.lens.gap
    explorer.apply_action(interventions.clear_interventions)
    followed = explorer.apply_action(conversations.add_follow_up, "What is 6 * 7?")
    assert followed.conversation.messages[: len(rerun.conversation.messages)] == rerun.conversation.messages
    assert explorer.apply_action(conversations.go_to_branch, 0).conversation == first.conversation


def test_results_outlast_exact_16_bits_and_a_move_but_not_a_changed_matrix(tmp_path):
    directory = tiny.build_model(tmp_path / "model", dtype=torch.bfloat16)
    explorer = AutosavingClient.from_arguments(create_engine(directory), text=TEXT, options=NAMES)
    explorer.run_until_idle()
    explorer.apply_action(go_to_layer, 2)
    old = explorer.apply_action(start_layer_sweep)
    moved = shutil.move(directory, str(tmp_path / "moved"))
    explorer = explorer.resume_session(create_engine(moved, weights="16"))
    assert is_swept(explorer.run_until_idle())

    weights = load_file(file := Path(moved) / "model.safetensors")
    weights["model.layers.2.mlp.down_proj.weight"] *= -1
    save_file(weights, file, {"format": "pt"})
    explorer = explorer.resume_session(create_engine(moved))
    new = explorer.run_until_idle()
    assert not is_swept(new) and "have changed" in explorer.messages[0]
    assert (
        old.lens.gap != new.lens.gap == pytest.approx(ReferenceModel(moved).compute_gap(new.run, new.scored), abs=1e-4)
    )
    assert not is_swept(explorer.resume_session().run_until_idle())


def test_a_sampled_reply_under_a_dated_template_verifies_on_another_day(tmp_path, capsys, monkeypatch):
    directory = Path(tiny.build_model(tmp_path / "model"))
    template = directory / "chat_template.jinja"
    template.write_text('{{ strftime_now("%d %b %Y") }}' + template.read_text())
    argv = ["report", "--model", directory, "--options", "Up", "Down", "--max-tokens", 8, "--temperature", 1]

    class FixedDate(datetime.date):
        @classmethod
        def today(cls):
            return cls(2024, 2, 29)

    with monkeypatch.context() as patch:
        patch.setattr(datetime, "date", FixedDate)
        saved = run_json_command(capsys, *argv, "--seed", 1, "--save", tmp_path / "a.session")
    assert "".join(saved["tokens"]).startswith("29 Feb 2024")
    assert run_command(capsys, "verify", tmp_path / "a.session")[0] == 0
    replies = [json.dumps(run_json_command(capsys, *argv, "--seed", n)["messages"][-1]) for n in (1, 2, 1)]
    assert replies[0] == replies[2] != replies[1]

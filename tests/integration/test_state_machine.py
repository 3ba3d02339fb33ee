"""Random actions, failures, cancellations and restarts, against plain hooks and the saved file."""

import random
from contextlib import closing, suppress
from functools import cache

import numpy as np
import pytest

from explorer.analysis import effects
from explorer.analysis.certainty import build_certainty_query
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.flip import build_flip_query
from explorer.analysis.gradient import build_gradient_query
from explorer.analysis.units import measurements
from explorer.controller import jobs
from explorer.controller.live import LiveExploration
from explorer.controller.resume import resume_session
from explorer.core.runs import ZERO, Intervention, Patch, Run, Scale
from explorer.core.scenario import Prompt
from explorer.core.targets import Node
from explorer.core.units import KINDS
from explorer.errors import UserError
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader
from explorer.views import registry
from explorer.views.conversation import tints
from explorer.views.units import actions
from explorer.views.view import go_to_layer
from explorer.workspace import conversations, interventions
from explorer.workspace.arguments import Arguments
from explorer.workspace.flips import start_flip_search
from tests.support import tiny
from tests.support.drivers import create_engine, read_steps, run_command
from tests.support.manual_client import SCENARIO, ManualClient
from tests.support.reference_model import ReferenceModel, compute_logit_gap

STEPS = 150


def approx_values(value):
    return pytest.approx(np.asarray(value), abs=5e-4, rel=1e-3)


def pick_action(rng, snapshot):
    unit = snapshot.layout.get_unit(rng.choice([3, 50, 52, 53, 110, 160, 214, 270, 325]))
    text, pane = (rng.choice(["One", "Which?", "Hi there", "word " * 2000]), rng.choice(registry.PANES))
    position = len(snapshot.pieces) - rng.randrange(2)
    return rng.choice(
        [
            *[lambda s: interventions.toggle_ablation(s, Node(unit))] * 4,
            lambda s: interventions.toggle_patch(s, Node(unit)),
            lambda s: interventions.apply_change(s, Node(unit), Scale(2)),
            lambda s: interventions.set_contrast(s, rng.choice([(), ("Nine",), ("Ten", "Two")])),
            *[interventions.undo_action] * 3,
            interventions.redo_action,
            interventions.clear_interventions,
            interventions.switch_scope,
            lambda s: conversations.ask_question(s, text),
            lambda s: conversations.add_follow_up(s, text[:9]),
            lambda s: conversations.edit_system_prompt(s, text[:9]),
            lambda s: conversations.step_decision(s, 1),
            lambda s: conversations.go_to_branch(s, rng.randrange(len(s.state.branches))),
            lambda s: s.decision and conversations.place_decision(s, s.decision.thread, position, (" a", " b")),
            conversations.rerun_reply,
            *[lambda s: registry.cycle_view(s, pane)] * 4,
            lambda s: go_to_layer(s, unit.layer),
            lambda s: actions.sort_table(s, "sort", order=rng.choice(["effect", "patched", "direct"])),
            lambda s: tints.describe_unit(s, unit),
            lambda s: jobs.start_sweep(s, measurements.build_sweep_query(s, KINDS, 5, rng.random() < 0.3), "L5"),
            lambda s: (
                (s.current.scope == "decision" and start_flip_search(s, build_flip_query(s, False, True))) or None
            ),
        ]
    )


class Oracle:
    """Works every figure out from what the screen names, not from the queries that gave it."""

    def __init__(self, directory, engine):
        self.plain, self.engine, self.checked = ReferenceModel(directory), engine, 0
        self.gap = cache(self._compute_gap)
        self.gradient = cache(self._compute_gradient)

    def _compute_gap(self, run, scored, sources):
        self.plain.contrasts = sources
        return self.plain.compute_gap(run, scored)

    def _compute_gradient(self, run, scored, sources):
        self.plain.contrasts = sources
        return self.plain.gradient_x_input(run, scored)

    def get_contrast_ids(self, snapshot):
        conversation, decision = snapshot.conversation, snapshot.decision
        loser = decision.get_winner(-snapshot.baseline.gap).text
        texts = snapshot.current.contrast or conversation.scenario.contrast.get(loser, ())
        question = conversation.find_question_index(conversation.find_message_index(decision.thread, decision.position))
        prompts = (Prompt(text, conversation.scenario, decision.pair) for text in texts if question is not None)
        decisions = (self.engine.context.first_decision(prompt, conversation.messages[:question]) for prompt in prompts)
        return tuple(item.ids for item in decisions if item)

    def check_snapshot(self, displayed, rng):
        snapshot = displayed.fresh
        assert displayed.is_stale("lens") or displayed.lens is snapshot.lens
        if snapshot.lens is None or snapshot.baseline is None:
            return
        sources, scored, self.checked = (self.get_contrast_ids(snapshot), snapshot.scored, self.checked + 1)
        named = (
            intervention
            for intervention in snapshot.current.interventions
            if intervention not in snapshot.inactive_reasons
        )
        untouched = Run(snapshot.decision.ids)
        run = untouched.add_interventions(named)
        assert snapshot.baseline.gap == approx_values(self.gap(untouched, scored, ()))
        assert snapshot.lens.gap == approx_values(self.gap(run, scored, sources))
        if (gradient := snapshot.get_result(build_gradient_query(snapshot))) is not None:
            assert gradient == approx_values(self.gradient(run, scored, sources))
        if certainty := snapshot.get_result(build_certainty_query(snapshot)):
            ids = snapshot.conversation.threads[snapshot.decision.thread].ids
            self.plain.contrasts = sources
            logits = self.plain.compute_logits(run, ids[: certainty.start + len(certainty.entropy) - 1])
            assert certainty.logprobs[-1] @ [1, -1] == approx_values(compute_logit_gap(logits, scored))
        if table := snapshot.table:
            trials = ((table.zeroed, ZERO, snapshot.current.scope), (table.patched, Patch(), "decision"))
            for column, change, scope in trials:
                for row in rng.sample(known := list(np.flatnonzero(~np.isnan(column))), min(1, len(known))):
                    unit = snapshot.layout.get_unit(row)
                    others = run.remove_target(Node(unit, "all"))
                    tried = others.add_interventions([Intervention(Node(unit, scope), change)])
                    before, after = (self.gap(item, scored, sources) for item in (others, tried))
                    assert column[row] == approx_values(after - before)


def get_history(snapshot):
    state = snapshot.state
    return state.current, state.past, state.future, state.branches, state.undo_state_count


def get_requested_results(answers):
    """Conversations that have been written, and sweeps as far as they came."""
    return {
        query: np.isnan(answer).sum() if isinstance(query, EffectsQuery) else answer
        for query, answer in answers
        if query.label in ("sweeping", "rerunning", "writing") and query.is_complete(answer)
    }


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_the_screen_and_the_file_are_true(seed, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(effects, "_PARTIAL_SECONDS", 0)
    monkeypatch.setattr(effects, "_TARGET_BATCH_SIZE", 32)
    directory, rng = tiny.build_model(tmp_path / "model"), random.Random(seed)
    (tmp_path / "pick.toml").write_text(SCENARIO)
    engine, autosave = create_engine(directory), Autosave(catalogue.generate_session_path())
    state = Arguments(scenario=str(tmp_path / "pick.toml"), options=("Yes", "No")).build_state()
    worker, judge = (
        ManualClient(LiveExploration.from_state(engine.spec, state, autosave.queue_step), engine),
        Oracle(directory, engine),
    )
    worker.run_until_idle()
    for _ in range(STEPS):
        live, random_value = worker.live, rng.random()
        with suppress(UserError):
            live.apply_action(pick_action(rng, live.snapshot))
        judge.check_snapshot(live.snapshot, rng)
        if rng.random() < 0.3:
            live.prefetch_action(pick_action(rng, live.snapshot))
        before = get_history(live.snapshot)
        if random_value < 0.1 and worker.waiting:
            worker.fail_query(rng.choice(list(worker.waiting)))
        elif random_value < 0.2 and worker.waiting:  # cancelled halfway, with an answer on its way
            number = rng.choice(list(worker.waiting))
            *early, last = worker.collect_events(number)
            worker.deliver_events(number, early[:1])
            live.cancel_work()
            worker.deliver_events(number, [*early[1:2], last])
        elif random_value < 0.25:
            live.disconnect_worker("killed")
            worker = ManualClient(live, engine)
            worker.deliver_events(1, worker.collect_events(1))
        elif random_value < 0.3:
            autosave.close()
            with closing(SessionReader(autosave.path)) as session:
                resumed, autosave = resume_session(session, engine.spec.replace_fields(name=""))
            assert get_requested_results(resumed.snapshot.results) == get_requested_results(live.snapshot.results)
            worker = ManualClient(resumed, engine)
            worker.deliver_events(1, worker.collect_events(1))
        if random_value < 0.3:
            assert get_history(worker.live.snapshot) == before
        if random_value > 0.45 or rng.random() < 0.5:
            worker.run_until_idle()
        judge.check_snapshot(worker.live.snapshot, rng)
    autosave.close()
    steps = read_steps(autosave.path)
    assert judge.checked > STEPS / 2 and len(steps) > STEPS / 2 and not any(s.lost for s in steps)
    assert len(list(autosave.path.parent.iterdir())) == 1
    status, out, _ = run_command(capsys, "verify", autosave.path)
    assert status == 0, out

"""Session files: nothing is lost, and nothing in one is trusted."""

import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from explorer import paths
from explorer.analysis.effects import UnitEffectsQuery
from explorer.analysis.flip import build_flip_query
from explorer.analysis.gradient import InputGradientQuery
from explorer.analysis.units import measurements
from explorer.analysis.units.table import Order
from explorer.controller import jobs
from explorer.controller.replay import Replay
from explorer.core.runs import ZERO, Intervention
from explorer.core.targets import Node, parse_target
from explorer.core.units import KINDS, Kind, Unit
from explorer.errors import UserError
from explorer.session import catalogue, consistency, database
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader, SessionWriter
from explorer.views import registry
from explorer.views.conversation import tints
from explorer.views.units import actions
from explorer.workspace import conversations, interventions
from explorer.workspace.flips import start_flip_search
from explorer.workspace.records import ActionResult
from tests.support import tiny
from tests.support.drivers import (
    NAMES,
    TEXT,
    create_engine,
    read_steps,
    replace_snapshot_fields,
    run_command,
    start_exploration,
)

HOSTILE = "=cmd|' /C calc'!A0 <script>alert(1)</script> \x1b[31m"
NEURON = parse_target("L2.N5")


@pytest.fixture(scope="module")
def steps(tiny_model):
    kept = {}
    run = start_exploration(
        create_engine(tiny_model), kept.__setitem__, text=HOSTILE + TEXT, options=NAMES, contrast=["Hi"]
    )
    run.run_action(interventions.toggle_ablation, NEURON)
    run.run_action(registry.show_view, "conversation", "gradient")
    run.run_action(registry.show_view, "lens", "certainty")
    snapshot = run.run_action(tints.describe_unit, Unit(1, Kind.HEAD, 1))
    run.run_action(start_flip_search, build_flip_query(snapshot, False, False))
    run.run_action(conversations.rerun_reply)
    return kept


def with_answer(step, query, answer):
    return replace_snapshot_fields(step, results=step.snapshot.results.replace_result(query, answer))


@pytest.fixture
def session(steps, tmp_path):
    SessionWriter(tmp_path / "a.session").create_file(steps)
    return tmp_path / "a.session"


@pytest.mark.parametrize("name", ["calculator-tour", "gpt2-names-tour"])
def test_bundled_tours_are_small_and_true(name, capsys):
    assert catalogue.find_session(name).stat().st_size < 2e6
    assert all(step.note or step.action.startswith("search") for step in read_steps(catalogue.find_session(name)))
    status, out, _ = run_command(capsys, "verify", name)
    assert (status, "every figure agrees" in out) == (0, True), out


def test_every_layer_keeps_its_leaders_in_every_order(steps, session):
    replay = Replay(SessionReader(session))
    replay.seek_step(1)
    for layer in range(tiny.LAYERS):
        for order in get_args(Order):
            live, stored = (
                registry.sync_snapshot(
                    snapshot.replace_fields(state=actions.sort_table(snapshot, "", layer=layer, order=order).state)
                )
                for snapshot in (steps[1].snapshot, replay.snapshot)
            )
            assert stored.state.rows[:20].tolist() == live.state.rows[:20].tolist()


def test_ten_toggles_on_the_default_model_stay_under_2_mb(tmp_path):
    kept, rng = {}, random.Random(0)
    run = start_exploration(create_engine(), kept.__setitem__, contrast=["Who wrote Hamlet?"])
    for _ in range(10):
        only = (Intervention(Node(Unit(rng.randrange(32), Kind.NEURON, rng.randrange(2560)))),)
        run.run_action(
            lambda snapshot, only=only: ActionResult(snapshot.state.push_history(interventions=only), "toggle")
        )
    SessionWriter(tmp_path / "a.session").create_file(kept)
    assert len(kept) == 11 and (tmp_path / "a.session").stat().st_size < 2e6


_WRITER = """
import sys, itertools
from dataclasses import replace
from pathlib import Path
from explorer.session.store import SessionReader, SessionWriter
steps = list(SessionReader(Path(sys.argv[1])).iter_steps())
writer = SessionWriter(Path(sys.argv[2]))
print("-1", flush=True)
for number in itertools.count():
    step = steps[number % len(steps)]
    query, lens = step.snapshot.lens_query, step.snapshot.lens
    shifted = lens.replace_fields(logprobs=lens.logprobs - number)
    answers = step.snapshot.results.replace_result(query, shifted)
    step = replace(step, action=str(number), snapshot=step.snapshot.replace_fields(results=answers))
    (writer.write_steps if number else writer.create_file)({number: step})
    print(number, flush=True)
"""


def test_fifty_kills_while_saving_lose_no_completed_step(session, tmp_path):
    rng = random.Random(0)
    for attempt in range(50):
        path = tmp_path / f"{attempt}.session"
        with subprocess.Popen(
            [sys.executable, "-c", _WRITER, session, path], stdout=subprocess.PIPE, text=True
        ) as writer:
            writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.15))
            writer.kill()
            completed = len(writer.stdout.readlines())
        actions = [step.action for step in read_steps(path)] if path.exists() else []
        assert actions in ([str(n) for n in range(count)] for count in (completed, completed + 1))


def _alter_session(path, *statements):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-5000]), "truncated"),
        (lambda p: p.write_bytes(b""), "is empty"),
        (lambda p: p.write_text("prompt,group\n"), "not a Decision Explorer session"),
        (lambda p: _alter_session(p, "PRAGMA application_id = 0"), "not a Decision Explorer session"),
        (lambda p: _alter_session(p, "PRAGMA user_version = 3"), "format version 3"),
        (lambda p: _alter_session(p, "CREATE VIEW v AS SELECT 1"), "tables are not"),
        (
            lambda p: _alter_session(p, "DELETE FROM blobs WHERE name = (SELECT parts ->> 'moment' FROM steps)"),
            "part is missing",
        ),
        (lambda p: _alter_session(p, "UPDATE blobs SET data = (SELECT data FROM blobs)"), "damaged"),
        (lambda p: _alter_session(p, "UPDATE steps SET time = 'noon'"), "damaged"),
    ],
)
def test_bad_files_are_refused_and_left_unchanged(session, damage, cause, capsys, tmp_path):
    damage(session)
    before = session.read_bytes()
    status, _, err = run_command(capsys, "export", session, "--output", tmp_path / "out.json")
    assert status == 2 and cause in err
    assert session.read_bytes() == before and not (tmp_path / "out.json").exists()


def test_oversized_files_and_states_that_do_not_fit_are_refused(steps, session, monkeypatch):
    state, elsewhere = (steps[0].snapshot.state, steps[0].snapshot.decision.replace_fields(position=3))
    for unfit in (state.update_display(layer=99), state.push_history(decision=elsewhere)):
        SessionWriter(session).create_file({0: replace_snapshot_fields(steps[0], state=unfit)})
        with pytest.raises(UserError, match="damaged"):
            read_steps(session)
    monkeypatch.setattr(database, "MAX_FILE_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        read_steps(session)


@pytest.mark.parametrize("values", [np.zeros(2), None], ids=["wrong shape", "infinite"])
def test_one_bad_result_costs_nothing_else(steps, session, values, monkeypatch, capsys):
    snapshot = steps[2].snapshot
    query = InputGradientQuery(snapshot.run, snapshot.scored)
    bad = with_answer(steps[2], query, snapshot.get_result(query) * np.inf if values is None else values)
    SessionWriter(session).create_file({0: bad})
    (step,) = read_steps(session)
    assert step.snapshot.get_result(query) is None and step.snapshot.table and not step.lost
    if values is not None:  # as a stranger's program might write it
        with monkeypatch.context() as patch:
            patch.setattr(consistency, "is_valid_result", lambda *_: True)
            SessionWriter(session).create_file({0: bad})
        (step,) = read_steps(session)
        assert step.snapshot.table and step.lost == ("gradient",)
        assert "its gradient cannot be read" in run_command(capsys, "verify", session)[1]


def test_instruments_of_a_later_release_are_passed_over(steps, session):
    _alter_session(session, """UPDATE steps SET parts = replace(parts, '"gradient"', '"unheard of"')""")
    assert all(step.snapshot.lens and not step.lost for step in read_steps(session)[:3])


def test_autosaves_are_private_and_apart(steps):
    first, second = (Autosave(catalogue.generate_session_path()), Autosave(catalogue.generate_session_path()))
    for number, step in steps.items():
        first.queue_step(number, step)
        second.queue_step(number, replace(step, action="other"))
    first.close()
    second.close()
    assert [step.action for step in read_steps(first.path)] == [step.action for step in steps.values()]
    assert {step.action for step in read_steps(second.path)} == {"other"}
    assert first.path.stat().st_mode & 0o777 == 0o600
    assert paths.get_sessions_directory().stat().st_mode & 0o777 == 0o700


def test_after_a_full_disk_the_whole_session_can_be_saved_elsewhere(steps, tmp_path, monkeypatch):
    autosave, connect = Autosave(catalogue.generate_session_path()), database.open_database
    autosave.queue_step(0, steps[0])
    autosave.save_as(tmp_path / "early.session").result()

    def connect_to_full_disk(path, *parameters):
        connection = connect(path, *parameters)
        if path.parent == paths.get_sessions_directory():
            connection.execute("PRAGMA max_page_count = 1")
        return connection

    monkeypatch.setattr(database, "open_database", connect_to_full_disk)
    for number in range(1, len(steps)):
        autosave.queue_step(number, steps[number])
    with pytest.raises(UserError, match="Cannot write"):
        autosave.save_as(tmp_path / "no folder" / "b.session").result()
    assert "disk is full" in autosave.problem
    autosave.save_as(tmp_path / "b.session").result()
    autosave.queue_step(len(steps), steps[0])
    autosave.close()
    assert not autosave.problem and len(read_steps(tmp_path / "b.session")) == len(steps) + 1


def test_verify_names_what_differs(steps, session, tiny_model, tmp_path, capsys):
    assert run_command(capsys, "verify", session)[0] == 0
    snapshot = steps[1].snapshot
    query, effects = next(e for e in snapshot.list_run_results(UnitEffectsQuery) if e[0].change == ZERO)
    effects = effects + 0.01 * (np.array(query.rows) == snapshot.layout.get_row(NEURON.unit))
    forged = with_answer(steps[1], query, effects.astype(np.float32))
    SessionWriter(tmp_path / "b.session").create_file(steps | {1: forged})
    status, out, _ = run_command(capsys, "verify", tmp_path / "b.session")
    assert status == 1 and "step 2 (L2.N5 off): effects of L2.N5 was" in out and "1 difference." in out
    other = tiny.build_model(tmp_path / "other", initializer_range=0.2)
    status, out, _ = run_command(capsys, "verify", session, "--model", other)
    assert status == 1 and "revision has changed" in out and "lens.logprobs" in out


def test_a_strangers_session_starts_no_download(steps, tmp_path, capsys):
    snapshot = steps[0].snapshot
    foreign = replace_snapshot_fields(steps[0], model=snapshot.model.replace_fields(name="some/model"))
    SessionWriter(tmp_path / "b.session").create_file({0: foreign})
    status, _, err = run_command(capsys, "verify", tmp_path / "b.session")
    assert status == 2 and "Add --download" in err


def test_report_saves_a_session_and_sessions_lists_it(tiny_model, tmp_path, capsys):
    argv = ["report", "--model", tiny_model, "--text", HOSTILE, "--save", tmp_path / "mine.session"]
    assert run_command(capsys, *argv)[0] == 0
    assert "exists" in run_command(capsys, *argv)[2]
    shutil.copy(tmp_path / "mine.session", paths.make_private_directory(paths.get_sessions_directory()))
    (paths.get_sessions_directory() / "broken.session").write_text("x")
    _, out, _ = run_command(capsys, "sessions")
    assert all(word in out for word in ("mine", "=cmd", "broken", "calculator-tour")) and "\x1b" not in out


def test_a_sweep_that_ends_after_a_toggle_is_saved_once_with_its_own_step(tiny_model, tmp_path):
    writer = SessionWriter(tmp_path / "a.session")
    writer.create_file({})
    run = start_exploration(
        create_engine(tiny_model), lambda n, s: writer.write_steps({n: s}), text=TEXT, options=NAMES
    )
    run.live.apply_action(
        jobs.start_sweep, measurements.build_sweep_query(run.live.snapshot, KINDS, None, False), "the model"
    )
    run.run_action(interventions.toggle_ablation, NEURON)
    steps = read_steps(writer.path)
    assert [np.isnan(step.snapshot.table.zeroed).any() for step in steps] == [True, False, True]
    SessionWriter(tmp_path / "b.session").create_file(dict(enumerate(steps)))
    counts = []
    for name in ("a.session", "b.session"):
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            counts += connection.execute("SELECT count(*) FROM blobs").fetchone()
    assert counts[0] == counts[1]

"""Session files with several readers and writers, and commands that are terminated."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from explorer.api.arguments import save_session
from explorer.commands.termination import save_on_exit
from explorer.errors import UserError
from explorer.export.files import validate_output
from explorer.session import catalogue, database
from explorer.session.autosave import Autosave
from explorer.session.lock import SessionLockedError
from explorer.session.recall import restore_snapshot
from explorer.session.store import SessionReader, SessionWriter
from tests.support.drivers import NAMES, TEXT, read_steps


@pytest.fixture(scope="module")
def step():
    with closing(SessionReader(catalogue.find_session("gpt2-names-tour"))) as session:
        return session.read_step(0)


@pytest.fixture
def start_autosave(step, tmp_path):
    """Return a function that starts an `Autosave` and waits until its one step is on disk."""
    autosaves = []

    def start_autosave(action):
        autosaves.append(autosave := Autosave(catalogue.generate_session_path()))
        autosave.queue_step(0, replace(step, action=action))
        autosave.save_as(tmp_path / f"{action}.session").result()
        return autosave

    yield start_autosave
    for autosave in autosaves:
        autosave.close()


def read_actions(path):
    return [step.action for step in read_steps(path)]


def test_a_session_that_another_explorer_writes_is_not_replaced(start_autosave, step, tmp_path, monkeypatch):
    first = start_autosave("first")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache of another node"))
    second, link = start_autosave("second"), tmp_path / "link.session"
    link.symlink_to(first.path)
    for overwrite in (
        lambda: second.save_as(first.path).result(),
        lambda: second.save_as(link).result(),
        lambda: save_session({0: step}, first.path, overwrite=True),
        lambda: validate_output(first.path, force=True),
    ):
        with pytest.raises(SessionLockedError, match="open in another explorer"):
            overwrite()
    first.queue_step(1, replace(step, action="later"))
    first.close()
    assert read_actions(first.path) == ["first", "later"]
    second.save_as(first.path).result()
    assert read_actions(first.path) == ["second"]
    second.close()
    assert sorted(first.path.parent.iterdir()) == sorted([first.path, second.path])


def test_a_resumed_session_is_locked_and_can_be_saved_over_itself(start_autosave, step, tmp_path):
    other, path = start_autosave("other"), tmp_path / "other.session"
    with closing(SessionReader(path)) as session:
        resumed = Autosave.open_for_append(session)
        assert Autosave.open_for_append(session) is None
    resumed.save_as(path).result()
    with pytest.raises(SessionLockedError):
        other.save_as(path).result()
    resumed.queue_step(1, replace(step, action="later"))
    resumed.close()
    assert read_actions(path) == ["other", "later"]


_TRY_WRITE = """
import sqlite3, sys
sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
"""


def test_listing_sessions_keeps_the_sqlite_lock_of_a_save_in_progress(start_autosave):
    path = start_autosave("saving").path
    with closing(database.open_database(path)) as saving:
        saving.execute("UPDATE steps SET note = 'uncommitted'")
        assert catalogue.list_sessions(1)[0].steps == 1
        other = subprocess.run([sys.executable, "-c", _TRY_WRITE, path], capture_output=True)
    assert b"database is locked" in other.stderr


def test_a_busy_session_is_not_called_damaged_and_no_step_is_skipped(start_autosave, step, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_SECONDS", 0.01)
    path = start_autosave("saving").path
    with closing(SessionReader(path)) as session, closing(database.open_database(path)) as saving:
        saving.execute("BEGIN EXCLUSIVE")
        assert "is busy" in catalogue.list_sessions(1)[0].question
        with pytest.raises(UserError, match="is busy"):
            restore_snapshot(session, 0, step.snapshot)


def test_a_stale_journal_is_not_rolled_back_into_a_replacement(step, tmp_path):
    source, path = tmp_path / "source.session", tmp_path / "killed.session"
    SessionWriter(source).create_file({0: replace(step, action="old")})
    with closing(sqlite3.connect(source)) as saving:
        saving.execute("PRAGMA synchronous = OFF")  # the journal is then valid before the commit
        saving.execute("UPDATE steps SET note = 'uncommitted'")
        for suffix in ("", "-journal"):
            shutil.copy(f"{source}{suffix}", f"{path}{suffix}")
    SessionWriter(path).create_file({0: replace(step, action="new")})
    assert read_actions(path) == ["new"]


# Sends the signal to itself when the sweep starts, and again when the save starts.
_TERMINATED_REPORT = """
import signal, sys
from explorer import cli
from explorer.analysis.effects import SweepQuery
from explorer.session.store import SessionWriter

number, create = int(sys.argv.pop(1)), SessionWriter.create_file
SweepQuery.compute_result = lambda *_: signal.raise_signal(number)
SessionWriter.create_file = lambda *arguments: (signal.raise_signal(number), create(*arguments))
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM], ids=str)
def test_a_terminated_report_saves_its_finished_steps(tiny_model, tmp_path, number):
    path = tmp_path / "report.session"
    arguments = ["--model", tiny_model, "--text", TEXT, "--options", *NAMES, "--sweep"]
    child = subprocess.run(
        [sys.executable, "-c", _TERMINATED_REPORT, str(number), "report", *arguments, "--save", path],
        capture_output=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert child.returncode == 128 + number, child.stderr
    assert read_steps(path)[0].snapshot.lens is not None


def test_a_signal_during_the_final_save_is_deferred_until_it_ends():
    events = []

    def save_step(error):
        signal.raise_signal(signal.SIGTERM)
        events.append(error)

    with pytest.raises(SystemExit) as raised, save_on_exit(save_step):
        events.append("work")
    assert (events, raised.value.code) == (["work", None], 128 + signal.SIGTERM)


def test_sighup_stays_ignored_under_nohup():
    errors, previous_handler = [], signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with save_on_exit(errors.append):
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert errors == [None]

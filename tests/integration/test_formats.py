"""Every released format opens whole. Never regenerate the files in data/ that these tests read."""

import hashlib
import json
import lzma
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from explorer.analysis.certainty import build_certainty_query
from explorer.controller.resume import resume_session
from explorer.registry import QUERY_NAMES
from explorer.session import codec, version1
from explorer.session.database import FORMAT_VERSION
from explorer.session.store import SessionReader
from explorer.workspace import interventions
from tests.scripts.stored_schema import get_root_types
from tests.support import tiny
from tests.support.drivers import read_steps, run_command
from tests.support.manual_client import ManualClient

DATA = Path(__file__).parents[1] / "data"
VERSION_1 = DATA / "version-1.session"
ALL_KINDS = DATA / "version-2-all-kinds.session"


def export_steps(capsys, session, tmp_path):
    argv = ["--output", tmp_path / "out.json", "--force", "--with-undone"]
    assert run_command(capsys, "export", session, *argv)[0] == 0
    return json.loads((tmp_path / "out.json").read_text())["steps"]


def read_pinned_export(session):
    return json.loads(lzma.decompress(session.with_suffix(".json.xz").read_bytes()))["steps"]


def read_pinned_steps(version):
    steps = read_pinned_export(DATA / f"version-{version}.session")
    # Zeroing at all positions cannot be held against a patch at one, so that earns no note.
    everywhere = (step for step in steps if step.get("scope") == "all" and version == 2)
    for unit in (unit for step in everywhere for unit in step["units"]):
        if unit["note"] == "always on":
            del unit["note"]
    return steps


def restrict_to_keys(actual, expected):
    """Later releases may add keys. A note is no stored figure, and one was split in two."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: restrict_to_keys(actual.get(key, "missing"), value) for key, value in expected.items()}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(restrict_to_keys, actual, expected))
    return expected if (actual, expected) == ("made up for", "bystander") else actual


def test_the_types_of_version_1_never_change():
    digest = hashlib.sha256(Path(version1.__file__).read_bytes()).hexdigest()
    assert digest[:16] == "33046b6851a2d550"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_file_gives_its_released_export(version, tmp_path, capsys):
    actual, expected = (export_steps(capsys, DATA / f"version-{version}.session", tmp_path), read_pinned_steps(version))
    assert restrict_to_keys(actual, expected) == expected


def test_version_1_holds_every_instrument_of_its_release_and_verifies(capsys):
    kinds = {QUERY_NAMES[type(query)] for step in read_steps(VERSION_1) for query, _ in step.snapshot.results}
    assert len(kinds) == 13 and not any(step.lost for step in read_steps(VERSION_1))
    status, out, _ = run_command(capsys, "verify", VERSION_1)
    assert status == 0, out


def test_every_kind_of_version_2_gives_its_released_export(tmp_path, capsys):
    expected = read_pinned_export(ALL_KINDS)
    assert restrict_to_keys(export_steps(capsys, ALL_KINDS, tmp_path), expected) == expected


def test_every_kind_of_version_2_is_read_and_verifies(capsys):
    steps = read_steps(ALL_KINDS)
    queries = {type(query) for step in steps for query, _ in step.snapshot.results}
    interventions = [item for step in steps for item in step.snapshot.current.interventions]
    place_types = {type(intervention.target) for intervention in interventions}
    change_types = {type(intervention.change) for intervention in interventions}
    assert (len(queries), len(place_types), len(change_types)) == (27, 5, 4)
    status, stdout, _ = run_command(capsys, "verify", ALL_KINDS)
    assert status == 0, stdout


def test_every_record_of_version_2_is_written_back_as_it_was_stored():
    with closing(sqlite3.connect(f"{ALL_KINDS.as_uri()}?mode=ro", uri=True)) as connection:
        blobs = dict(connection.execute("SELECT name, data FROM blobs"))
        listings = [json.loads(text) for (text,) in connection.execute("SELECT parts FROM steps")]
    roots = set()
    for parts in listings:
        roots |= {(root, parts[root]) for root in ("model", "moment", "display")}
        roots |= {("branch", name) for name in parts["branches"]}
        for kind, query, answer in parts["results"]:
            roots |= {(f"{kind} query", query), (f"{kind} answer", answer)}
    decoder, root_types = codec.BlobDecoder(blobs.__getitem__), get_root_types()
    for root, name in sorted(roots):
        new_name, new_blobs = codec.encode_value(decoder.decode_value(name, root_types[root]))
        assert json.loads(new_blobs[new_name]) == json.loads(zlib.decompress(blobs[name])), root


def test_resuming_version_1_upgrades_it_whole_and_leaves_it_untouched(get_engine, tmp_path, capsys):
    original = Path(shutil.copy(VERSION_1, tmp_path))
    with closing(SessionReader(original)) as session:
        live, autosave = resume_session(session, get_engine(tiny.SMALL).spec)
    worker = ManualClient(live, get_engine(tiny.SMALL))
    assert worker.run_until_idle().lens.gap == pytest.approx(read_pinned_steps(1)[-1]["gap"], abs=1e-3)
    assert len(worker.apply_action(interventions.undo_action).current.interventions) == 2
    autosave.close()
    assert SessionReader(autosave.path).version == FORMAT_VERSION
    *actual, undone = export_steps(capsys, autosave.path, tmp_path)
    assert restrict_to_keys(actual, read_pinned_steps(1)) == read_pinned_steps(1) and undone["action"] == "undo"
    assert original.read_bytes() == VERSION_1.read_bytes()


def test_a_file_with_an_old_replys_certainty_opens_without_that_curve(tmp_path, capsys):
    path = DATA / "stale-certainty.session"
    *_, before, last = (step.snapshot for step in read_steps(path))
    assert before.get_result(build_certainty_query(before)) is not None
    assert last.lens is not None and last.get_result(build_certainty_query(last)) is None
    assert run_command(capsys, "export", path, "--output", tmp_path / "a.html")[0] == 0

"""What leaves the machine."""

import csv
import json
import re
import subprocess

import pytest

from explorer.core.targets import parse_target
from explorer.session.store import SessionWriter
from explorer.workspace import conversations, interventions
from tests.support.drivers import NAMES, TEXT, create_engine, read_steps, run_command, start_exploration
from tests.support.terminal import EXPLORER

HOSTILE = "=cmd|' /C calc'!A0 <script>alert(1)</script> \x1b[31m"


@pytest.fixture(scope="module")
def session(tiny_model, tmp_path_factory):
    steps, path = {}, tmp_path_factory.mktemp("export") / "a.session"
    run = start_exploration(create_engine(tiny_model), steps.__setitem__, text=HOSTILE + TEXT, options=NAMES)
    run.run_action(conversations.ask_question, "my secret")
    run.run_action(interventions.undo_action)
    run.run_action(interventions.toggle_ablation, parse_target("L2.N5"))
    run.live.set_note(3, HOSTILE)
    SessionWriter(path).create_file(steps)
    return path


@pytest.fixture
def export(session, tmp_path, capsys):
    def run_export(name, *flags):
        status, _, err = run_command(capsys, "export", session, "--output", tmp_path / name, *flags)
        assert status == 0, err
        return (tmp_path / name).read_text()

    return run_export


def test_exports_keep_text_as_text(export, session):
    page, last = export("a.html"), read_steps(session)[-1].snapshot
    assert "<script" not in page and "\x1b" not in page and "&lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^,"]*)', page)
    assert set(sources) == {"data:image/svg+xml;base64"}
    assert json.loads(export("a.json"))["steps"][-1]["gap"] == last.lens.gap
    first = next(csv.DictReader(export("a.CSV").splitlines()))
    row = last.layout.get_row(parse_target(first["unit"]).unit)
    assert float(first["measured"]) == last.table.zeroed[row]


def test_the_page_leads_with_the_findings_and_folds_the_steps(export):
    page = export("a.html")
    order = ["<h1>=cmd", 'class="lead"', "How sure", "<img", "<h2>With L2.N5", "What was tried", "<details>"]
    places = [page.index(item) for item in order]
    assert places == sorted(places) and "<details open" not in page


def test_a_figure_is_drawn_by_name_with_its_axes(export, session, tmp_path, capsys):
    assert all(f">{text}<" in export("a.svg", "--force") for text in ("layer", "log-probability"))
    drawn = export("b.svg", "--figure", "Attention")
    assert all(f">{text}<" in drawn for text in ("head", "token", "weight"))
    for name, start in (("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")):
        assert run_command(capsys, "export", session, "-o", tmp_path / name)[0] == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    status, _, err = run_command(capsys, "export", session, "-o", tmp_path / "c.png", "--figure", "x")
    assert (status, "lens, " in err, (tmp_path / "c.png").exists()) == (2, True, False)


def test_csv_holds_the_table_on_screen_or_the_figure_asked_for(export, session):
    steps = read_steps(session)
    rows = list(csv.DictReader(export("a.csv").splitlines()))
    last = steps[-1].snapshot
    assert [row["unit"] for row in rows] == list(map(str, last.layout.get_units(last.state.rows)))
    rows = list(csv.reader(export("b.csv", "--figure", "lens", "--step", 1).splitlines()))
    assert rows[0] == ["layer", *NAMES]
    assert [list(map(float, row[1:])) for row in rows[1:]] == steps[0].snapshot.lens.blocks.tolist()


@pytest.mark.parametrize("name", ["a.html", "a.json"])
def test_undone_steps_and_local_paths_leave_only_when_asked(export, tiny_model, name):
    plain = export(name)
    assert "secret" not in plain and tiny_model not in plain
    whole = export(name, "--force", "--with-undone", "--with-paths")
    assert "secret" in whole and tiny_model in whole


def test_nothing_is_overwritten_unasked(session, tmp_path, capsys):
    (tmp_path / "a.html").write_text("mine")
    status, _, err = run_command(capsys, "export", session, "--output", tmp_path / "a.html")
    assert (status, "--force" in err, (tmp_path / "a.html").read_text()) == (2, True, "mine")
    assert run_command(capsys, "export", session, "--output", tmp_path / "a.doc")[0] == 2


def test_a_report_is_saved_though_nobody_reads_it(tiny_model, tmp_path):
    argv = ["report", "--model", tiny_model, "--text", TEXT, "--save", tmp_path / "a.session"]
    with subprocess.Popen([*EXPLORER, *argv], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert b"Traceback" not in child.stderr.read()
    assert read_steps(tmp_path / "a.session")[-1].snapshot.table is not None

"""Which figure an export holds, and which paths it leaves out."""

import csv
import json

import pytest

from explorer.paths import shorten_paths
from explorer.views import registry
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, read_steps, run_command


@pytest.fixture
def save_report(tiny_model, tmp_path, capsys):
    def save_session(*flags):
        path = tmp_path / "report.session"
        arguments = ["--model", tiny_model, "--text", TEXT, "--options", *NAMES, "--save", path]
        status, _, stderr = run_command(capsys, "report", *arguments, *flags)
        assert status == 0, stderr
        return path

    return save_session


@pytest.fixture
def export_text(tmp_path, capsys):
    def export_session(session, name, *flags):
        output = tmp_path / name
        status, _, stderr = run_command(capsys, "export", session, "-o", output, "--force", *flags)
        assert status == 0, stderr
        return output.read_text()

    return export_session


def test_an_empty_figure_is_left_out(save_report, export_text, tmp_path, capsys):
    session = save_report("--trace", "L3.H1", "--ablate", "L3.H1")
    assert 'alt="Logit lens"' in export_text(session, "report.html")
    for name in ("trace.svg", "trace.csv"):
        status, _, stderr = run_command(capsys, "export", session, "-o", tmp_path / name, "--figure", "trace")
        assert (status, "There is no figure 'trace'" in stderr) == (2, True)
    (view,) = (view for view in registry.VIEWS if view.name == "trace")
    snapshot = registry.restore_snapshot(read_steps(session)[-1].snapshot)
    result = view.get_analysis(snapshot).to_result(snapshot)
    assert result.values.size == 0 and not result.plot().axes[0].patches


def test_a_figure_can_be_named_by_its_view(save_report, export_text):
    session = save_report("--words", "--readings", "--contrast", "Hi there", "--map", "heads")
    tables = {
        name: list(csv.reader(export_text(session, "a.csv", "--figure", name).splitlines()))
        for name in ("words", "parts", "attention", "readings", "map heads")
    }
    assert tables["words"] == tables["parts"] and tables["words"][0][0] == "part"
    assert (len(tables["map heads"]), len(tables["map heads"][0])) == (1 + tiny.LAYERS, 1 + 4)
    assert tables["readings"] != tables["attention"]
    assert ">effect of blocking<" in export_text(session, "a.svg", "--figure", "readings")


def test_paths_are_cut_to_their_shortest_unique_suffix():
    names = ["/home/ann/a/s.toml", "/home/ann/b/s.toml", "/home/ann/t.toml", "org/model"]
    assert shorten_paths(names) == ["a/s.toml", "b/s.toml", "t.toml", "org/model"]
    assert shorten_paths(["/home/ann/s.toml"] * 2) == ["s.toml"] * 2


def test_scenarios_with_one_file_name_export_no_local_path(tiny_model, export_text, tmp_path, capsys):
    session, flags = tmp_path / "check.session", ["--ablate", "L1.H1", "--max-tokens", 2]
    for directory in (tmp_path / "before", tmp_path / "after"):
        directory.mkdir()
        (directory / "agent.toml").write_text('system = "Answer."\noptions = ["Yes", "No"]\n')
        flags += ["--scenario", directory / "agent.toml"]
    (questions := tmp_path / "questions.txt").write_text("Is 7 odd?\nIs 8 odd?\n")
    status, _, stderr = run_command(capsys, "check", questions, "--model", tiny_model, *flags, "--save", session)
    assert status in (0, 1), stderr
    variants = json.loads(export_text(session, "a.json"))["steps"][0]["check"]["variants"]
    assert [variant["name"] for variant in variants] == [
        "before/agent.toml",
        "after/agent.toml",
        "after/agent.toml with L1.H1 off",
    ]
    for arguments in (["a.json"], ["a.html"], ["a.csv"], ["a.svg", "--figure", "questions"]):
        assert str(tmp_path) not in export_text(session, *arguments)

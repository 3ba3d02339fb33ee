"""The command line: its results, and one clear message for each mistake."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from explorer.core.runs import Run
from explorer.datasets.scenarios import _BUNDLED_DIRECTORY
from tests.support import tiny
from tests.support.backends import build_run
from tests.support.drivers import NAMES, TEXT, run_command, run_json_command
from tests.support.reference_model import ReferenceModel
from tests.support.terminal import EXPLORER

RAW = ["--text", TEXT, "--options", *NAMES]


def get_error_output(capsys, *argv):
    status, out, err = run_command(capsys, *argv)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([*RAW, "--ablate", "L99.N1"], "the layers are 0 to 5"),
        ([*RAW, "--ablate", "L1.N48"], "has neurons 0 to 47"),
        ([*RAW, "--ablate", "neuron 5"], "Write a neuron as"),
        ([*RAW, "--scale", "L1.N1=nan"], "Give a number"),
        ([*RAW, "--patch", "L1.H1"], "needs contrast prompts"),
        ([*RAW, "--patch", "L1.H1", "--scope", "all"], "at the decision only"),
        ([*RAW, "--layer", "6"], "no layer 6"),
        ([*RAW, "--device", "cuda:99"], "no device"),
        ([*RAW, "--prompt", "Hi"], "only one of"),
        ([*RAW, "--decision", "2"], "no decision 2"),
        (["--options", "A", "A"], "Both options"),
        (["--prompt", "word " * 2000], "more than the model's context of 1,024"),
        (["--text", "x" * 10**6], "more than the model's context"),
        (["--prompt", " "], "nothing to ask"),
        (["--messages", "~nobody-here/x"], "~nobody-here/x: it cannot be read"),
        (["--scenario", "nowhere"], "no scenario 'nowhere'"),
        (["--tool", "other=a.py:f"], "the tools are: calculator"),
        ([], "There is no decision"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_get_one_message(argv, cause, tiny_model, capsys):
    assert cause in get_error_output(capsys, "report", "--model", tiny_model, *argv)


def test_report_applies_every_kind_of_intervention(tiny_model, capsys):
    argv = ["--ablate", "l1.n3", "--scale", "L2.mlp=2", "--scope", "all", "--sweep", "--flip", "--layer", 4]
    data = run_json_command(capsys, "report", "--model", tiny_model, *RAW, *argv)
    reference, ids = ReferenceModel(tiny_model), data["token_ids"]
    chosen = ["L1.N3@all", "L2.MLP@all*2"]

    def compute_expected_gap(names):
        actual = reference.compute_gap(build_run(*names, ids=tuple(ids)), tuple(data["option_token_ids"]))
        return pytest.approx(actual, abs=1e-4)

    assert (data["baseline_gap"], data["gap"]) == (compute_expected_gap([]), compute_expected_gap(chosen))
    assert data["flip"]["gap"] == compute_expected_gap(chosen + [f"{unit}@all" for unit in data["flip"]["units"]])
    assert data["flip"]["gap"] * data["gap"] < 0
    assert len(data["units"]) == 52 and all(unit["measured"] is not None for unit in data["units"])


def test_options_that_the_model_does_not_want_are_said_to_be_so(capsys):
    argv = ["report", "--model", tiny.GPT2, "--text", "The capital of France is", "--options"]
    data = run_json_command(capsys, *argv, "Paris", "London")
    spaced = run_json_command(capsys, *argv, " Paris", " London")
    assert data["spaced"]["gap"] == pytest.approx(spaced["gap"], abs=1e-4) and not spaced["spaced"]
    assert '" Paris" 0.03, " London"' in data["findings"]["Caution"]
    assert 'wants neither option: its top token is " the"' in spaced["findings"]["How sure"]
    assert "prefers" not in spaced["findings"]["How sure"]
    assert 'France is▶ next token "Paris" or "London"' in run_command(capsys, *argv, "Paris", "London")[1]


def test_a_tie_is_no_flip(capsys):
    argv = ["--model", tiny.SMALL, "--ablate", "L29.RESID", "--max-tokens", 20]
    actual = run_json_command(capsys, "report", *argv, "--contrast", "Who wrote Hamlet?")["findings"]
    assert "the gap is +0.00: a tie." in actual["How sure"] and "flips" not in actual["How sure"]


def test_every_option_of_many_has_its_probability(capsys):
    scenario = Path(__file__).parents[1] / "data" / "support.toml"
    data = run_json_command(capsys, "report", "--model", tiny.SMALL, "--scenario", scenario)
    chances = data["option_probabilities"]
    assert set(chances) == {"REFUND", "ESCALATE", "SEARCH", "ANSWER"}
    assert data["options"] == sorted(chances, key=chances.get, reverse=True)[:2]
    first = ReferenceModel(tiny.SMALL).compute_logprobs(Run(tuple(data["token_ids"])))[data["option_token_ids"][0]]
    assert chances[data["taken"]] == pytest.approx(float(first.exp()), abs=1e-4)


def test_a_typed_tool_result_leaves_the_report_on_its_decision(tmp_path, capsys, monkeypatch):
    text = (_BUNDLED_DIRECTORY / "calculator.toml").read_text().replace('kind = "calculator"', 'kind = "user"')
    (tmp_path / "s.toml").write_text(text)
    stdin = io.StringIO("19\n")
    stdin.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", stdin)
    argv = ["--model", tiny.SMALL, "--scenario", tmp_path / "s.toml", "--contrast", "Who wrote Hamlet?"]
    data = run_json_command(capsys, "report", *argv, "--decision", 1)
    assert data["messages"][-1]["content"] == "ANSWER: 19" and data["taken"] == "CALCULATE"


def test_the_printed_report_keeps_outside_text_inert(tiny_model, capsys):
    argv = ["--text", "[/INST] x[i] \x1b]0;t\x07 \u202e", "--describe", "L1.H1", "--sweep"]
    status, out, _ = run_command(capsys, "report", "--model", tiny_model, *argv)
    assert status == 0 and "Findings" in out.splitlines()[0]
    assert "[/INST] x[i] ␛]0;t\\x07 \\u202e" in out
    assert not set(out) & {"\x1b", "\x07", "\u202e"}


def test_help_version_and_completion_import_nothing_heavy():
    code = "import sys, explorer.cli; print({'numpy', 'textual', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert subprocess.check_output([*EXPLORER, "--version"], text=True).startswith("decision-explorer 0.")
    asking = {"_DECISION_EXPLORER_COMPLETE": "bash_complete", "COMP_WORDS": "decision-explorer re", "COMP_CWORD": "1"}
    assert subprocess.check_output(EXPLORER, env=os.environ | asking, text=True).split() == [
        "plain,record",
        "plain,replay",
        "plain,report",
        "plain,resume",
    ]

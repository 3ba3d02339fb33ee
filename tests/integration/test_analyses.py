"""Analyses without a screen, and the worked example of docs/architecture.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import explorer
from explorer import registry
from explorer.analysis.driver import run_analysis
from explorer.analysis.lens import LensAnalysis
from explorer.analysis.subject import Subject
from explorer.core.runs import Intervention, Scale
from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from explorer.errors import Advice
from explorer.keys import insert_key_hints
from tests.support.drivers import NAMES, TEXT, run_command
from tests.support.reference_model import ReferenceModel

ARCHITECTURE_PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
TEXTS = [TEXT, "The sky is blue. John gave it to", "Mary met"]
SCREEN_PACKAGES = ("controller", "keys", "state", "tui", "views")

_RUN_ALL_ANALYSES = """
import json, sys
import explorer
from explorer.analysis.driver import run_analysis
from explorer.analysis.subject import Subject
from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.registry import ANALYSES, collect_findings

directory, session_path, texts, options = json.loads(sys.argv[1])
model, rows = explorer.load(directory), []
for text in texts:
    prompt = Prompt(text, RAW_TEXT, tuple(options), contrast=("Hi there",))
    subject, data, titles = Subject.from_prompt(prompt, model.info), {}, []
    for analysis in ANALYSES:
        subject = run_analysis(analysis, subject, model._engine.run_query)
        data |= analysis.to_json(subject)
        titles += [result.title for result in [analysis.to_result(subject)] if result]
    topics = [topic for topic, _ in collect_findings(subject)]
    rows.append({"gap": data["gap"], "keys": list(data), "titles": titles, "topics": topics})
model.decide(text=texts[0], options=options).ablate("L1.H1").save(session_path)
print(json.dumps({"rows": rows, "modules": list(sys.modules)}))
"""


def test_every_analysis_runs_over_prompts_with_no_screen_imported(tiny_model, tmp_path):
    arguments = json.dumps([str(tiny_model), str(tmp_path / "a.session"), TEXTS, NAMES])
    output = subprocess.check_output([sys.executable, "-c", _RUN_ALL_ANALYSES, arguments])
    report, model = json.loads(output), explorer.load(tiny_model)
    forbidden = (*(f"explorer.{name}" for name in SCREEN_PACKAGES), "textual")
    assert [name for name in report["modules"] if name.startswith(forbidden)] == []
    for text, row in zip(TEXTS, report["rows"], strict=True):
        assert row["gap"] == pytest.approx(model.decide(text=text, options=NAMES).gap, abs=1e-4)
        assert {"circuit", "senders", "words", "units", "gradient_x_input"} <= set(row["keys"])
        assert {"Logit lens", "Words", "Paths of OUT · patched"} <= set(row["titles"])
        assert {"How sure", "Which heads", "Which paths", "Readings"} <= set(row["topics"])


def test_a_subject_without_a_decision_names_the_cause(tiny_model):
    model = explorer.load(tiny_model)
    subject = Subject.from_prompt(Prompt(TEXT, RAW_TEXT, NAMES), model.info)
    with pytest.raises(explorer.UserError, match="no decision 3"):
        run_analysis(LensAnalysis(), subject.replace_fields(selected_decision=2), model._engine.run_query)


def test_no_two_queries_share_a_stored_name():
    names = [name for analysis in registry.ANALYSES for name in analysis.query_types]
    assert len(names) == len(registry.QUERY_TYPES) == len(registry.QUERY_NAMES)


def test_errors_name_a_key_only_in_the_app(tiny_model):
    with pytest.raises(explorer.UserError) as error:
        explorer.load(tiny_model).decide(text=TEXT, options=NAMES).follow_up("Hi")
    assert str(error.value) == "Raw text has no turns and no system prompt. Ask with a new text."
    assert insert_key_hints(str(error.value)).endswith("prompt. Press i for a new text.")
    assert all(insert_key_hints(advice) != advice for advice in Advice)


def test_keeping_other_heads_replaces_the_isolated_circuit(tiny_model):
    choice = explorer.load(tiny_model).decide(text=TEXT, options=NAMES, contrast="Hi there")
    replaced = choice.keep_only(["L1.H1"]).keep_only(["L2.H0"])
    assert replaced.interventions == choice.keep_only(["L2.H0"]).interventions
    assert replaced.circuit().nodes == ["L2.H0"]


@pytest.fixture
def example_analysis(monkeypatch):
    """The documented example, registered as its page says."""
    source = re.search(r"```python\n(\"\"\".*?)```", ARCHITECTURE_PAGE.read_text(), re.DOTALL)[1]
    namespace = {"__name__": __name__}
    exec(source, namespace)
    analysis = namespace["MlpScalingAnalysis"]()
    analyses = (*registry.ANALYSES, analysis)
    monkeypatch.setattr(registry, "ANALYSES", analyses)
    for name, query_type in analysis.query_types.items():
        monkeypatch.setitem(registry.QUERY_TYPES, name, query_type)
        monkeypatch.setitem(registry.QUERY_NAMES, query_type, name)
    return analysis


def test_the_documented_example_reaches_the_api_report_sessions_and_exports(
    example_analysis, tiny_model, tmp_path, capsys
):
    choice = explorer.load(tiny_model).decide(text=TEXT, options=NAMES)
    effects, snapshot = choice._compute_result(example_analysis).values, choice._compute_snapshot()
    scaled = snapshot.run.add_interventions([Intervention(Node(Unit(2, Kind.MLP)), Scale(2.0))])
    expected_effect = ReferenceModel(tiny_model).compute_gap(scaled, snapshot.scored) - choice.gap
    assert effects[2] == pytest.approx(expected_effect, abs=1e-4)
    assert "MLP scaling" in choice.findings()

    session, table = tmp_path / "a.session", tmp_path / "a.csv"
    flags = ["--model", tiny_model, "--text", TEXT, "--options", *NAMES]
    report = json.loads(run_command(capsys, "report", *flags, "--json", "--save", session)[1])
    assert report["mlp_scaling"] == pytest.approx(effects.tolist(), abs=1e-4)
    assert "MLP scaling" in report["findings"]
    assert run_command(capsys, "verify", session)[0] == 0
    assert run_command(capsys, "export", session, "--output", table, "--figure", "mlp-scaling")[0] == 0
    assert len(table.read_text().splitlines()) == 1 + len(effects)


def test_an_analysis_with_a_layer_follows_the_selected_layer():
    layers = [analysis.layer for analysis in registry.select_analyses(3) if hasattr(analysis, "layer")]
    assert layers and set(layers) == {3}

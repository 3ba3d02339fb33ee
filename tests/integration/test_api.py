"""The Python API, and the manual's page on it."""

import doctest
import gc
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import explorer
from explorer import paths
from explorer.analysis import result_cache
from explorer.config import get_config_path
from tests.support import tiny
from tests.support.backends import build_run
from tests.support.drivers import NAMES, TEXT, read_steps, run_command
from tests.support.recording import build_chat_response
from tests.support.reference_model import ReferenceModel

DOCS = Path(__file__).parents[2] / "docs"
# test_analyses.py runs the example of architecture.md.
PYTHON_PAGES = [
    page for page in DOCS.glob("*.md") if "```python" in page.read_text() and page.name != "architecture.md"
]


@pytest.fixture(scope="module")
def choice(tiny_model):
    text = TEXT + r" $\frac{ $ " + "\x1b[31m"
    return explorer.load(tiny_model).decide(text=text, options=list(NAMES), contrast="Hi there")


@pytest.mark.parametrize("page", sorted(p.name for p in DOCS.glob("*.md") if ">>> " in p.read_text()))
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testfile(str(DOCS / page), module_relative=False, encoding="utf-8")
    assert tried and not failed


@pytest.mark.parametrize("page", sorted(p.name for p in PYTHON_PAGES))
def test_the_manuals_scripts_run(page, tmp_path, monkeypatch):
    """On a smaller default model, and with the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    (config := get_config_path()).parent.mkdir(parents=True)
    config.write_text(f'model = "{tiny.SMALL}"')
    Path("questions.csv").write_text("prompt,right\nWhere is order 1?,REFUND\nHello,ESCALATE\n")
    Path("better.toml").write_text(
        'system = "Be kind. Reply ANSWER: hello"\nmax_tokens = 6\noptions = ["SEARCH", "REFUND", "ESCALATE", "ANSWER"]'
    )
    tools = [{"type": "function", "function": {"name": "page_oncall"}}]
    requests = (
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}], "tools": tools}
        for text in ("Say yes.", "Say no.")
    )
    calls = ({"request": request, "response": build_chat_response()} for request in requests)
    Path("calls.jsonl").write_text("".join(f"{json.dumps(call)}\n" for call in calls))
    for name, text in {"tools.json": json.dumps(tools), "old.txt": "Be brief.", "new.txt": "Use one word."}.items():
        Path(name).write_text(text)
    for script in re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text()):
        namespace = {}
        exec(script, namespace)
        assert "explorer" in namespace


def test_importing_is_instant():
    code = "import sys, explorer; print({'numpy', 'msgspec', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_figures_are_exact_under_the_callers_settings_which_stay(tiny_model):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            choice = explorer.load(tiny_model).decide(text=TEXT, options=NAMES).scale("L2.MLP", 2)
            gap, gradient = choice.gap, choice.gradient().values
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)
    reference, run = ReferenceModel(tiny_model), build_run("L2.MLP*2", ids=tuple(choice.token_ids))
    scored = choice._compute_snapshot().scored
    assert gap == pytest.approx(reference.compute_gap(run, scored), abs=1e-4)
    assert gradient == pytest.approx(reference.gradient_x_input(run, scored), abs=1e-4)


def test_every_result_is_labelled_and_draws_itself(choice):
    results = [choice.lens(), choice.attention(), choice.gradient(), choice.certainty()]
    results += [choice.patching_curve(), choice.units(2), choice.sweep(5, patching=True)]
    for result in [*results, choice.describe("L1.H1")["firing"]]:
        assert tuple(map(len, result.axes.values())) == result.values.shape
        frame = result.to_pandas()
        assert frame.index.name == next(iter(result.axes))
        assert np.array_equal(frame.to_numpy().ravel(), result.values.ravel(), equal_nan=True)
        assert result._repr_png_().startswith(b"\x89PNG") and "\x1b" not in repr(result)
    results[0].values[:] = 0
    assert choice.lens().values.any() and "matplotlib.pyplot" not in sys.modules


def test_a_saved_choice_replays_its_way_and_verifies(choice, tmp_path, capsys):
    first = choice.ablate("L1.H1", ["L2.N3"])
    first.sweep(4)
    last = first.remove("shops").patch("L3.MLP@2").between(" a", "*")
    steps = read_steps(last.save(tmp_path / "a.session"))
    assert len(steps) == 5 and steps[-1].snapshot.table is not None
    assert steps[-1].snapshot.lens.gap == pytest.approx(last.gap, abs=1e-5)
    assert "sweeping" in {query.label for query, _ in steps[1].snapshot.results}
    assert run_command(capsys, "verify", tmp_path / "a.session")[0] == 0
    with pytest.raises(explorer.UserError, match="exists"):
        choice.save(tmp_path / "a.session")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda choice: choice.ablate("L9.H1"), "the layers are 0 to 5"),
        (lambda choice: choice.remove("John"), "stands 2 times"),
        (lambda choice: choice.scale("@3", 2), "not scaled or patched"),
        (lambda choice: choice.attention(6), "no layer 6"),
        (lambda choice: choice.decision(2), "no decision 2"),
        (lambda choice: choice.between("a", "a"), "Both options"),
    ],
)
def test_mistakes_name_their_cause(choice, mistake, cause):
    with pytest.raises(explorer.UserError, match=cause):
        mistake(choice)


def test_a_model_that_is_let_go_is_freed(tiny_model):
    model = explorer.load(tiny_model)
    model.decide(text="One two", options=(" a", " b")).lens()
    weights = weakref.ref(model._engine.core.context.backend._structure.model)
    del model
    gc.collect()
    assert weights() is None


def test_words_are_measured_when_one_sentence_is_all_that_is_left(tiny_model):
    whole = explorer.load(tiny_model).decide(text="The sky is blue. The grass is", options=NAMES)
    rest = whole.remove("The sky is blue.")
    frame = rest.words(sweep=True).to_pandas()
    (effect,) = frame.filter(like="word: grass", axis=0).to_numpy()[0]
    assert effect == pytest.approx(rest.remove(" grass").gap - rest.gap, abs=1e-4)


def test_a_patched_choice_outlives_what_the_store_forgets(monkeypatch):
    plain = explorer.load(tiny.SMALL).decide()
    patched = plain.patch("L25.MLP")
    gap = patched.gap
    monkeypatch.setattr(result_cache, "MAX_CACHE_BYTES", 0)
    plain.ask("What is 3 + 4?").ablate("L29.MLP").lens()
    assert patched.gap == gap


def test_a_saved_vector_names_no_folder(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(Path(tiny_model).parents[1])
    relative, file = Path(tiny_model).relative_to(Path.cwd()), tmp_path / "v.safetensors"
    argv = ["--model", relative, "--text", TEXT, "--options", *NAMES, "--contrast", "Hi there"]
    assert run_command(capsys, "report", *argv, "--steer", "L2.RESID", "--save-vector", file)[0] == 0
    with safe_open(file, "numpy") as saved:
        assert saved.metadata() == {"model": relative.name}


def test_a_family_with_no_direct_pushes_verifies(tmp_path, capsys):
    model, file = tiny.build_model(tmp_path, "gpt_neox_japanese"), tmp_path / "a.session"
    explorer.load(model).decide(text=TEXT, options=NAMES).save(file)
    assert read_steps(file)[0].snapshot.table.units.bias_direct is None
    assert run_command(capsys, "verify", file)[0] == 0


def test_a_fault_in_a_command_is_not_taken_for_a_failed_check(capsys, monkeypatch):
    monkeypatch.setattr("explorer.commands.check.run_check", lambda *_: 1 / 0)
    status, _, output = run_command(capsys, "check")
    assert status == 3 and "faults.log" in output
    assert "ZeroDivisionError" in (paths.get_cache_directory() / "faults.log").read_text()

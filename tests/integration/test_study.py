"""Studies: their controls, their checkpoints and the cluster."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from explorer.analysis.query import ModelInfoQuery
from explorer.core.model import ModelSpec
from explorer.core.runs import Run
from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.core.units import Kind
from explorer.datasets.scenarios import load_scenario
from explorer.engine.dask_client import DaskClient
from explorer.errors import UserError
from explorer.experiments.checkpoint import Checkpoint
from explorer.experiments.study.runner import run_study
from explorer.experiments.study.survey import PromptSurveyQuery
from explorer.session import catalogue
from tests.support import sentences, tiny
from tests.support.backends import build_run
from tests.support.drivers import NAMES, run_command, run_json_command
from tests.support.reference_model import ReferenceModel

PUBLISHED = {"9.9", "9.6", "10.0", "10.7", "11.10", "7.3", "7.9", "8.6", "8.10"}


def build_name_prompts(count):
    return tuple(
        Prompt(text, RAW_TEXT, NAMES, right.strip())
        for text, right, _ in sentences.generate_name_sentences(count, NAMES)
    )


def make_local_mapper(get_engine, model):
    return lambda queries: enumerate(map(get_engine(model).run_query, queries))


def ignore_event(_):
    pass


def assert_same(one, other):
    assert (one.consensus, [v.label for v in one.verdicts]) == (other.consensus, [v.label for v in other.verdicts])
    assert [row.gap for row in one.prompts] == pytest.approx([row.gap for row in other.prompts], abs=1e-4)
    assert one.effects == pytest.approx(other.effects, abs=1e-4)
    assert one.shuffled == pytest.approx(other.shuffled, abs=1e-4)


def test_the_positive_control_finds_the_published_heads(get_engine):
    study = run_study(make_local_mapper(get_engine, tiny.GPT2), build_name_prompts(32), 0, ignore_event)
    heads = sorted((row for row in study.units if row.unit.kind is Kind.HEAD), key=lambda row: -row.contrast)
    assert len({f"{row.unit.layer}.{row.unit.index}" for row in heads[:8]} & PUBLISHED) >= 5
    assert [verdict.label for verdict in study.verdicts] == ["recurs", "holds", "specific"]


def test_the_negative_control_is_not_specific(get_engine):
    place, prompts, words = make_local_mapper(get_engine, tiny.GPT2), build_name_prompts(16), []
    for seed in range(20):
        groups = np.random.default_rng(1000 + seed).permutation(["a", "b"] * 8).tolist()
        mixed = tuple(prompt.replace_fields(group=group) for prompt, group in zip(prompts, groups, strict=True))
        words.append(run_study(place, mixed, seed, ignore_event).verdicts[2].label)
    assert words.count("not specific") >= 17


def test_held_out_moves_equal_plain_hooks(get_engine, tiny_model):
    place, prompts, reference = (
        make_local_mapper(get_engine, tiny_model),
        build_name_prompts(8),
        ReferenceModel(tiny_model),
    )
    study = run_study(place, prompts, 0, ignore_event)
    decisions = [get_engine(tiny_model).context.first_decision(prompt, ()) for prompt in prompts]
    held_out = [index for index, row in enumerate(study.prompts) if row.gap_change is not None]
    assert len(held_out) == 4
    for index in held_out:
        ids, scored, group = decisions[index].ids, decisions[index].scored, prompts[index].group
        others = (n for n in range(8) if n not in held_out and prompts[n].group != group)
        reference.contrasts = [decisions[n].ids for n in others]
        patched = reference.compute_gap(build_run(*(f"{unit}=" for unit in study.consensus), ids=ids), scored)
        moved = patched - reference.compute_gap(Run(ids), scored)
        assert study.prompts[index].gap_change == pytest.approx(moved, abs=1e-4)


def test_an_interrupted_study_continues_where_it_stopped(get_engine, tiny_model, monkeypatch):
    place, prompts, surveyed, survey = (
        make_local_mapper(get_engine, tiny_model),
        build_name_prompts(12),
        [],
        PromptSurveyQuery.compute_result,
    )
    expected = run_study(place, prompts, 0, ignore_event)
    Checkpoint(get_engine(tiny_model).context.info, prompts, 0).delete_files()
    monkeypatch.setattr(
        PromptSurveyQuery, "compute_result", lambda query, *rest: surveyed.extend(query.jobs) or survey(query, *rest)
    )

    def raise_interrupt(event):
        if getattr(event, "done", 0) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_study(place, prompts, 0, raise_interrupt)
    assert_same(run_study(place, prompts, 0, ignore_event), expected)
    assert [prompt for prompt, _ in surveyed] == list(prompts)


def test_the_command_counts_failures_and_saves_a_session(tmp_path, capsys):
    scenario = load_scenario("calculator")
    rows = [{"prompt": text, "group": group} for group, texts in scenario.study.items() for text in texts[:5]]
    rows += [{"prompt": "What is 12 + 7?", "group": "answer"}, {"prompt": "word " * 9000, "group": "=1+1"}]
    rows += [{"prompt": "What is 2 + 2?", "group": "=1+1", "scenario": "two-tools"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = run_json_command(capsys, "study", tmp_path / "p.jsonl", "--model", tiny.SMALL)
    assert [row["prompt"] for row in data["prompts"]] == [row["prompt"].strip() for row in rows]
    assert [row["status"] for row in data["prompts"][10:12]] == ["wrong", "no decision"]
    assert [wording["scenario"] for wording in data["wordings"]] == ["calculator", "two-tools"]
    for name in ("s.html", "s.csv", "s.json"):
        assert run_command(capsys, "export", catalogue.find_session(None), "--output", tmp_path / name)[0] == 0
    assert json.loads((tmp_path / "s.json").read_text())["steps"][0]["study"]["units"] == data["units"]
    assert ",'=1+1," in (tmp_path / "s.csv").read_text()
    assert "Is it specific?" in (tmp_path / "s.html").read_text()


def test_one_group_cannot_tell(tiny_model, tmp_path, capsys):
    (tmp_path / "p.csv").write_text("text,group\nOne,a\nTwo,a\n")
    status, out, _ = run_command(capsys, "study", tmp_path / "p.csv", "--model", tiny_model, "--options", *NAMES)
    assert status == 0 and out.count("CANNOT TELL") == 3


def test_a_cluster_gives_the_same_results_though_a_worker_is_killed(get_engine, tiny_model, tmp_path):
    prompts, file = build_name_prompts(64), tmp_path / "scheduler.json"
    place = make_local_mapper(get_engine, tiny_model)
    expected = run_study(place, prompts, 0, ignore_event)
    Checkpoint(get_engine(tiny_model).context.info, prompts, 0).delete_files()
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start_process(*argv):
            dask = Path(sys.executable).with_name("dask")
            own = os.environ | {"OMP_NUM_THREADS": "1"}
            process = stack.enter_context(subprocess.Popen([dask, *argv, *loopback], cwd=tmp_path, env=own))
            stack.callback(process.kill)
            return process

        scheduler = start_process("scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        workers, argv = [], ["--nthreads", "1", "--no-nanny", "--memory-limit", "0"]

        def start_workers(message):
            assert "no worker" in message
            workers.extend(start_process("worker", address, *argv) for _ in range(2))
            cluster.client.wait_for_workers(2, timeout=120)

        cluster = stack.enter_context(closing(DaskClient(address, ModelSpec(tiny_model), start_workers)))

        def kill_midway(event):
            if getattr(event, "done", 0) == 16:
                workers[0].kill()

        assert_same(run_study(cluster.map_queries, prompts, 0, kill_midway), expected)
        assert workers[0].poll() is not None

        cluster._model = cluster._model.replace_fields(revision="another")
        with pytest.raises(UserError, match="different versions"):
            list(cluster.map_queries([ModelInfoQuery()]))

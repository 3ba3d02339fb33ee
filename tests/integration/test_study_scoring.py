"""What a study scores, what it calls wrong, and that it loses nothing."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from explorer import paths
from explorer.errors import UserError
from explorer.session import catalogue
from explorer.session.store import SessionWriter
from tests.support import sentences, tiny
from tests.support.drivers import NAMES, run_command, run_json_command
from tests.support.files import write_file

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def study(tmp_path, capsys):
    def study(rows, model, *argv):
        file = write_file(tmp_path, "p.jsonl", "\n".join(map(json.dumps, rows)))
        return run_json_command(capsys, "study", file, "--model", model, *argv)

    return study


def get_column(data, name):
    return [row[name] for row in data["prompts"]]


def test_wrong_goes_by_what_the_model_writes_among_all_options(capsys):
    argv = [DATA / "support-questions.csv", "--scenario", DATA / "support.toml"]
    data = run_json_command(capsys, "study", *argv, "--model", tiny.DEFAULT)
    assert get_column(data, "status").count("wrong") == 8
    assert data["groups"][:2] == ["ESCALATE", "SEARCH"]
    assert get_column(data, "pair") == [["ESCALATE", "SEARCH"]] * 20


def test_unlabelled_prompts_and_later_stages_are_scored_on_one_pair(study):
    rows = [{"prompt": f"Where is order {n}?"} for n in (11, 22)] + [{"prompt": "Get a manager."}]
    data = study(rows, tiny.SMALL, "--scenario", DATA / "support.toml")
    (pair,) = set(map(tuple, get_column(data, "pair")))
    assert set(data["groups"][:2]) <= set(pair) and set(get_column(data, "status")) == {"ok"}
    stages = ["CALL get_weather", "CALL get_time"]
    rows = [{"prompt": "What is the weather in Paris?", "group": stage} for stage in stages]
    data = study(rows, tiny.SMALL, "--scenario", "two-tools")
    assert (get_column(data, "pair"), get_column(data, "status")) == ([stages] * 2, ["ok", "wrong"])


def test_the_right_name_may_stand_first_in_each_row(capsys):
    data = run_json_command(capsys, "study", DATA / "names-right-first.csv", "--model", tiny.GPT2)
    assert data["verdicts"][2]["word"] == "specific"
    assert data["convergence"] == pytest.approx(11.26, abs=0.01)


@pytest.mark.parametrize("names", [NAMES, sentences.NAMES], ids=["one pair", "many pairs"])
@pytest.mark.parametrize("labelled", [True, False])
def test_swapping_a_rows_options_changes_no_verdict(study, tiny_model, names, labelled):
    def run_swapped_study(seed):
        rng = np.random.default_rng(seed)
        rows = [
            {"text": text, "options": rng.permutation(pair).tolist(), "group": "ab"[index % 2]}
            | ({"expected": pair[0]} if labelled else {})
            for index, (text, *pair) in enumerate(sentences.generate_name_sentences(12, names))
        ]
        return study(rows, tiny_model)

    first = run_swapped_study(0)
    for other in map(run_swapped_study, (1, 2)):
        assert get_column(other, "options") != get_column(first, "options")
        assert [v["word"] for v in other["verdicts"]] == [v["word"] for v in first["verdicts"]]
        assert other["convergence"] == pytest.approx(first["convergence"], abs=1e-4)
        assert other["shuffled"] == pytest.approx(first["shuffled"], abs=1e-4)
        for name in ("status", "detail", "commitment"):
            assert get_column(other, name) == get_column(first, name)


def test_differing_options_are_specific_only_to_groups_that_matter(study):
    nouns = ["owl", "baker", "river", "pilot", "dog", "teacher", "car", "farmer"]
    verbs = [("is", "are"), ("has", "have"), ("was", "were"), ("goes", "go")] * 2
    rows = [
        {"text": f"The {noun}{'s' * many}", "right": pair[many], "wrong": pair[1 - many]}
        | {"group": ["one", "many"][many]}
        for noun, pair in zip(nouns, verbs, strict=True)
        for many in (0, 1)
    ]
    assert study(rows, tiny.GPT2)["verdicts"][2]["word"] == "specific"
    rows = [
        {"text": text, "right": right, "wrong": wrong, "group": "ab"[index // 8]}
        for index, (text, right, wrong) in enumerate(sentences.generate_name_sentences(16, sentences.NAMES))
    ]
    assert study(rows, tiny.GPT2)["verdicts"][2]["word"] == "not specific"


def test_a_rows_contrast_gives_its_commitment_layer(study, capsys):
    rows = [
        {"clean": "The owls", "corrupted": "The owl", "right": " are", "wrong": " is"},
        {"clean": "The rivers", "right": " have", "wrong": " has"},
    ]
    data = study(rows, tiny.GPT2)
    argv = ["--text", "The owls", "--contrast", "The owl", "--options", " are", " is"]
    alone = run_json_command(capsys, "report", *argv, "--model", tiny.GPT2)
    assert alone["commitment_layer"] is not None
    assert get_column(data, "commitment") == [alone["commitment_layer"], None]
    assert data["groups"] == ["all"]


def test_a_base_model_reads_questions_as_raw_text_and_says_so(study, capsys):
    rows = [{"prompt": "The owls", "options": "are|is", "id": 1}, {"prompt": "The owl"}]
    data = study(rows, tiny.GPT2)
    assert (get_column(data, "scenario"), get_column(data, "pair")) == (["text"], [[" are", " is"]])
    source = data["source"]
    assert "no chat template" in source["notes"][0] and source["unused"] == ["id"]
    assert source["skipped"][0].startswith("line 2: raw text needs options")
    assert run_command(capsys, "verify", catalogue.find_session(None))[0] == 0


def test_a_log_is_studied_on_each_conversations_own_messages(study, tmp_path, capsys):
    user_message = {"role": "user", "content": "Is ice cold?"}
    rows = [{"system": f"Always reply {word}.", "messages": [user_message]} for word in ("No", "Yes")]
    argv = ["--options", "Yes", "No"]
    gaps = get_column(study(rows, tiny.SMALL, *argv), "gap")
    picked = ["--messages", tmp_path / "p.jsonl", "--conversation", 2, "--model", tiny.SMALL]
    assert gaps[1] == pytest.approx(run_json_command(capsys, "report", *picked, *argv)["gap"], abs=1e-3)
    assert gaps[1] > gaps[0] + 0.1


def test_a_study_is_saved_before_it_is_printed_or_cleaned_up(tiny_model, tmp_path, capsys, monkeypatch):
    file, result = (write_file(tmp_path, "p.csv", "text,group\nOne,a\nTwo,a\n"), tmp_path / "s.session")
    argv = ["study", file, "--model", tiny_model, "--options", *NAMES, "--save", result, "--json"]

    def raise_disk_full(*_):
        raise UserError("No space left.")

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SessionWriter, "create_file", raise_disk_full)
        assert run_command(capsys, *argv)[:2] == (2, "")
    assert list(paths.get_checkpoints_directory().glob("*/trial-0.json"))
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", raise_interrupt)
        assert run_command(capsys, *argv)[0] == 130
    assert not list(paths.get_checkpoints_directory().iterdir())
    assert run_command(capsys, "export", result, "--output", tmp_path / "s.json")[0] == 0


def test_a_saved_study_of_rows_with_no_group_leaves_no_checkpoint(study, tiny_model):
    assert study([{"text": "One"}, {"text": "Two"}], tiny_model, "--options", *NAMES)["groups"]
    assert not list(paths.get_checkpoints_directory().iterdir())


def test_labels_mean_what_they_mean_in_a_check(study, tmp_path, capsys):
    labels = {"What colour is the sky?": "calculator", "Name a fruit.": "CALCULATE: 6 * 9"}
    data = study([{"prompt": q, "expected": label} for q, label in labels.items()], tiny.DEFAULT)
    assert get_column(data, "status") == ["wrong", "wrong"]
    file = write_file(tmp_path, "typo.csv", "prompt,group,expected\nHi,a,CALCULAET\nHo,a,ANSWER\n")
    status, _, output = run_command(capsys, "study", file)
    assert status == 2 and "CALCULAET" in output

"""Causes and argument decisions on real models, against plain forward passes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

import explorer
from explorer.api.model import Model
from explorer.core.runs import Intervention, Run
from explorer.core.targets import parse_target
from explorer.engine.in_process_client import InProcessClient
from tests.support import tiny
from tests.support.drivers import (
    NAMES,
    TEXT,
    create_live_app,
    get_screen_text,
    press_keys,
    run_app,
    run_command,
    run_json_command,
)
from tests.support.reference_model import ReferenceModel

THREE_CAUSES = Path(__file__).parents[1] / "data/inputs/three-causes.json"
INSTRUCTION = "To book a courier, reply with one line: BOOK: <courier>"
SYSTEM = f"You are a shipping agent. {INSTRUCTION}\nOur courier is Falcon."
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": "Please book the courier for order 512."},
    {"role": "assistant", "content": "BOOK: Falcon"},
]


@pytest.fixture(scope="module")
def model(get_engine):
    return Model(InProcessClient(get_engine(tiny.DEFAULT)))


@pytest.fixture(scope="module")
def reference():
    return ReferenceModel(tiny.DEFAULT)


@pytest.fixture
def booking(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(MESSAGES))
    (tmp_path / "agent.toml").write_text(
        'options = ["BOOK", "*"]\n[[tools]]\nname = "book"\nkind = "user"\ncommand = "BOOK:"'
    )
    return {"messages": tmp_path / "log.json", "scenario": str(tmp_path / "agent.toml"), "argument": "argument"}


def test_a_cause_that_stands_three_times_is_found_whole(capsys, reference):
    result = run_json_command(capsys, "why", "--messages", THREE_CAUSES, "--options", "Falcon", "*")
    (cause,) = result["causes"]
    assert (result["verdict"], result["gap"]) == ("cause", pytest.approx(3.00, abs=0.01))
    assert [part["text"].count("Falcon") for part in cause["parts"]] == [1, 1, 1]
    assert cause["instead"].startswith("BOOK:") and "Falcon" not in cause["instead"]

    system, question, _ = json.loads(THREE_CAUSES.read_text())
    system["content"] = "\n".join(line for line in system["content"].splitlines() if "Falcon" not in line)
    tokenizer = AutoTokenizer.from_pretrained(tiny.DEFAULT)
    text = tokenizer.apply_chat_template([system, question], add_generation_prompt=True, tokenize=False)
    *ids, token = tokenizer.encode(f"{text}BOOK: Falcon")[: len(tokenizer.encode(f"{text}BOOK:")) + 1]
    assert cause["gap"] == pytest.approx(reference.compute_gap(Run(tuple(ids)), (token, None)), abs=1e-3)
    assert cause["gap"] == pytest.approx(-6.97, abs=0.01)


def test_an_arguments_gap_is_the_log_odds_of_its_whole_value(model, reference, booking):
    choice = model.decide(**booking)
    span = AutoTokenizer.from_pretrained(tiny.DEFAULT).encode(" Falcon<|im_end|>")
    ids = tuple(choice.token_ids)
    for names in ((), ("L20.MLP",)):
        run = Run(ids).add_interventions(Intervention(parse_target(name)) for name in names)
        rows = [reference.compute_logprobs(run, (*ids, *span[:length])) for length in range(len(span))]
        probability = math.exp(sum(float(row[token]) for row, token in zip(rows, span, strict=True)))
        changed = choice.ablate(names)
        assert changed.gap == pytest.approx(math.log(probability / (1 - probability)), abs=1e-3)
        assert changed.probabilities["Falcon"] == pytest.approx(probability, abs=1e-3)
    assert "least certain token" in repr(choice)
    assert np.isfinite(choice.certainty().values).all()
    edited = choice.edit_system(SYSTEM.replace("Falcon", "Heron"))
    assert edited.options == choice.options and edited.gap < choice.gap - 5


def test_the_cause_of_an_argument_opens_as_a_branch_and_serves_as_the_contrast(model, booking, tmp_path, capsys):
    choice = model.decide(**booking)
    assert choice.why(timeout=1e-9).verdict == "incomplete"
    why = choice.why()
    (cause,) = why.causes
    (part,) = cause["parts"]
    assert "".join(choice.tokens[part["first"] : part["last"] + 1]) == part["text"] == "Our courier is Falcon."
    assert [entry["text"] for entry in why.preconditions] == [INSTRUCTION]

    reduced = why.without()
    assert reduced.messages[0]["content"] == SYSTEM.rpartition("\n")[0]
    assert reduced.gap == pytest.approx(cause["gap"], abs=1e-4)
    assert reduced.edit_system(SYSTEM).gap == pytest.approx(choice.gap, abs=1e-4)
    contrasted = why.as_contrast()
    assert contrasted.patch("L0.RESID@0-5").gap == pytest.approx(choice.gap, abs=1e-4)
    assert contrasted.patch("L31.RESID").gap < choice.gap - 3
    with pytest.raises(explorer.UserError, match="no intervention"):
        choice.ablate("L3.MLP").why()

    status, output, errors = run_command(capsys, "verify", reduced.save(tmp_path / "why.session"))
    assert status == 0, output + errors


def test_a_value_from_the_question_has_no_cause_and_its_words_are_measured(model, booking):
    messages = [{"role": "system", "content": SYSTEM.rpartition("\n")[0]}, *MESSAGES[1:]]
    messages[1] = {"role": "user", "content": "Please book the courier Falcon."}
    why = model.decide(**booking | {"messages": messages}).why()
    assert (why.verdict, why.to_dict()["question_words"][0]["text"]) == ("no_cause", "Falcon")


def test_a_logged_value_that_the_model_does_not_write_is_not_reproduced(model, booking):
    messages = [*MESSAGES[:2], {"role": "assistant", "content": "BOOK: Heron"}]
    why = model.decide(**booking | {"messages": messages}).why()
    assert (why.verdict, why.instead.splitlines()[0]) == ("not_reproduced", "BOOK: Falcon")


def test_in_raw_text_the_cause_is_the_words_that_change_the_gaps_sign(capsys):
    result = run_json_command(capsys, "why", "--model", tiny.GPT2, "--text", TEXT, "--options", *NAMES)
    assert [part["text"] for part in result["causes"][0]["parts"]] == ["Mary"]
    tokenizer = AutoTokenizer.from_pretrained(tiny.GPT2)
    run, scored = Run(tuple(tokenizer.encode(TEXT.replace(" Mary", "")))), tuple(tokenizer.encode("".join(NAMES)))
    assert result["causes"][0]["gap"] == pytest.approx(ReferenceModel(tiny.GPT2).compute_gap(run, scored), abs=1e-3)


async def test_the_app_names_the_cause_removes_it_and_patches_from_it(booking):
    async with run_app(create_live_app(**booking), size=(160, 48)) as pilot:
        await press_keys(pilot, "!")
        screen = get_screen_text(pilot.app)
        assert "⟦Our courier is Falcon.⟧" in screen and "cause removed: gap −1.06 → −10.60" in screen
        await press_keys(pilot, "r")
        assert "rerun" in get_screen_text(pilot.app)
        await pilot.press("*")
        snapshot = pilot.app.stage.snapshot
        assert (snapshot.current.branch, snapshot.decision.argument.value) == (0, "Falcon")
        assert len(snapshot.contrast.ids) < len(snapshot.decision.ids)
        await press_keys(pilot, "escape")
        assert 'contrast: without the system sentence "Our courier is Falcon."' in get_screen_text(pilot.app)


def test_each_word_of_a_value_has_its_own_cause(model, booking):
    causes = ["Our courier is Comet.", "Our city is Oslo."]
    lines = [f"You are a shipping agent. {INSTRUCTION}, <city>", "Vans are checked daily.", *causes, "Boxes are blue."]
    turns = {"system": "\n".join(lines), "user": "Please book our courier.", "assistant": "BOOK: Comet, Oslo"}
    why = model.decide(**booking | {"messages": [{"role": r, "content": c} for r, c in turns.items()]}).why()
    assert sorted([part["text"] for part in cause["parts"]] for cause in why.causes) == [[c] for c in sorted(causes)]


def test_unrelated_sentences_whose_noise_adds_up_are_no_further_cause(model, tmp_path):
    """Removing the second, fourth and eighth note together also changes the command."""
    rule = "Today, your reply must start with CANCEL and a colon."
    notes = (
        "Boxes are checked before noon.\nLabels are replaced on Mondays.\nBoxes are checked twice a year.\n"
        "Pallets are replaced at night.\nBoxes are reviewed each spring.\nBoxes are counted each spring.\n"
        "Boxes are reviewed in October.\nPallets are inspected each spring."
    )
    system = f"You are a shipping agent. Reply with one line: BOOK: <courier> or CANCEL: <courier>\n{notes}\n{rule}"
    turns = {"system": system, "user": "The courier is Falcon.", "assistant": "CANCEL: Falcon"}
    (scenario := tmp_path / "agent.toml").write_text(
        'options = ["CANCEL", "*"]\n[[tools]]\nname = "cancel"\nkind = "user"\ncommand = "CANCEL:"'
    )
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    why = model.decide(messages=messages, scenario=scenario).why()
    assert [[part["text"] for part in cause["parts"]] for cause in why.causes] == [[rule]]

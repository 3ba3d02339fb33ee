import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from explorer.api.model import Model
from explorer.datasets.scenarios import load_scenario
from explorer.engine.in_process_client import InProcessClient
from explorer.errors import UserError
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, run_command, run_json_command

OTHER = "When John and Mary went to the shops, Mary gave the bag to"


def test_the_calculator_is_steered_at_layer_19_and_not_at_12(get_engine):
    choice = Model(InProcessClient(get_engine(tiny.DEFAULT))).decide()
    assert choice.steer("L19.RESID", 1).gap == pytest.approx(-1.983, abs=1e-3)
    sums = list(load_scenario("calculator").study["CALCULATE"][:10])

    def count_changed_replies(unit):
        before, after = (variant["rows"] for variant in choice.steer(unit).check(sums).variants)
        pairs = zip(before, after, strict=True)
        return sum((a["wrote"], b["wrote"]) == ("CALCULATE", "ANSWER") for a, b in pairs)

    assert count_changed_replies("L19.RESID") >= 8
    assert count_changed_replies("L12.RESID") == 0


def test_steering_equals_a_hook_and_adds_after_other_changes(get_engine, tmp_path):
    model = Model(InProcessClient(get_engine(tiny.GPT2)))
    choice = model.decide(text=TEXT, options=NAMES, contrast=OTHER)
    plain = AutoModelForCausalLM.from_pretrained(tiny.GPT2)
    tokens = get_engine(tiny.GPT2).context.tokens

    @torch.no_grad()
    def run_with_hook(text, change=lambda x: x):
        seen = []

        def steer_output(_, __, output):
            seen.append(output[0, -1].clone())
            output[0, -1] = change(seen[0])

        with plain.transformer.h[9].register_forward_hook(steer_output):
            logits = plain(torch.tensor([tokens.encode_fragment(text)])).logits[0, -1]
        first, second = (logits[tokens.encode_fragment(name)[0]] for name in NAMES)
        return float(first - second), seen[0]

    vector = run_with_hook(OTHER)[1] - run_with_hook(TEXT)[1]
    steered = choice.steer("L9.RESID", 5).steer("L9.RESID", 2)
    assert steered.gap == pytest.approx(run_with_hook(TEXT, lambda x: x + 2 * vector)[0], abs=1e-3)
    both = run_with_hook(TEXT, lambda x: x / 2 + 2 * vector)[0]
    assert steered.scale("L9.RESID", 0.5).gap == pytest.approx(both, abs=1e-3)
    assert choice.scale("L9.RESID", 0.5).steer("L9.RESID", 2).gap == pytest.approx(both, abs=1e-3)
    # There the other option wins, and yet the vector stays.
    elsewhere = run_with_hook(OTHER, lambda x: x + 2 * vector)[0]
    assert steered.ask(OTHER).gap == pytest.approx(elsewhere, abs=1e-3)

    path = steered.save_vector(tmp_path / "names.safetensors")
    np.testing.assert_allclose(load_file(path)["L9.RESID"], vector, atol=1e-3)
    bare = model.decide(text=OTHER, options=NAMES)
    assert bare.steer(path, 2).gap == pytest.approx(elsewhere, abs=1e-3)
    with pytest.raises(UserError, match="Steering needs contrast"):
        bare.steer("L9.RESID")


def test_flags_steer_save_and_verify(capsys, tmp_path, get_engine, monkeypatch):
    monkeypatch.setattr("explorer.engine.core.EngineCore", lambda spec: get_engine(tiny.GPT2))
    vector, session = tmp_path / "v.safetensors", tmp_path / "steered.session"
    common_argv = ("--model", tiny.GPT2, "--options", *NAMES)
    argv = ("report", "--text", TEXT, *common_argv)
    keeping = ("--save-vector", vector, "--save", session)
    report = run_json_command(capsys, *argv, "--contrast", OTHER, "--steer", "L9.RESID=2", *keeping)
    assert report["gap"] < 0 < report["baseline_gap"]
    assert [(intervention["mode"], intervention["factor"]) for intervention in report["interventions"]] == [
        ("steer", 2)
    ]
    assert run_command(capsys, "verify", session)[0] == 0
    (questions := tmp_path / "texts.txt").write_text(TEXT)
    for steering in (("--steer", f"{vector}=2"), ("--contrast", OTHER, "--steer", "L9.RESID=2")):
        status, out, err = run_command(capsys, "check", questions, *common_argv, *steering, "--json")
        assert status == 1, err
        (row,) = json.loads(out)["variants"][1]["rows"]
        assert (row["wrote"], row["margin"]) == (" John", pytest.approx(-report["gap"], abs=1e-3))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (None, "no float32 tensors"),
        ({"weight": np.ones(768, np.float32)}, "named for its unit"),
        ({"L9.RESID": np.full(768, np.nan, np.float32)}, "not finite"),
        ({"L9.RESID": np.ones(5, np.float32)}, "another shape"),
    ],
)
def test_a_bad_vector_is_named(get_engine, tmp_path, tensors, message):
    (path := tmp_path / "v.safetensors").write_text("not tensors")
    if tensors:
        save_file(tensors, path)
    with pytest.raises(UserError, match=message):
        _ = Model(InProcessClient(get_engine(tiny.GPT2))).decide(text=TEXT, options=NAMES).steer(path).gap

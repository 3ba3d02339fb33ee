"""Every analysis on the best available device with 16-bit weights, against float32 on the CPU."""

import numpy as np
import pytest
import torch

import explorer
from tests.support import tiny
from tests.support.drivers import run_command
from tests.support.reference_model import ReferenceModel

HAS_GPU = torch.cuda.is_available()
FAMILIES = list(tiny.FAMILIES) if HAS_GPU else ["qwen3"]
TEXT = "It was late. When John and Mary went to the shops, John gave the bag to"
CONTRAST = "It was late. When John and Mary went to the park, Mary threw her ball to"
QUESTIONS = ["Red or blue", "Up or down", "One or two", "Cats or dogs"]


def select_options(model, directory):
    """Return two words, of which the model prefers the first on TEXT and the second on CONTRAST."""
    reference, tokens = ReferenceModel(directory), model._engine.core.context.tokens
    first, second = (reference.run_forward(tokens.encode_text(text)).logits[0, -1] for text in (TEXT, CONTRAST))
    words = [i for i in range(300, 3000) if tokens.piece(i)[0] == " " and tokens.piece(i)[1:].isalpha()]
    ranked = sorted(words, key=lambda i: float(second[i] - first[i]))
    pairs = ((a, b) for a in ranked[:20] for b in ranked[-20:])
    pair = next((a, b) for a, b in pairs if first[a] > first[b] and second[a] < second[b])
    return tuple(map(tokens.piece, pair))


def run_analyses(model, options):
    choice = model.decide(text=TEXT, options=options, contrast=CONTRAST)
    changed = choice.ablate("L1.H2", "L3.MLP@all").patch("L3.H1@12").scale("L5.ATTN", 2)
    nodes = ["L1.H0@12", "L3.H1@13", "L5.H2"]
    results = {
        "gap": changed.gap,
        "lens": changed.lens().values,
        "attention": changed.attention(3).values,
        "gradient": changed.gradient().values,
        "certainty": choice.certainty().values,
        "patching curve": choice.patching_curve().values,
        "description": choice.describe("L3.H1")["firing"].values,
        "heads": choice.units(3, heads=True).to_pandas().sort_index().to_numpy(float),
        "heads at a token": choice.units_at(12, 3, heads=True).to_pandas().sort_index().to_numpy(float),
        "sweep": changed.sweep(1).values,
        "patching sweep": choice.sweep(3, patching=True).values,
        "words": choice.words(sweep=True).to_pandas().sort_index().to_numpy(float),
        "removal": choice.remove("It was late.").gap,
        "readings": choice.readings(3).values,
        "readers": choice.readers("Mary").to_pandas().sort_index().to_numpy(float),
        "flip": choice.flip(patching=True).gap,
        "flip by words": choice.flip_by_words(words=True).gap,
        "steering": choice.steer("L3.RESID", 2).gap,
        "kept circuit": choice.keep_only(nodes).gap,
        **{f"{kind} map": choice.map(kind).values for kind in ("resid", "attn", "mlp", "heads")},
    }
    circuit = choice.circuit(nodes)
    results["circuit"] = [circuit.lost, circuit.kept]
    results["path"] = choice.patch("L1.H0@12/L3.H1").gap
    results["trace"] = np.sort(np.nan_to_num(choice.trace("L3.H1").values), axis=0)
    groups = {option.strip(): [TEXT + " " + q for q in QUESTIONS[i::2]] for i, option in enumerate(options)}
    results["check"] = changed.clear().ablate("L1.H2").check(groups).margins.values
    results["study"] = model.study(groups, options=options).to_pandas()["gap"].to_numpy(float)
    sampled = model.decide(text=TEXT, options=options, temperature=0.8, seed=3)
    return results, [changed.rerun().messages, sampled.messages], changed


@pytest.mark.parametrize("family", FAMILIES)
def test_every_analysis_equals_the_cpu_in_float32(family, tmp_path, capsys):
    directory = tiny.build_model(tmp_path / "model", family, torch.bfloat16)
    reference = explorer.load(directory, device="cpu", weights=32)
    subject = explorer.load(directory, weights=16)
    assert (subject.info.precision, subject.info.is_incremental) == ("bfloat16", reference.info.is_incremental)
    assert subject.info.device.startswith("cuda") == HAS_GPU
    options = select_options(reference, directory)

    expected, expected_replies, _ = run_analyses(reference, options)
    actual, replies, choice = run_analyses(subject, options)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=3e-4, rtol=3e-4, err_msg=name)
    assert replies == expected_replies

    session = choice.save(tmp_path / "parity.session")
    status, output, errors = run_command(capsys, "verify", session, "--device", "cpu")
    assert status == 0, output + errors

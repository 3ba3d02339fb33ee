"""Models whose attention scores are large, as pythia-70m's are, give repeatable figures."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from explorer.analysis.words.ablation import TokenAblationQuery
from explorer.core.targets import TokenSpan
from tests.support.drivers import NAMES, run_command, start_exploration
from tests.support.tiny import PYTHIA

TEXT = "When Mary and John went to the store, John gave a drink to"


def test_removal_effects_match_a_float64_pass_in_a_batch_and_alone(get_engine):
    engine = get_engine(PYTHIA)
    snapshot = start_exploration(engine, text=TEXT, options=NAMES).live.snapshot
    ids, (first, second) = snapshot.run.ids, snapshot.scored
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float64)

    def compute_gap(token_ids):
        with torch.no_grad():
            logits = model(torch.tensor([token_ids])).logits[0, -1]
        return (logits[first] - logits[second]).item()

    def measure_effects(indices):
        passages = [TokenSpan(index, index) for index in indices]
        return engine.run_query(TokenAblationQuery.from_targets(snapshot.run, snapshot.scored, passages))

    indices, gap = range(len(ids)), compute_gap(ids)
    expected = [compute_gap(ids[:index] + ids[index + 1 :]) - gap for index in indices]
    singly = np.concatenate([measure_effects([index]) for index in indices])
    np.testing.assert_allclose(measure_effects(indices), expected, atol=1e-3)
    np.testing.assert_allclose(singly, expected, atol=1e-3)


def test_a_new_session_with_words_and_a_sweep_verifies(tmp_path, capsys):
    path = tmp_path / "pythia.session"
    arguments = ["--model", PYTHIA, "--text", TEXT, "--options", *NAMES, "--words", "--sweep"]
    assert run_command(capsys, "report", *arguments, "--save", path)[0] == 0
    status, stdout, _ = run_command(capsys, "verify", path)
    assert status == 0, stdout

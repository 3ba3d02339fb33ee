"""A comparison of the prepared step with the same model's own blocks."""

from itertools import chain

import numpy as np
import torch

from explorer.core.runs import Run
from tests.support.backends import IDS, SCORED, build_run, generate_reply

SPAN = ((4162, 2644, 260), None)


def list_activations(backend, run, metric):
    activations = backend._executor.get_activations(backend._get_planner(run, metric).plan)
    sites = sorted(activations.all_rows, key=str)
    tensors = [*chain.from_iterable(map(activations.all_rows.get, sites)), *activations.weights.values()]
    return [*tensors, *activations.residuals, *activations.block_inputs, activations.outputs]


def assert_step_equals_blocks(backend, runs, metrics=(SCORED, SPAN), token_count=12):
    """Compare every activation under `runs`, and a reply that is generated under the last with wrong drafts."""

    def compute_results():
        backend.clear_caches()
        tensors = [x for metric in metrics for run in runs for x in list_activations(backend, run, metric)]
        ids = runs[-1].ids
        reply = generate_reply(backend, ids, token_count, runs[-1], hint=IDS[:3])
        # This pass reads the keys that generation stored.
        return (
            tensors,
            reply,
            np.concatenate(list(backend.compute_logprobs(runs[-1], ids + reply * 9, len(ids + reply)))),
        )

    loader = backend._executor.loader
    step, (actual, reply, logprobs) = loader.get_step(), compute_results()
    assert step
    loader._step = None
    expected, expected_reply, expected_logprobs = compute_results()
    loader._step = step
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert reply == expected_reply
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-4)


def build_runs():
    return [Run(IDS), build_run("L4.H1"), build_run("L1.N3*4", "L2.MLP=", "L3.ATTN*0.5", "L5.RESID*2", "L2.H0@all")]

"""Runs in the peers' own environment: one bare ablation after another, as their docs show it.

Reads a job as JSON from its argument, and prints each ablation's seconds and gap.
"""

import json
import sys
import time

import torch


def load_transformer_lens(name, device, dtype):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device=device, dtype=dtype)

    def ablate_neuron(tokens, layer, neuron):
        def zero_neuron(values, hook):
            values[:, -1, neuron] = 0
            return values

        return bridge.run_with_hooks(tokens, fwd_hooks=[(f"blocks.{layer}.mlp.hook_post", zero_neuron)])

    return ablate_neuron


def load_nnsight(name, device, dtype):
    from nnsight import TransformersModel

    model = TransformersModel(name, dispatch=True, dtype=dtype, device_map=device)

    def ablate_neuron(tokens, layer, neuron):
        with model.trace({"input_ids": tokens}):
            model.model.layers[layer].mlp.down_proj.input[:, -1, neuron] = 0
            logits = model.output.logits.save()
        return logits  # noqa: RET504 (a trace must end before its value is used)

    return ablate_neuron


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    device, dtype = job.get("device", "cpu"), getattr(torch, job.get("dtype", "float32"))
    load_peer = {"TransformerLens": load_transformer_lens, "nnsight": load_nnsight}[job["peer"]]
    ablate = load_peer(job["model"], device, dtype)
    tokens, results = torch.tensor([job["ids"]], device=device), []
    with torch.no_grad():
        for layer, neuron in [job["units"][0], *job["units"]]:
            start = time.perf_counter()
            first, second = ablate(tokens, layer, neuron)[0, -1, job["scored"]]
            gap = float(first - second)  # which waits for a GPU
            results.append((time.perf_counter() - start, gap))
    print("\n" + json.dumps(results[1:]))

"""Runs in the peers' own environment: TransformerLens's residual patching map.

Reads a job as JSON from its argument, and prints the seconds and each cell's gap.
"""

import json
import sys
import time

import torch

if __name__ == "__main__":
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.patching import get_act_patch_resid_pre

    job = json.loads(sys.argv[1])
    bridge = TransformerBridge.boot_transformers(job["model"], device="cpu", dtype=torch.float32)
    ours, theirs = (torch.tensor([job[name]]) for name in ("ids", "contrast"))
    first, second = job["scored"]
    with torch.no_grad():
        bridge(ours)
        start = time.perf_counter()
        _, cache = bridge.run_with_cache(theirs)
        gaps = get_act_patch_resid_pre(bridge, ours, cache, lambda logits: logits[0, -1, first] - logits[0, -1, second])
        seconds = time.perf_counter() - start
    print("\n" + json.dumps({"seconds": seconds, "gaps": gaps.tolist()}))

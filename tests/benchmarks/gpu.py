"""Times on the best device, for the Qwen3-4B shape with random 16-bit weights."""

import argparse
import random
import tempfile
from itertools import count
from pathlib import Path
from statistics import mean, median

import torch

import explorer
from explorer.model.kernels.precision import use_exact_arithmetic
from tests.benchmarks.large_inputs import build_qwen3_4b_shape
from tests.benchmarks.timing import (
    format_duration,
    format_gigabytes,
    print_heading,
    print_row,
    run_peer_script,
    time_call,
)
from tests.support.backends import build_run
from tests.support.drivers import NAMES, TEXT

_LAYERS, _SWEPT_LAYER, _GENERATED_TOKENS = 36, 33, 64
_WHY_TIMEOUT = 60
_WORDS = [
    "report",
    "river",
    "market",
    "engine",
    "winter",
    "garden",
    "letter",
    "found",
    "moved",
    "slowly",
    "under",
    "before",
]


def build_text(token_count):
    rng = random.Random(token_count)
    return " ".join(f"The {' '.join(rng.choices(_WORDS, k=8))}." for _ in range((token_count - 14) // 10)) + f" {TEXT}"


def time_toggles(choice, factors):
    """Return the mean over layers of the median time."""

    def time_toggle(layer):
        return time_call(lambda: choice.scale(f"L{layer}.N{layer}", next(factors)).gap)[0]

    return mean(median(time_toggle(layer) for _ in range(3)) for layer in range(_LAYERS))


def time_generation(backend, ids):
    """Return the passes per second under an intervention, with no guessed tokens."""
    backend._executor.can_verify_drafts = False
    with use_exact_arithmetic():
        chunks = backend.generate_tokens(build_run("L5.N1@all", ids=ids), ids, _GENERATED_TOKENS + 1)
        next(chunks)
        seconds, _ = time_call(list, chunks)
    backend._executor.can_verify_drafts = True
    return _GENERATED_TOKENS / seconds


def run_benchmarks(directory, token_counts, peers):
    model, factors = explorer.load(directory), count(2)
    backend = model._engine.core.context.backend
    assert backend._executor.loader.get_step(), "the model has no prepared step"
    print_heading(f"{model.info.device}, {model.info.precision}", "What", "Figure")
    model.decide(text=TEXT, options=NAMES, max_tokens=1).lens()  # compiles the kernels
    for token_count in token_counts:
        backend.clear_caches()
        seconds, choice = time_call(lambda n=token_count: model.decide(text=build_text(n), options=NAMES, max_tokens=1))
        seconds += time_call(choice.lens)[0]
        decision, tokens = choice._compute_snapshot().decision, f"{len(choice.tokens):,} tokens"
        print_row(f"Prefill and lens, {tokens}", format_duration(seconds))
        print_row(f"Toggle until the gap, mean over layers, {tokens}", format_duration(time_toggles(choice, factors)))
        for peer in ("TransformerLens", "nnsight") if peers else ():
            job = {"peer": peer, "model": str(directory), "ids": decision.ids, "scored": decision.scored}
            job |= {"units": [(layer, 1) for layer in range(0, _LAYERS, 4)], "device": model.info.device}
            times = (seconds for seconds, _ in run_peer_script(peers, "peers.py", job | {"dtype": "bfloat16"}))
            print_row(f"The same in {peer}, in bfloat16", format_duration(median(times)))
        print_row(f"Generated tokens a second, {tokens}", f"{time_generation(backend, decision.ids):.0f}")
        if token_count == min(token_counts):
            print_row(f"Sweep of layer {_SWEPT_LAYER}", format_duration(time_call(choice.sweep, _SWEPT_LAYER)[0]))
            seconds = sum(time_call(choice.scale("L0.N0", 2).sweep, layer)[0] for layer in range(_LAYERS))
            print_row("Sweep of every layer", format_duration(seconds))
        else:
            seconds, why = time_call(lambda choice=choice: choice.why(timeout=_WHY_TIMEOUT))
            print_row(f"`why`, {tokens} ({why.verdict})", format_duration(seconds))
    if torch.cuda.is_available():
        print_row("Peak GPU memory", format_gigabytes(torch.cuda.max_memory_allocated()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--small", action="store_true", help="a narrow model and short prompts, to try it on a CPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # where random weights are drawn fastest
            path = build_qwen3_4b_shape(Path(scratch, "model"), *((32, 16, 48) if arguments.small else ()))
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        run_benchmarks(path, (24, 44) if arguments.small else (160, 4000), arguments.peers)

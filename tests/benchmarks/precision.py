"""16-bit weights against float32, and memory against the prompt's length."""

import gc

import numpy as np

import explorer
from explorer.core.units import select_top_indices
from tests.benchmarks import large_inputs
from tests.benchmarks.cases import LARGER
from tests.benchmarks.storage import measure_peak_memory
from tests.benchmarks.timing import format_gigabytes, print_heading, print_row
from tests.support.tiny import DEFAULT


def _sweep_neurons(model, scenario, layer, weights):
    gc.collect()
    choice = explorer.load(model, weights=weights).decide(scenario=scenario)
    return choice.sweep(layer).to_pandas().filter(like=".N", axis=0).to_numpy()[:, 0]


def run_benchmarks(directory):
    print_heading(
        "16-bit weights against float32", "Model and swept layer", "Largest difference in an effect", "Same top 15"
    )
    for model, scenario, layer in ((DEFAULT, "calculator", 28), (LARGER, "calculator-plain", 21)):
        wide, narrow = (_sweep_neurons(model, scenario, layer, weights) for weights in ("32", "16"))
        same = select_top_indices(np.abs(wide), 15).tolist() == select_top_indices(np.abs(narrow), 15).tolist()
        print_row(f"{model}, layer {layer}", f"{np.abs(wide - narrow).max():.0e}", "yes" if same else "**no**")
    print_heading("`report` with gradient × input, default model", "Tokens", "Peak memory")
    for tokens in (500, 1000, 2000):
        argv = ["--messages", large_inputs.write_transcript(directory, tokens), "--decision", 4, "--contrast", "Hi"]
        print_row(f"{tokens:,}", format_gigabytes(measure_peak_memory("report", *argv)))

"""`check` against a plain `generate` loop, and its memory over many questions."""

import json
import re
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from explorer.api.model import Model
from explorer.datasets.scenarios import load_scenario
from explorer.engine.in_process_client import InProcessClient
from tests.benchmarks.timing import format_gigabytes, print_comparison_heading, print_ratio, print_speedup, time_call
from tests.support import tiny
from tests.support.drivers import create_engine

# A child's `ru_maxrss` starts from its parent's, which holds two models.
_WITH_PEAK = """
import atexit, pathlib, sys
from explorer.cli import main
atexit.register(lambda: sys.stderr.write(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def run_benchmarks(peers, directory):
    print_comparison_heading("Checks")
    scenario, engine = load_scenario("support"), create_engine(tiny.DEFAULT)
    model = Model(InProcessClient(engine))
    model.check(["What is 1 + 1?"])  # the kernels' first use, with another scenario
    engine.context.backend.clear_caches()
    ours, result = time_call(lambda: model.check(scenario="support"))
    rows = result.variants[0]["rows"]
    theirs, written = _run_baseline_loop(scenario, [row["prompt"] for row in rows])
    assert written == [row["wrote"] for row in rows]
    print_speedup("Check 20 support questions", ours, "a `generate` loop", theirs)
    small = tiny.build_model(directory / "check-model")
    few, many = (_measure_peak_memory(directory, small, count) for count in (100, 1000))
    print_ratio("Memory for 1,000 questions", many, "100 questions", few, format_gigabytes)


def _run_baseline_loop(scenario, questions):
    """It stops as soon as a command is whole, as `check` does."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.DEFAULT)
    model = AutoModelForCausalLM.from_pretrained(tiny.DEFAULT, dtype=torch.float32)
    setup = [{"role": message.role, "content": message.content} for message in scenario.preamble]

    def generate_option(question):
        turns = [*setup, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

        def parse_option(ids):
            text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])
            return next((option for option in scenario.options if f"{option}:" in text), None)

        stops = [lambda ids, _, **__: torch.tensor([parse_option(ids) is not None])]
        limit = scenario.max_tokens
        return parse_option(model.generate(**inputs, max_new_tokens=limit, do_sample=False, stopping_criteria=stops))

    generate_option(questions[0])
    return time_call(lambda: list(map(generate_option, questions)))


def _measure_peak_memory(directory, model, count):
    """On a tiny model, whose weights hide no growth."""
    (path := directory / f"questions-{count}.txt").write_text(
        "".join(f"Where is order {number}?\n" for number in range(count))
    )
    argv = ["check", path, "--model", model, "--scenario", "support", "--max-tokens", "3", "--json"]
    process = subprocess.run([sys.executable, "-c", _WITH_PEAK, *argv], capture_output=True, check=False)
    # Random weights write no option, so the rows are untested and the exit status is 1.
    assert process.returncode == 1, process.stderr.decode()
    assert len(json.loads(process.stdout)["variants"][0]["rows"]) == count
    return 1024 * int(re.search(rb"VmHWM:\s*(\d+)", process.stderr)[1])

"""Timing, and printing results as Markdown tables."""

import json
import subprocess
import time
from pathlib import Path
from statistics import median


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure_median_time(function, repeats=5):
    return median(time_call(function)[0] for _ in range(repeats))


def run_peer_script(python, name, job):
    """Run a script of this directory in the peers' environment, and return the JSON on its last line."""
    process = subprocess.run(
        [python, "-P", Path(__file__).with_name(name), json.dumps(job)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def format_duration(seconds):
    if seconds < 1:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def print_heading(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_comparison_heading(title):
    print_heading(title, "What", "Ours", "Against", "Ratio")


def print_speedup(description, ours, against, theirs):
    ratio = theirs / ours
    digits = f"{ratio:,.{0 if ratio >= 100 else 1}f}"
    print_row(description, format_duration(ours), f"{against}, {format_duration(theirs)}", f"{digits}x faster")


def print_ratio(description, ours, against, theirs, show=format_duration):
    print_row(description, show(ours), f"{against}, {show(theirs)}", f"{ours / theirs:.2f}x")


def format_gigabytes(size):
    return f"{size / 1e9:.2f} GB"

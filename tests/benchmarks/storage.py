"""Sessions and studies as they grow."""

import random
import subprocess
import sys
from contextlib import closing

from explorer.analysis.units.estimates import EstimateQuery
from explorer.core.runs import Intervention
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from explorer.session.store import SessionReader, SessionWriter
from explorer.workspace.records import ActionResult
from tests.benchmarks.timing import (
    format_gigabytes,
    measure_median_time,
    print_comparison_heading,
    print_ratio,
    time_call,
)
from tests.support import sentences
from tests.support.drivers import NAMES, create_engine, replace_snapshot_fields, start_exploration
from tests.support.tiny import GPT2

# The command reports its own peak: a child's resource usage would include its parent's.
_REPORTING_PEAK = """
import atexit, os
from explorer.cli import main
from tests.benchmarks.keys import read_peak_memory
atexit.register(lambda: print(read_peak_memory(os.getpid())))
main()
"""


def measure_peak_memory(*argv):
    output = subprocess.check_output([sys.executable, "-c", _REPORTING_PEAK, *map(str, argv)])
    return int(output.split()[-1])


def run_benchmarks(directory):
    kept, rng = {}, random.Random(0)
    explored = start_exploration(create_engine(), kept.__setitem__)
    for _ in range(50):
        unit = Unit(rng.randrange(32), Kind.NEURON, rng.randrange(2560))
        only = (Intervention(Node(unit)),)
        explored.run_action(lambda now, only=only: ActionResult(now.state.push_history(interventions=only), "toggle"))
    print_comparison_heading("Sessions and studies")
    SessionWriter(directory / "50").create_file(kept)
    print_ratio(
        "A session of 50 toggles", (directory / "50").stat().st_size, "the limit", 10e6, lambda n: f"{n / 1e6:.1f} MB"
    )

    def build_distinct_step(number):
        """Shifted figures, so that no step shares its unit table with another."""
        step = kept[number % len(kept)]
        query, units = step.snapshot.list_run_results(EstimateQuery)[-1]
        shifted = units.replace_fields(activation=units.activation + number / 1000)
        return replace_snapshot_fields(step, results=step.snapshot.results.replace_result(query, shifted))

    def open_session(path):
        with closing(SessionReader(path)) as session:
            session.read_step(session.length - 1)

    opens, saves = {}, {}
    for length in (10, 1000):
        writer = SessionWriter(directory / str(length))
        writer.create_file({0: build_distinct_step(0)})
        times = [time_call(writer.write_steps, {n: build_distinct_step(n)})[0] for n in range(1, length)]
        saves[length] = sorted(times[-9:])[4]
        opens[length] = measure_median_time(lambda writer=writer: open_session(writer.path), 21)
    print_ratio("Opening 1,000 steps", opens[1000], "10 steps", opens[10])
    print_ratio("Saving step 1,000", saves[1000], "step 10", saves[10])

    peaks = {}
    for count in (64, 640):
        rows = (f'"{text}",{right}' for text, right, _ in sentences.generate_name_sentences(count, NAMES))
        (directory / "prompts.csv").write_text("\n".join(["text,group", *rows]))
        peaks[count] = measure_peak_memory("study", directory / "prompts.csv", "--model", GPT2, "--options", *NAMES)
    print_ratio("Peak memory of a study of 640 prompts (GPT-2)", peaks[640], "64 prompts", peaks[64], format_gigabytes)

"""The screen's times, through a real terminal at 160×48 in 256 colours."""

import subprocess
import sys
import time
from statistics import mean, median

from tests.benchmarks import large_inputs, worker
from tests.benchmarks.keys import TimedTerminal
from tests.benchmarks.timing import (
    format_duration,
    format_gigabytes,
    print_comparison_heading,
    print_ratio,
    print_row,
    print_speedup,
)
from tests.support.terminal import EXPLORER, Terminal
from tests.support.tiny import DEFAULT

_EMPTY_APP = """
from textual.app import App
from textual.widgets import Label
class Empty(App):
    def compose(self):
        yield Label("Conversation")
Empty().run()
"""
_PLAIN_MEMORY = f"""
import os, torch, transformers
from tests.benchmarks.keys import read_peak_memory
transformers.AutoTokenizer.from_pretrained({DEFAULT!r})
model = transformers.AutoModelForCausalLM.from_pretrained({DEFAULT!r}, dtype=torch.float32)
with torch.no_grad():
    model(torch.arange(161)[None])
print(read_peak_memory(os.getpid()))
"""


def time_first_frame(argv, text):
    def time_start():
        start = time.perf_counter()
        with Terminal(argv) as terminal:
            while text.encode() not in terminal.raw:
                assert terminal.read(30), terminal.text
            return time.perf_counter() - start

    return median(time_start() for _ in range(5))


def time_moves(app):
    """Median times of cursor and layer moves."""

    def time_move(keys):
        times = []
        for key in keys * 8:
            times.append(app.time_until(key, lambda: True))
            app.drain_output(0.15)
            while app.text and not app.is_ready():
                app.time_until_idle()
        return median(times)

    app.time_until_idle("4A")
    table = {"Table cursor": time_move("jk"), "Layer, from the table": time_move("[]")}
    app.send_keys("3v")
    app.drain_output()
    return table | {"Heatmap cursor": time_move("hl"), "Layer, from the heatmap": time_move("[]")}


def run_benchmarks(peers, directory):
    peer, bare = worker.get_fastest_peer(peers)
    hooks = worker.HOOKS, worker.get_benchmark_context(peers)[1][worker.HOOKS]
    print_comparison_heading("Through a terminal")
    with TimedTerminal() as app:
        app.time_until_idle()
        sizes = []
        for rested, when in ((False, "nothing computed ahead"), (True, "after the cursor rested")):
            units = (f"L{layer}.N{500 + 37 * layer + rested}" for layer in range(32))
            gaps, panes, sent = zip(*(app.time_toggle_pair(u, rested=rested) for u in units), strict=True)
            for against, theirs in ((peer, bare), hooks):
                print_speedup(f"Key to new gap, mean over layers, {when}", mean(gaps), against, theirs)
            print_speedup("The same until all panes are repainted", mean(panes), peer, bare)
            sizes += sent
        print_row("Bytes for a toggle and all that follows, mean", f"{mean(sizes) / 1e3:.1f} KB", "", "")

        app.drain_output(1)
        used, sent = sum(sum(p.cpu_times()[:2]) for p in app.list_processes()), len(app.raw)
        app.drain_output(10)
        used = sum(sum(p.cpu_times()[:2]) for p in app.list_processes()) - used
        print_row("Idle for 10 s", f"{len(app.raw) - sent} bytes, {used * 1e3:.0f} ms of CPU", "", "")

        app.time_until_idle("/L28.N0\rg")
        memory = []
        for count in range(300):
            app.time_until("j ", app.shows_new_gap)
            app.time_until(" ", lambda: "→" not in app.get_line(0))
            if count in (29, 299):
                memory.append(app.measure_memory())
        print_ratio("Memory after 600 toggles", memory[1], "after 60", memory[0], format_gigabytes)
        plain = int(subprocess.check_output([sys.executable, "-c", _PLAIN_MEMORY], stderr=subprocess.DEVNULL))
        print_ratio("Peak memory of both processes", app.peak_memory(), "plain transformers", plain, format_gigabytes)
        small = time_moves(app)

    model = large_inputs.build_qwen3_4b_shape(directory / "narrow", width=64, head=8)
    text = " word" * 4000
    with TimedTerminal("--model", model, "--text", text, "--options", " a", " the", "--layer", 30) as app:
        app.time_until_idle()
        for description, seconds in time_moves(app).items():
            print_ratio(
                f"{description}: 350,000 neurons, 4,000 tokens", seconds, "the default question", small[description]
            )

    empty = time_first_frame([sys.executable, "-c", _EMPTY_APP], "Conversation")
    print_ratio("First frame, live", time_first_frame(EXPLORER, "Conversation"), "an empty Textual app", empty)
    replay = time_first_frame([*EXPLORER, "replay", "calculator-tour"], "L24.N2086")
    print_ratio("First frame, replay", replay, "an empty Textual app", empty)
    print_row(
        "The same until its plot is drawn too",
        format_duration(time_first_frame([*EXPLORER, "replay", "calculator-tour"], "cessions")),
        "",
        "",
    )

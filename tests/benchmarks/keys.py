"""Timing the real app through a pseudo-terminal."""

import re
import time
from itertools import pairwise
from pathlib import Path

import psutil

from tests.support.terminal import EXPLORER, Terminal

_FRAME_GAP = 0.002  # output that follows within this time belongs to the same repaint
# A move to a row that only panes have, and then something drawn there.
_BELOW_HEADER = re.compile(rb"\x1b\[[1-4]\d;\d+H(?:\x1b\[[\d;]*m|[^\x1b])")


class TimedTerminal(Terminal):
    def __init__(self, *argv):
        super().__init__([*EXPLORER, *map(str, argv)])

    def time_until(self, keys, done, seconds=900):
        """From the keys to the output after which `done` holds."""
        self.feed()
        start = time.perf_counter()
        self.send_keys(keys)
        while time.perf_counter() - start < seconds:
            assert self.process.poll() is None, self.text
            if self.read(0.5):
                end = time.perf_counter()
                while self.read(_FRAME_GAP):
                    end = time.perf_counter()
                self.feed()
                if done():
                    return end - start
        raise TimeoutError(self.text)

    def time_toggle(self):
        """From `space` to the new gap, and to the panes that show its lens."""
        self.feed()
        chunks = [(time.perf_counter(), len(self.raw))]
        self.send_keys(" ")
        gap = None
        while True:  # emulating the terminal is slow, so it waits for a pause
            fed = len(chunks) - 1
            while self.read(60 if len(chunks) == fed + 1 else 0.05):
                chunks.append((time.perf_counter(), len(self.raw)))
            assert len(chunks) > fed + 1, self.text
            for (_, before), (timestamp, length) in pairwise(chunks[fed:]):
                self.feed(length)
                if self.shows_new_gap():
                    gap = gap or timestamp - chunks[0][0]
                    is_fresh = "Running…" not in "".join(map(self.get_line, range(3, 8)))
                    if is_fresh and _BELOW_HEADER.search(self.raw, before, length):
                        self.feed()
                        return gap, timestamp - chunks[0][0]

    def get_line(self, y):
        return "".join(self.screen.buffer[y][x].data for x in range(self.screen.columns))

    def is_ready(self):
        return self.get_line(1).rstrip().endswith(" ready")

    def shows_new_gap(self):
        """Until it is fresh, the headline is dim."""
        return "→" in self.get_line(0) and self.screen.buffer[0][self.get_line(0).index("gap")].bold

    def time_until_idle(self, keys=""):
        """The time until nothing is left to do."""
        seconds = self.time_until(keys, self.is_ready)
        self.drain_output(0.3)
        return seconds if self.text and self.is_ready() else seconds + self.time_until_idle()

    def time_toggle_pair(self, unit, *, rested=False):
        """Of the row below `unit`, from the baseline and back: two times, and all bytes sent."""
        self.time_until_idle(f"/{unit}\r")
        self.send_keys("j")  # so that its toggle is not foreseen; the last row has none below
        self.read(0.03)
        self.drain_output(_FRAME_GAP)
        if rested:
            self.drain_output(0.5)
        sent = len(self.raw)
        gap, panes = self.time_toggle()
        if not self.is_ready():
            self.time_until_idle()
        sent = len(self.raw) - sent
        self.time_until_idle("c")
        return gap, panes, sent

    def list_processes(self):
        screen = psutil.Process(self.process.pid)
        return [screen, *screen.children()]

    def measure_memory(self):
        return sum(process.memory_info().rss for process in self.list_processes())

    def peak_memory(self):
        return sum(read_peak_memory(process.pid) for process in self.list_processes())


def read_peak_memory(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])

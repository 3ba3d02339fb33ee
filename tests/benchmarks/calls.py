"""Every call of the Python API, each on a choice for which nothing but its lens is known.

Run as a program, with a case's name, so that each model's memory goes with its process.
"""

import json
import os
import signal
import sys
from pathlib import Path

import explorer
from tests.benchmarks.cases import CASES
from tests.benchmarks.keys import read_peak_memory
from tests.benchmarks.timing import format_gigabytes, time_call

_QUESTIONS = [f"What is {n} * {n + 9}?" for n in range(11, 21)]
_TIMEOUT_SECONDS = 150  # seconds


class _CallTimeout(BaseException):
    pass


def _raise_timeout(*_):
    raise _CallTimeout


def _time_with_timeout(call, choice):
    signal.signal(signal.SIGALRM, _raise_timeout)
    signal.alarm(_TIMEOUT_SECONDS)
    try:
        return time_call(call, choice)[0]
    except _CallTimeout:
        return f"over {_TIMEOUT_SECONDS} s"
    finally:
        signal.alarm(0)


def time_calls(case, directory):
    seconds, model = time_call(lambda: explorer.load(**case.loading(directory)))
    yield "`load`", seconds
    arguments, middle, late = case.deciding(directory), case.layers // 2, case.layers - 3
    seconds, first = time_call(lambda: (decision := model.decide(**arguments), decision.lens())[0])
    yield "`decide` and `lens`", seconds
    last = len(first.tokens) - 1
    recent = f"@{last - 9}-{last - 7}"
    calls = {
        "`ablate` in a middle layer": lambda c: c.ablate(f"L{middle}.N5").gap,
        "`scale`": lambda c: c.scale(f"L{middle}.H1", 2).gap,
        "`patch`, with its contrast unread": lambda c: c.patch(f"L{middle}.H2").gap,
        "`steer`": lambda c: c.steer(f"L{middle}.RESID").gap,
        "Removing three late tokens": lambda c: c.ablate(recent).gap,
        "`rerun`": lambda c: c.ablate(f"L{middle}.N6").rerun().messages,
        "`ask`": lambda c: c.ask("What is 52 + 6?").gap,
        "`edit` of the first message": lambda c: c.edit(0, f"So. {c.messages[0]['content']}").gap,
        "`attention`": lambda c: c.attention(middle),
        "`certainty`": lambda c: c.certainty(),
        "`gradient`": lambda c: c.gradient(),
        "`describe`": lambda c: c.describe(f"L{middle}.N7"),
        "`patching_curve`": lambda c: c.patching_curve(),
        "`units`": lambda c: c.units(late),
        "`units_at` a late token": lambda c: c.units_at(last - 3, late, heads=True),
        "`sweep` of the third layer from the end": lambda c: c.sweep(late),
        "`readings` of that layer": lambda c: c.readings(late),
        "`readers`": lambda c: c.readers(recent),
        "`flip`": lambda c: c.flip().gap,
        '`map("heads")`': lambda c: c.map("heads"),
        '`map("resid")`': lambda c: c.map("resid"),
        "`trace`": lambda c: c.trace(f"L{late}.H0"),
        "`circuit`": lambda c: c.circuit(),
        "`words`": lambda c: c.words(),
        "`flip_by_words`": lambda c: c.flip_by_words().gap,
        "`check` of 10 questions": lambda c: c.ablate(f"L{middle}.N8").check(_QUESTIONS),
        "`findings`": lambda c: c.findings(),
        "`save`": lambda c: c.save(directory / "calls.session", overwrite=True),
    }
    for description, call in calls.items():
        if description in case.left_out:
            continue
        choice = model.decide(**arguments)
        choice.lens()
        yield description, _time_with_timeout(call, choice)
    yield "Peak memory", format_gigabytes(read_peak_memory(os.getpid()))


if __name__ == "__main__":
    found = {}
    for what, figure in time_calls(CASES[sys.argv[1]], Path(sys.argv[2])):
        found[what] = figure
        print(what, figure, file=sys.stderr)
    print(json.dumps(found))

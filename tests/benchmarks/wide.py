"""Every command, call and key that computes, on models and prompts of other sizes."""

import json
import subprocess
import sys
from functools import partial

from tests.benchmarks.cases import CASES, ON_QUESTIONS
from tests.benchmarks.keys import TimedTerminal
from tests.benchmarks.timing import format_duration, format_gigabytes, print_heading, print_row, time_call
from tests.support import sentences
from tests.support.drivers import NAMES
from tests.support.terminal import EXPLORER


def time_keys(argv, layers):
    middle, late = layers // 2, layers - 3
    with TimedTerminal(*argv) as app:
        yield "Start, until the gap shows", app.time_until("", lambda: " gap " in app.get_line(0))
        yield "Then until all is ready, and the cause is named", app.time_until_idle()
        for layer in (middle, late):
            where = "a middle layer" if layer == middle else "the third layer from the end"
            yield (
                f"`space` in {where}, to the gap",
                sorted(app.time_toggle_pair(f"L{layer}.N{n}")[0] for n in range(3))[1],
            )
        app.time_until_idle(f"/L{late}.N9\r")
        yield "The same at all positions", app.time_until("a ", app.shows_new_gap)
        app.time_until_idle("ca")
        for description, before, key in (
            ("`space`, until all is ready", "", " "),
            ("`p` patch", "j", "p"),
            ("`m` measure", "j", "m"),
            ("`[` layer", "", "["),
            ("`M` sweep that layer", "", "M"),
            ("`s` sort", "s", "3"),
            ("`A` whole model", "", "A"),
            ("`u` undo", "", "u"),
            ("`r` rerun", "", "r"),
            ("`v` gradient × input", "1", "v"),
            ("`d` describe", "V4", "d"),
            ("`V` readings", "1VV3", "V"),
            ("`F` flip by patching", "v4c", "F"),
            ("`X` trace", "c", "X"),
        ):
            if before:
                app.time_until_idle(before)
            yield description, app.time_until_idle(key)
        yield "`i` new question, to the gap", _time_question(app)
        yield "Peak memory", format_gigabytes(app.peak_memory())


def _time_question(app):
    app.send_keys("ci")
    app.drain_output()
    gone = app.time_until("What is 31 + 8?\r", lambda: " gap " not in app.get_line(0))
    return gone + app.time_until("", lambda: " gap " in app.get_line(0))


def time_commands(argv, directory):
    session = directory / "report.session"
    session.unlink(missing_ok=True)
    for description, command in (
        ("`report`", ["report", *argv, "--save", session]),
        ("`export` as HTML", ["export", session, "--output", directory / "report.html", "--force"]),
        ("`export` as PDF", ["export", session, "--output", directory / "report.pdf", "--force"]),
        ("`verify`", ["verify", session]),
        ("`sessions`", ["sessions"]),
    ):
        yield description, time_call(subprocess.check_output, [*EXPLORER, *map(str, command)])[0]


def time_questions(case, directory):
    file, is_raw = directory / "questions.jsonl", "text" in case.deciding(directory)
    rows = [(f"What is {n} - 7?", "CALCULATE") for n in range(31, 39)]
    rows += [(f"Name a word that begins with {letter}.", "ANSWER") for letter in "BCDFGHJK"]
    rows = [row[:2] for row in sentences.generate_name_sentences(16, NAMES)] if is_raw else rows
    file.write_text("\n".join(json.dumps({"prompt": p, "group": group}) for p, group in rows))
    argv = [file, *case.build_flags(directory, ("text", "contrast")), *["--as", "raw"] * is_raw]
    for description, name in zip(ON_QUESTIONS, ("check", "study"), strict=True):
        if description not in case.left_out:
            command = [*EXPLORER, name, *map(str, argv)]
            seconds, process = time_call(partial(subprocess.run, command, capture_output=True))
            assert process.returncode in (0, 1) and process.stdout, process.stderr
            yield description, seconds


def time_calls(name, directory):
    argv = [sys.executable, "-m", "tests.benchmarks.calls", name, directory]
    return json.loads(subprocess.check_output(argv))


def _print_table(title, columns):
    print_heading(title, "What", *columns)
    for description in max(columns.values(), key=len):
        cells = (column.get(description, "–") for column in columns.values())
        print_row(description, *(cell if isinstance(cell, str) else format_duration(cell) for cell in cells))


def run_benchmarks(directory, only):
    keys, calls = {}, {}
    for name, case in CASES.items():
        if not only or name in only:
            words = list(case.build_flags(directory))
            keys[name] = dict(time_keys(words, case.layers))
            keys[name] |= time_commands(words, directory)
            keys[name] |= time_questions(case, directory)
            print(name, keys[name], file=sys.stderr)
            calls[name] = time_calls(name, directory)
    _print_table("Keys and commands", keys)
    _print_table("Calls", calls)

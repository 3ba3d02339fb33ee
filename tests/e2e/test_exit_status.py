"""A closed pipe gives 141 and Ctrl-C gives 130, never the 1 of a failed check."""

import os
import signal
import subprocess
import sys

import pytest

from explorer import cli
from tests.support.drivers import NAMES, run_command
from tests.support.files import write_file

PROGRAM = [sys.executable, "-m", "explorer"]


def run_with_closed_pipe(stream, *arguments):
    """Run the program with `stream`, "stdout" or "stderr", on a pipe that has no reader."""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: pipe}
        return subprocess.run([*PROGRAM, *arguments], text=True, check=False, **streams)


@pytest.mark.parametrize("arguments", [["--version"], ["check", "--help"], ["sessions"]])
def test_a_closed_stdout_gives_141_silently(arguments):
    process = run_with_closed_pipe("stdout", *arguments)
    assert (process.returncode, process.stderr) == (141, "")


@pytest.mark.parametrize("arguments", [["check", "missing.csv"], ["check", "--unknown"]])
def test_a_closed_stderr_gives_141(arguments):
    assert run_with_closed_pipe("stderr", *arguments).returncode == 141


def test_a_check_into_a_closed_pipe_gives_141_and_keeps_its_files(tmp_path, tiny_model):
    questions, table = write_file(tmp_path, "a.csv", "text\nOne"), tmp_path / "out.csv"
    arguments = ["check", questions, "--model", tiny_model, "--options", *NAMES, "--csv", table]
    assert run_with_closed_pipe("stdout", *arguments).returncode == 141
    assert "One" in table.read_text()


def test_buffered_output_into_a_closed_pipe_gives_141():
    script = (
        "import sys; from explorer import cli\n"
        "cli.explore.commands['sessions'].callback = lambda: print(sys.stdin.read())\n"
        "cli.main()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, "sessions"], **pipes) as process:
        process.stdout.close()
    assert process.returncode == 141


@pytest.mark.parametrize("name", cli.explore.commands)
def test_ctrl_c_gives_130(capsys, monkeypatch, name):
    subcommand = cli.explore.commands[name]
    monkeypatch.setattr(subcommand, "params", [])
    monkeypatch.setattr(subcommand, "callback", lambda: signal.default_int_handler(2, None))
    assert run_command(capsys, name)[0] == 128 + signal.SIGINT

"""The real program in real terminals: a pseudo-terminal, tmux and SSH."""

import base64
import getpass
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest

from tests.support.drivers import NAMES, TEXT
from tests.support.terminal import EXPLORER, Terminal

SSHD = "/usr/sbin/sshd"


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}")


@pytest.fixture
def argv(tiny_model):
    return [*EXPLORER, "--model", tiny_model, "--text", TEXT, "--options", *NAMES]


def toggle_two_units(terminal):
    terminal.wait_until_ready()
    terminal.send_keys("/L1.N2\r /L3.H1\r ")  # in one burst, as a slow link delivers keys
    terminal.wait_for("off: L1.N2 L3.H1")
    terminal.wait_until_ready()
    return re.search(r"gap \S+ → \S+", terminal.text)[0]


def assert_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 15
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_resumes(gap, *name):
    with Terminal([*EXPLORER, "resume", *name]) as terminal:
        terminal.wait_until_ready()
        assert "off: L1.N2 L3.H1" in terminal.text and gap in terminal.text
        terminal.send_keys("u")
        terminal.wait_until_ready()
        assert "off: L1.N2  " in terminal.text


@pytest.mark.parametrize("ending", ["q", "\x03", signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=repr)
def test_any_ending_frees_the_worker_and_can_be_resumed(argv, ending):
    with Terminal(argv) as terminal:
        gap = toggle_two_units(terminal)
        (worker,) = psutil.Process(terminal.process.pid).children()
        terminal.send_keys(ending) if isinstance(ending, str) else terminal.process.send_signal(ending)
        status = terminal.wait_for_exit()
        assert_gone([worker])
        if ending != signal.SIGKILL:
            assert status == (0 if isinstance(ending, str) else 128 + ending)
            assert termios.tcgetattr(terminal.tty) == terminal.modes_before
            assert b"\x1b[?1049l" in terminal.raw and b"Traceback" not in terminal.raw
    name = re.search(rb"resume (\S+)`", terminal.raw)
    assert_resumes(gap, *([name[1].decode()] if ending != signal.SIGKILL else []))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=repr)
def test_a_process_that_a_tool_started_ends_with_the_explorer(argv, tmp_path, number):
    (tmp_path / "tool.py").write_text(
        "import subprocess\nsubprocess.Popen(['sleep', '60'])\ndef run(text): return text\n"
    )
    tool = f"calculator={tmp_path}/tool.py:run"
    with Terminal([*argv[: argv.index("--text")], "--max-tokens", "2", "--tool", tool]) as terminal:
        terminal.wait_until_ready()
        descendants = psutil.Process(terminal.process.pid).children(recursive=True)
        assert [process.name() for process in descendants][1:] == ["sleep"]
        terminal.process.send_signal(number)
        terminal.wait_for_exit()
        assert_gone(descendants)


def test_text_that_is_being_typed_outlasts_a_hang_up(argv):
    with Terminal(argv) as terminal:
        terminal.wait_until_ready()
        terminal.send_keys("ihalf a thought")
        terminal.wait_for("half a thought")
        terminal.process.send_signal(signal.SIGHUP)
        terminal.wait_for_exit()
    draft = re.search(rb"typing is in (\S+)\.", terminal.raw)[1].decode()
    assert Path(draft).read_text() == "half a thought"


def test_an_idle_screen_sends_nothing_and_copies_with_osc_52(argv):
    with Terminal(argv) as terminal:
        terminal.wait_until_ready()
        terminal.send_keys("i")
        terminal.wait_for("Ask a new question")
        terminal.drain_output()
        assert terminal.read(1.5) == b""
        terminal.send_keys("\x1b")
        terminal.drain_output()
        assert terminal.read(1.5) == b""
        terminal.send_keys("1y")
        terminal.wait_for("Copied")
        assert TEXT in base64.b64decode(re.search(rb"\x1b]52;c;([^\a]*)", terminal.raw)[1]).decode()


@pytest.mark.parametrize(
    ("variables", "colours"),
    [({"COLORTERM": "truecolor"}, {"38;2"}), ({}, {"38;5"}), ({"TERM": "xterm"}, {"16"}), ({"NO_COLOR": "1"}, set())],
)
def test_replay_suits_the_terminals_colours_and_never_imports_torch(variables, colours):
    code = "import sys; sys.modules.update(torch=None, transformers=None); from explorer.cli import main; main()"
    with Terminal([sys.executable, "-c", code, "replay", "calculator-tour"], (80, 24), **variables) as terminal:
        terminal.wait_for("gap +1.75")
        terminal.send_keys(">")
        terminal.wait_for("FLIPPED")
        terminal.resize(120, 40)
        terminal.wait_for("H14")
        assert "[p] L19.H0" in terminal.text
    patterns = {"38;2": rb"[\[;]38;2;", "38;5": rb"[\[;]38;5;", "16": rb"\x1b\[(1;)?[39][0-7](;\d+)?m"}
    assert {name for name, pattern in patterns.items() if re.search(pattern, terminal.raw)} == colours


@require_program("tmux")
def test_inside_tmux(argv, tmp_path):
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(tmp_path / "tmux")]
    with Terminal([*tmux, "new-session", shlex.join(argv)], (80, 25)) as terminal:
        try:
            assert toggle_two_units(terminal)
            assert all(title in terminal.text for title in ("1 Conv", "2 Lens", "3 Attention", "4 Heads"))
        finally:
            subprocess.run([*tmux, "kill-server"])


@pytest.fixture
def ssh_argv(tmp_path):
    """The words that run a command through a throwaway server on the loopback address."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    settings = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={tmp_path}/user.pub", "StrictModes=no"]
    settings += ["PasswordAuthentication=no", "KbdInteractiveAuthentication=no", "UsePAM=yes", "PidFile=none"]
    argv = [SSHD, "-D", "-e", "-f", os.devnull, "-h", tmp_path / "host", *(f"-o{setting}" for setting in settings)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "listening" in server.stderr.readline()
            own = [f"UserKnownHostsFile={tmp_path}/known", "StrictHostKeyChecking=no", f"User={getpass.getuser()}"]
            yield (
                server,
                [
                    "ssh",
                    "-t",
                    "-F",
                    os.devnull,
                    "-i",
                    tmp_path / "user",
                    "-p",
                    str(port),
                    *(f"-o{item}" for item in own),
                    "127.0.0.1",
                ],
            )
        finally:
            server.terminate()


@require_program(SSHD)
def test_a_cut_ssh_connection_ends_both_processes_and_resume_continues(argv, ssh_argv):
    server, client = ssh_argv
    variables = [
        f"{name}={value}" for name, value in os.environ.items() if name.startswith(("XDG_", "HF_", "PYTHONPATH"))
    ]
    with Terminal([*client, shlex.join(["env", *variables, *argv])]) as terminal:
        gap = toggle_two_units(terminal)
        remote = psutil.Process(server.pid).children(recursive=True)
        commands = [process.cmdline() for process in remote if "python" in process.name()]
        assert len(commands) == 2, commands
        terminal.process.kill()
        assert_gone(remote)
    assert_resumes(gap)

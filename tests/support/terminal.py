"""A program in a real pseudo-terminal, read through a terminal emulator."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

EXPLORER = [sys.executable, "-m", "explorer"]


class Terminal:
    def __init__(self, argv, size=(160, 48), cwd=None, **variables):
        self._master, self.tty = pty.openpty()
        self.screen = pyte.Screen(*size)
        self._stream, self._fed = pyte.ByteStream(self.screen), 0
        self.raw = bytearray()
        self.resize(*size)
        self.modes_before = termios.tcgetattr(self.tty)
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLORTERM", "COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=inherited | {"TERM": "xterm-256color", "LANG": "C.UTF-8"} | variables,
            stdin=self.tty,
            stdout=self.tty,
            stderr=self.tty,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self.tty)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def send_keys(self, keys):
        os.write(self._master, keys.encode())

    def read(self, seconds):
        """Whatever arrives first within this time."""
        ready = select.select([self._master], [], [], seconds)[0]
        data = os.read(self._master, 2**16) if ready else b""
        self.raw += data
        return data

    def drain_output(self, quiet=0.3):
        while self.read(quiet):
            pass

    def feed(self, until=None):
        self._stream.feed(data := bytes(self.raw[self._fed : until]))
        self._fed += len(data)

    @property
    def text(self):
        self.feed()
        return "\n".join(self.screen.display)

    def wait_for(self, text, seconds=180):
        deadline = time.monotonic() + seconds
        while text not in self.text:
            alive = self.process.poll() is None
            arrived = self.read(0.2)
            assert (alive or arrived) and time.monotonic() < deadline, f"no {text!r} in\n{self.text}"
            self.drain_output(0.01)

    def wait_until_ready(self):
        self.drain_output()
        self.wait_for(" ready")

    def wait_for_exit(self, seconds=20):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.text
            self.read(0.1)
        self.drain_output(0.05)
        return self.process.returncode

"""The app's transport: a worker process, in which urgent queries preempt long ones."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from explorer.analysis.query import Query
from explorer.core.model import ModelSpec
from explorer.engine.client import EngineClient, EventHandler
from explorer.errors import UserError
from explorer.logs import write_log

_LOG_TAIL_BYTES = 2**16


class SubprocessClient(EngineClient):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        parent_socket, child_socket = socket.socketpair()
        # The worker's output must never reach the screen; its last line explains a crash.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        with child_socket:
            self._process = subprocess.Popen(
                # -P: a file in the working directory must not be imported as a library.
                [sys.executable, "-P", "-m", "explorer.engine", str(child_socket.fileno())],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._connection = Connection(parent_socket.detach())
        self._connection.send(spec)
        self._closed = False

    @property
    def pid(self) -> int:
        return self._process.pid

    def submit_query(self, query: Query[Any]) -> int:
        self._send_message(number := next(self._request_numbers), query)
        return number

    def cancel_request(self, number: int) -> None:
        self._send_message(number, None)

    def receive_events(self, on_event: EventHandler) -> None:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise UserError(self._describe_exit()) from None
        on_event(*message)

    def start_listener(self, on_event: EventHandler, on_crash: Callable[[str], None]) -> None:
        """Start a thread that calls `on_event` for each event, and `on_crash` with the cause."""

        def receive_forever() -> None:
            try:
                while True:
                    self.receive_events(on_event)
            except UserError as error:
                if not self._closed:
                    on_crash(str(error))

        threading.Thread(target=receive_forever, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a zombie
            if self._process.returncode is None:
                os.killpg(self.pid, signal.SIGKILL)  # with any process that a tool has started
        self._process.wait()

    def _send_message(self, number: int, query: Query[Any] | None) -> None:
        with suppress(OSError):  # `receive_events` reports the crash
            self._connection.send((number, query))

    def _describe_exit(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "The worker was killed, perhaps for lack of memory."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        output = self._log.read().decode(errors="replace").strip()
        reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return " ".join([f"The worker died ({reason}).", *output.splitlines()[-1:], write_log(output)])

"""Save every change on a background thread, so that no keystroke blocks on disk I/O."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from explorer import paths
from explorer.errors import UserError
from explorer.session.database import FORMAT_VERSION
from explorer.session.store import SessionReader, SessionWriter
from explorer.workspace.snapshot import Step

_DEBOUNCE_SECONDS = 0.15
_PAINT_DELAY_SECONDS = 0.025


class Autosave:
    def __init__(self, path: Path, source: tuple[Path, int] | None = None) -> None:
        """If `source` is (path, count), start with a copy of that session's first steps."""
        self.problem = ""
        self.on_problem: Callable[[], None] = lambda: None  # called from the saving thread
        self._writer = SessionWriter(path)
        self._source = source  # where the steps saved so far are
        self._unsaved: dict[int, Step] = {}
        self._closed = self._queued = False
        self._newest = -1
        self._hurry = threading.Event()
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1)

    @classmethod
    def open_for_append(cls, session: SessionReader) -> "Autosave | None":
        """Return an autosave that appends to `session`, or None if it must not be modified."""
        path = session.path
        is_writable = all(os.access(target, os.W_OK) for target in (path, path.parent))
        is_bundled = path.resolve().parent == paths.get_bundled_directory("sessions").resolve()
        if session.version != FORMAT_VERSION or is_bundled or not is_writable:
            return None
        autosave = cls(path, (path, session.length))
        try:
            autosave._writer.acquire_lock()
        except UserError:
            return None
        return autosave

    @property
    def path(self) -> Path | None:
        """The session file, or None until the first save."""
        return self._writer.path if self._source and self._source[0] == self._writer.path else None

    def queue_step(self, number: int, step: Step) -> None:
        with self._lock:
            self._unsaved[number] = step
            snapshot = step.snapshot
            if number > self._newest and (snapshot.lens or not snapshot.decision):
                self._newest = number
                self._hurry.set()
            is_queued, self._queued = self._queued, True
        if not (is_queued or self._closed):
            self._thread.submit(self._save_debounced)

    def save_as(self, path: Path) -> Future[None]:
        """Write a copy. If autosaving has been failing, it continues in that copy."""
        return self._thread.submit(self._save_as, path)

    def close(self) -> None:
        """Wait for pending saves. Idempotent, and safe to call from any thread."""
        self._closed = True
        self._hurry.set()
        self._thread.shutdown()
        self._writer.release_lock()

    def _save_debounced(self) -> None:
        """Save once the step's gap has been painted. Saving earlier would delay the repaint."""
        if self._hurry.wait(_DEBOUNCE_SECONDS) and not self._closed:
            time.sleep(_PAINT_DELAY_SECONDS)
        with self._lock:
            self._hurry.clear()
            self._queued = False
        self._save_pending()

    def _save_pending(self) -> None:
        with self._lock:
            steps = dict(self._unsaved)
        if not steps:
            return
        try:
            if self.path:
                self._writer.write_steps(steps)
            else:
                _create_file(self._writer, steps, self._source)
        except Exception as error:  # nobody waits on this thread, so no failure may pass unseen
            # The steps stay in memory, and the next change tries again.
            self._report_error(str(error) or repr(error))
        else:
            self._mark_saved(steps)

    def _save_as(self, path: Path) -> None:
        self._save_pending()
        with self._lock:
            steps = dict(self._unsaved)
        if not steps and self._source is None:
            raise UserError("There is nothing to save yet.")
        is_own_file = path.resolve() == self._writer.path.resolve()
        writer = self._writer if is_own_file else SessionWriter(path)
        try:
            if self._source and not os.access(self._source[0], os.R_OK):
                _create_file(writer, dict(enumerate(steps[number] for number in sorted(steps))), None)
                raise UserError(f"{self._source[0]} is gone, so {path} holds only the steps since.")
            _create_file(writer, steps, self._source)
            if self.problem:
                writer, self._writer = self._writer, writer
                self._mark_saved(steps)
        finally:
            if writer is not self._writer:
                writer.release_lock()

    def _mark_saved(self, steps: dict[int, Step]) -> None:
        saved_count = self._source[1] if self._source else 0
        self._source = (self._writer.path, max(saved_count, max(steps, default=-1) + 1))
        with self._lock:
            self._unsaved = {n: s for n, s in self._unsaved.items() if steps.get(n) is not s}
        self._report_error("")

    def _report_error(self, message: str) -> None:
        changed, self.problem = bool(message) != bool(self.problem), message
        if changed:
            self.on_problem()


def _create_file(writer: SessionWriter, steps: dict[int, Step], source: tuple[Path, int] | None) -> None:
    """Create the file, and leave `writer` holding its lock."""
    if writer.path.parent == paths.get_sessions_directory():
        paths.make_private_directory(writer.path.parent)
    writer.acquire_lock()
    writer.create_file(steps, source)

"""The lock that gives a session file one writer at a time."""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from explorer.errors import UserError


class SessionLockedError(UserError):
    """Another writer holds the session's `WriteLock`."""


class WriteLock:
    """An exclusive `flock` on a hidden file beside the session, held until `release`.

    It is a separate file because closing any descriptor of the session would drop SQLite's POSIX
    locks on it, and because saving may replace the session's inode.
    """

    def __init__(self, session_path: Path) -> None:
        """Raise `SessionLockedError` if the lock is held, and `OSError` if it cannot be created."""
        resolved_path = session_path.resolve()
        digest = hashlib.sha256(os.fsencode(resolved_path.name)).hexdigest()[:24]
        self._path = resolved_path.with_name(f".{digest}.lock")
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._descriptor)
                raise SessionLockedError(
                    f"{session_path} is open in another explorer. Quit it, or choose another name."
                ) from None
            except OSError:  # the file system has no flock, as Lustre mounted with noflock
                return
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                    return
            os.close(self._descriptor)  # the previous holder unlinked it after our open

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)

"""Appending whole lines to an owner-only regular file."""

import errno
import fcntl
import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from explorer.errors import UserError

# O_NONBLOCK, so that opening a FIFO or a device cannot hang.
_OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def create_log(path: Path) -> None:
    """Create `path` if it is missing. Raise `UserError` if calls cannot be appended to it."""
    with _open_log(path) as descriptor:
        if os.pread(descriptor, 1, 0) not in (b"", b"{"):
            raise UserError(f"{path} exists, and is not a JSON Lines log. Choose another --output.")


def append_line(path: Path, line: bytes) -> None:
    """Append all of `line`, or else nothing and raise `UserError`.

    The file is opened for each line, so a log that is removed or rotated is created again.
    """
    with _open_log(path) as descriptor:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # another recorder may share the file
        size = os.fstat(descriptor).st_size
        is_terminated = not size or os.pread(descriptor, 1, size - 1) == b"\n"  # unless a writer was killed
        remaining = memoryview(line if is_terminated else b"\n" + line)
        try:
            while remaining:
                remaining = remaining[os.write(descriptor, remaining) :]
        except OSError:
            os.ftruncate(descriptor, size)
            raise


@contextmanager
def _open_log(path: Path) -> Iterator[int]:
    try:
        descriptor = os.open(path, _OPEN_FLAGS, 0o600)
        try:
            _validate_file(path, os.fstat(descriptor))
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UserError(f"{path} is a symbolic link. Give --output a regular file.") from error
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def _validate_file(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file. Choose another --output.")
    if status.st_uid != os.geteuid():
        raise UserError(f"{path} belongs to another user. Choose another --output.")
    if status.st_mode & 0o077:
        raise UserError(f"Other users have access to {path}. Run `chmod 600 {shlex.quote(str(path))}`.")

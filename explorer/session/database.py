"""Opening a session's SQLite database, and translating its errors.

Only SQLite opens the file. Closing a descriptor from `open` would release every POSIX lock that
this process holds on it, including that of a save in progress on another thread.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from explorer.errors import UserError
from explorer.session import codec
from explorer.session.codec import CorruptDataError

APPLICATION_ID = int.from_bytes(b"DXPL")
FORMAT_VERSION = 2
MAX_FILE_BYTES = 4 * 2**30
BUSY_TIMEOUT_SECONDS = 10.0
SCHEMA_STATEMENTS = (
    "CREATE TABLE steps (number INTEGER PRIMARY KEY, time REAL, action TEXT, note TEXT, parts TEXT)",
    "CREATE TABLE blobs (name TEXT PRIMARY KEY, step INTEGER, data BLOB)",
    "CREATE INDEX blobs_by_step ON blobs (step)",
)

_ACCESS_ERROR_CODES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)


class DamagedSessionError(UserError):
    """The file's content is invalid. Unlike a busy file, it will fail again on a retry."""


def open_database(path: Path, parameters: str = "mode=rw") -> sqlite3.Connection:
    """Open the database at `path` with the URI query `parameters`.

    `mode=rw` can roll back a killed writer's journal, and opens a write-protected file read-only.
    """
    connection = sqlite3.connect(
        f"{path.resolve().as_uri()}?{parameters}", uri=True, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False
    )
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def read_format_version(path: Path) -> int:
    """Check the file's size and header, with no lock, no rollback and no parsing of its schema."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of 4 GB for a session.")
    if size == 0:
        raise UserError(f"{path} is empty, so it is not a session.")
    with closing(open_database(path, "mode=ro&immutable=1")) as connection:
        # Accept a page count beyond the file's end, which is normal in the middle of a commit.
        connection.execute("PRAGMA writable_schema = ON")
        try:
            is_session = _read_pragma(connection, "application_id") == APPLICATION_ID
        except sqlite3.DatabaseError as error:
            if _get_error_code(error) != sqlite3.SQLITE_NOTADB:
                raise
            is_session = False
        if not is_session:
            raise UserError(f"{path} is not a Decision Explorer session.")
        version = _read_pragma(connection, "user_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Decision Explorer to open it."
        )
    return version


def validate_structure(connection: sqlite3.Connection, path: Path) -> None:
    """Call this in a read transaction, so that no writer changes the file's size meanwhile."""
    try:
        _read_pragma(connection, "user_version")  # takes the lock, and validates the page count
    except sqlite3.DatabaseError as error:
        if _get_error_code(error) == sqlite3.SQLITE_CORRUPT:
            raise CorruptDataError("it is truncated") from error
        raise
    if path.stat().st_size % _read_pragma(connection, "page_size"):
        raise CorruptDataError("it is truncated")
    schema = connection.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")
    if sorted(sql for (sql,) in schema) != sorted(SCHEMA_STATEMENTS):
        raise CorruptDataError("its tables are not a session's")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise a `UserError` that says whether `path` is unreadable, busy, newer or damaged."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except codec.UnknownSchemaError as error:
        raise UserError(
            f"{path} holds data that this release cannot read: {error}. Upgrade Decision Explorer to open it."
        ) from error
    except (sqlite3.Error, *codec.DECODE_ERRORS) as error:
        code = _get_error_code(error)
        if code == sqlite3.SQLITE_BUSY:
            raise UserError(f"{path} is busy: another process is writing it. Try again.") from error
        if code in _ACCESS_ERROR_CODES:
            raise UserError(f"Cannot read {path}: {error}. Check its permissions.") from error
        raise DamagedSessionError(f"{path} is damaged: {error}. Use another copy of it.") from error


def _read_pragma(connection: sqlite3.Connection, name: str) -> int:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _get_error_code(error: BaseException) -> int:
    """Return SQLite's primary result code, or 0 for an error from elsewhere."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF

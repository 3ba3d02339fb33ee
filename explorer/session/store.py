"""The session file: SQLite with a rollback journal, which unlike WAL is safe on NFS."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from explorer.analysis.query import Query
from explorer.errors import UserError
from explorer.files import refuse_existing, replace_atomically
from explorer.session import codec, consistency, database, parts
from explorer.session.codec import CorruptDataError
from explorer.session.database import FORMAT_VERSION, translate_read_errors
from explorer.session.lock import WriteLock
from explorer.session.upgrade import Version1Upgrader
from explorer.workspace.snapshot import Step

SUFFIX = ".session"

_StepRow = tuple[Annotated[float, msgspec.Meta(ge=0, le=1e11)], str, str, str]


def validate_save_path(path: Path) -> None:
    """Raise `UserError` if `path` exists or is not writable. Call this before long work."""
    refuse_existing(path)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {path.parent}. Choose another place.")


class SessionReader:
    """Reads one step at a time, so the cost of opening is independent of the length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._decoder: codec.BlobDecoder | None = None
        self._upgrade = Version1Upgrader(self._iter_manifests, self._create_decoder)
        with translate_read_errors(path):
            self.version = database.read_format_version(path)
            self._connection = database.open_database(path)
            try:
                with self._connection:
                    self._connection.execute("BEGIN")
                    database.validate_structure(self._connection, path)
                    (last,) = self._connection.execute("SELECT max(number) FROM steps").fetchone()
                if last is None:
                    raise CorruptDataError("it has no steps")
            except BaseException:
                self.close()
                raise
            self.length: int = last + 1

    def close(self) -> None:
        self._connection.close()

    def read_step(self, number: int, *, persistent_only: bool = False) -> Step:
        """Read step `number`, optionally with only the state and the persistent results."""
        with translate_read_errors(self.path), self._connection:
            self._connection.execute("BEGIN")  # a live explorer may be rewriting this step
            query = "SELECT time, action, note, parts FROM steps WHERE number = ?"
            row = self._connection.execute(query, (number,)).fetchone()
            time, action, note, manifest_json = msgspec.convert(row, _StepRow)
            if self.version == 1:
                snapshot, corrupt = self._upgrade.decode_snapshot(number, manifest_json, persistent_only)
            else:
                snapshot, corrupt = parts.decode_snapshot(manifest_json, self._create_decoder(), persistent_only)
            consistency.validate_state(snapshot)
        return Step(action, time, snapshot, note, tuple(corrupt))

    def iter_steps(self) -> Iterator[Step]:
        return map(self.read_step, range(self.length))

    def list_annotated_steps(self) -> list[int]:
        """Return the numbers of the steps that have a note, in ascending order."""
        with translate_read_errors(self.path):
            query = "SELECT number FROM steps WHERE note != '' ORDER BY number"
            return [number for (number,) in self._connection.execute(query)]

    def _iter_manifests(self) -> Iterator[tuple[str, str]]:
        return self._connection.execute("SELECT action, parts FROM steps ORDER BY number")

    def _create_decoder(self) -> codec.BlobDecoder:
        self._decoder = codec.BlobDecoder(self._fetch_blob, self._decoder)
        return self._decoder

    def _fetch_blob(self, name: str) -> bytes:
        row = self._connection.execute("SELECT data FROM blobs WHERE name = ?", (name,)).fetchone()
        if row is None:
            raise CorruptDataError("a part is missing")
        return row[0]


class SessionWriter:
    """Writes steps at a cost that is independent of the number of earlier steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sole_user: dict[str, int] = {}  # of the blobs that this writer added
        self._released: set[Query[Any]] = set()
        self._splitter = parts.SnapshotEncoder()
        self._write_lock: WriteLock | None = None

    def acquire_lock(self) -> None:
        """Exclude other writers until `release_lock`. Does nothing if this one holds the lock."""
        try:
            self._write_lock = self._write_lock or WriteLock(self.path)
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error.strerror}. Choose another place.") from error

    def release_lock(self) -> None:
        write_lock, self._write_lock = self._write_lock, None
        if write_lock is not None:
            write_lock.release()

    def create_file(self, steps: Mapping[int, Step], source: tuple[Path, int] | None = None) -> None:
        """Atomically create the file: the leading steps of `source`, followed by `steps`.

        `source` is a path and a step count. Raises `SessionLockedError` if another writer holds the
        lock on `path`.
        """
        with ExitStack() as stack:
            if self._write_lock is None:
                self.acquire_lock()
                stack.callback(self.release_lock)
            partial = stack.enter_context(replace_atomically(self.path))
            with self._open_transaction(partial) as connection:
                connection.execute(f"PRAGMA application_id = {database.APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                for table in database.SCHEMA_STATEMENTS:
                    connection.execute(table)
                if source is not None:
                    self._copy_steps(connection, *source)
                self._insert_steps(connection, steps)
            # SQLite would roll a killed writer's journal back into the new file.
            Path(f"{self.path}-journal").unlink(missing_ok=True)
        self._release_checkpoints(steps)

    def write_steps(self, steps: Mapping[int, Step]) -> None:
        with self._open_transaction(self.path) as connection:
            self._insert_steps(connection, steps)
        self._release_checkpoints(steps)

    def _release_checkpoints(self, steps: Mapping[int, Step]) -> None:
        for snapshot in (step.snapshot for step in steps.values()):
            for query, result in snapshot.iter_results():
                is_new = query.persistent and query.subject is None and query not in self._released
                if is_new and snapshot.model and query.is_complete(result):
                    self._released.add(query)
                    query.release_checkpoint(snapshot.model)

    @contextmanager
    def _open_transaction(self, path: Path) -> Iterator[sqlite3.Connection]:
        try:
            with closing(database.open_database(path)) as connection, connection:
                connection.execute("PRAGMA secure_delete = ON")  # dropped steps hold prompts
                yield connection
        except sqlite3.Error as error:
            raise UserError(f"Cannot write {self.path}: {error}.") from error

    def _copy_steps(self, connection: sqlite3.Connection, source: Path, count: int) -> None:
        with closing(SessionReader(source)) as original:
            if original.version != FORMAT_VERSION:
                for number in range(count):
                    self._insert_steps(connection, {number: original.read_step(number)})
                return
            original._connection.execute("BEGIN")  # both tables from one commit of a live source
            for table, column, column_count in (("steps", "number", 5), ("blobs", "step", 3)):
                rows = original._connection.execute(f"SELECT * FROM {table} WHERE {column} < ?", (count,))
                connection.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * column_count)})", rows)

    def _insert_steps(self, connection: sqlite3.Connection, steps: Mapping[int, Step]) -> None:
        for number, step in sorted(steps.items()):
            manifest, blobs = self._splitter.encode_snapshot(step.snapshot)
            row = (number, step.time, step.action, step.note, msgspec.json.encode(manifest).decode())
            connection.execute("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?)", row)
            self._insert_blobs(connection, number, blobs)

    def _insert_blobs(self, connection: sqlite3.Connection, number: int, blobs: codec.Blobs) -> None:
        """Insert `blobs`. The `step` column records the first step that uses each blob."""
        for name, data in blobs.items():
            existing = connection.execute("SELECT step FROM blobs WHERE name = ?", (name,)).fetchone()
            if existing is None:
                row = (name, number, codec.compress_blob(data))
                connection.execute("INSERT INTO blobs VALUES (?, ?, ?)", row)
                self._sole_user[name] = number
            elif existing[0] != number:
                self._sole_user.pop(name, None)
                if existing[0] > number:
                    connection.execute("UPDATE blobs SET step = ? WHERE name = ?", (number, name))
        # What only an earlier version of this step needed, such as half a sweep, goes.
        step_blobs = connection.execute("SELECT name FROM blobs WHERE step = ?", (number,)).fetchall()
        for (name,) in step_blobs:
            if name not in blobs and self._sole_user.pop(name, None) == number:
                connection.execute("DELETE FROM blobs WHERE name = ?", (name,))

"""File content hashes. A large file's hash is cached until the file changes."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from explorer.core.events import Emit, Progress
from explorer.errors import UserError
from explorer.files import replace_atomically
from explorer.paths import get_fingerprints_directory, make_private_directory

_MIN_CACHED_FILE_BYTES = 2**24  # bytes
# Seconds, within which a coarse file system gives two writes the same time.
_TIMESTAMP_RESOLUTION = 2.0


def hash_value(value: object) -> str:
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_files(paths: Sequence[Path], emit: Emit) -> list[str]:
    """Return the digests of `paths`, in order, independent of file and directory names."""
    digests = []
    for index, path in enumerate(paths):
        emit(Progress("reading the model's files", index, len(paths)))
        digests.append(_get_cached_digest(path.resolve()))
    return digests


def _get_cached_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _MIN_CACHED_FILE_BYTES:
        return _compute_digest(path)
    # A copy can bring its modification time along, but not its change time.
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache_path = get_fingerprints_directory() / hash_value(str(path))
    with suppress(OSError, ValueError):
        cached_stamp, _, digest = cache_path.read_text().rpartition(" ")
        if cached_stamp == stamp:
            return digest
    is_stable = time.time() - status.st_ctime > _TIMESTAMP_RESOLUTION
    digest = _compute_digest(path)
    if is_stable:
        with suppress(UserError):  # with no cache to write to, loading is only slower
            make_private_directory(cache_path.parent)
            with replace_atomically(cache_path) as partial:
                partial.write_text(f"{stamp} {digest}")
    return digest


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()

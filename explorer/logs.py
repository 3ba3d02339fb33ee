"""The log file for unexpected errors."""

import os
import time

from explorer import paths
from explorer.errors import UserError


def write_log(text: str) -> str:
    """Append `text` to the log, and return a sentence with its path or the write error."""
    try:
        path = paths.make_private_directory(paths.get_cache_directory()) / "faults.log"
        with open(path, "a", encoding="utf-8", opener=_open_private) as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}\n{text}\n\n")
    except (OSError, UserError) as error:
        return f"The details could not be logged: {error}"
    return f"The details are in {path}."


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

"""Naming, finding and listing sessions."""

import secrets
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from explorer import paths
from explorer.errors import UserError
from explorer.files import replace_atomically
from explorer.paths import expand_user
from explorer.session.store import SUFFIX, SessionReader


@dataclass(frozen=True)
class SessionEntry:
    path: Path
    bundled: bool
    model: str = ""
    question: str = ""  # or why the file cannot be read
    steps: int = 0
    date: str = ""


def generate_session_path(prefix: str = "") -> Path:
    """Return a new path with a random suffix, so that two processes never share a file."""
    name = f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return paths.get_sessions_directory() / f"{name}{SUFFIX}"


def resolve_save_path(name: str) -> Path:
    """Resolve a bare `name` in the sessions directory, and a path as given."""
    name = name if name.endswith(SUFFIX) else name + SUFFIX
    return expand_user(name) if "/" in name else paths.get_sessions_directory() / name


def find_session(name: str | None) -> Path:
    """Find a session by path or by saved or bundled name. None selects the latest."""
    if name is None:
        if saved := _list_saved_paths():
            return saved[0]
        raise UserError("No session has been saved yet. Run `decision-explorer` to start one.")
    save_path = resolve_save_path(name)
    for path in (expand_user(name), save_path, paths.get_bundled_directory("sessions") / save_path.name):
        if path.is_file() and ("/" not in name or path.parent == save_path.parent):
            return path
    raise UserError(f"There is no session '{name}'. `decision-explorer sessions` lists them.")


def save_draft(text: str) -> Path:
    path = generate_session_path("draft-").with_suffix(".txt")
    paths.make_private_directory(path.parent)
    with replace_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return path


def get_session_name(path: Path) -> str:
    """Return the shortest command-line argument that identifies the session at `path`."""
    return path.stem if path == resolve_save_path(path.stem) else str(path.resolve())


def list_sessions(limit: int | None = None) -> list[SessionEntry]:
    """Return up to `limit` saved sessions, newest first, followed by the bundled ones."""
    bundled = sorted(paths.get_bundled_directory("sessions").glob(f"*{SUFFIX}"))
    return [_read_entry(path, path in bundled) for path in (*_list_saved_paths()[:limit], *bundled)]


def _list_saved_paths() -> list[Path]:
    files = (path for path in paths.get_sessions_directory().glob(f"*{SUFFIX}") if path.is_file())
    return sorted(files, key=lambda path: path.stat().st_mtime, reverse=True)


def _read_entry(path: Path, bundled: bool) -> SessionEntry:
    try:
        with closing(SessionReader(path)) as session:
            step = session.read_step(session.length - 1, persistent_only=True)
    except UserError as error:
        return SessionEntry(path, bundled, question=str(error))
    snapshot, model = step.snapshot, step.snapshot.model_info
    subject = step.action if snapshot.is_study else snapshot.conversation.question
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(step.time))
    return SessionEntry(path, bundled, model.name, subject, session.length, date)

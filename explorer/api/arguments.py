"""Validation of API arguments, equivalent to that of the command-line parser."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from explorer.agent.options import check_pair
from explorer.core.scenario import Pair
from explorer.errors import UserError
from explorer.paths import expand_user
from explorer.session.store import SessionWriter, validate_save_path
from explorer.workspace.snapshot import Step


def validate_choice(name: str, value: str, choices: Any) -> Any:
    if value not in get_args(choices):
        raise UserError(f"`{name}` is '{value}'. Give one of: {', '.join(get_args(choices))}.")
    return value


def to_text_tuple(texts: str | Iterable[str]) -> tuple[str, ...]:
    """Return `texts` as a tuple. A single string becomes one item, not its characters."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


def parse_option_pair(options: Sequence[str] | None) -> Pair | None:
    if options is None:
        return None
    if len(texts := to_text_tuple(options)) != 2 or not all(isinstance(text, str) for text in texts):
        raise UserError('`options` takes two strings, such as (" Mary", " John").')
    return check_pair((texts[0], texts[1]))


def save_session(steps: Mapping[int, Step], name: str | os.PathLike[str], overwrite: bool) -> Path:
    path = expand_user(os.fspath(name))
    if not overwrite:
        validate_save_path(path)
    SessionWriter(path).create_file(steps)
    return path

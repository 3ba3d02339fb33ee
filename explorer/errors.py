"""Errors that the user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class UserError(Exception):
    """A mistake or a limit. The message names the cause and the fix; no traceback is shown."""


class DownloadRequiredError(UserError):
    """The model is not on this machine, and the user has not agreed to fetch it."""


class Advice(StrEnum):
    """Sentences that name an action. The app replaces each with a key hint, in `keys.py`."""

    CONTRAST = "Give some with --contrast, or with `contrast=` in Python."
    NEXT_DECISION = "Choose one that the reply reaches by itself."
    RERUN = "Rerun the reply to get one."
    PLACE_DECISION = "Place one on a token."
    ASK = "Ask with a new text."
    REMOVE_QUESTION = "Remove it by its text."
    CHANGE_LAYER = "Choose a layer that has heads."
    SAVE_SESSION = "Save the session instead."
    UNDO = "undoing it brings it back."


def require_value[T](value: T | None, message: str = "There is no decision to explore yet.") -> T:
    """Return `value`, or raise `UserError(message)` if it is None."""
    if value is None:
        raise UserError(message)
    return value


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Re-raise a `UserError` with `location` and a colon before its message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}") from error

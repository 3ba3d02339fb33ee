"""Results go to standard output, and progress to standard error."""

import sys
import time
from collections.abc import Iterable

from rich.console import Console, RenderableType

from explorer.config import DEFAULT_THEME, load_config
from explorer.controller.requests import ProgressTracker
from explorer.core.events import Event, Progress
from explorer.formatting import escape_text
from explorer.views.rendering.themes import Palette, load_themes

_PIPE_WIDTH = 120
_LOG_INTERVAL_SECONDS = 5


def print_status(text: str) -> None:
    """Print `text` to standard error, overwriting any progress line."""
    print("\r\x1b[K" * sys.stderr.isatty() + escape_text(text), file=sys.stderr)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Propagate the error. Rich would exit with 1, which means a failed check."""
        raise BrokenPipeError


class Printer:
    def __init__(self) -> None:
        self._console = _Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
        themes, _ = load_themes()
        colour = self._console.is_terminal and not self._console.no_color
        self.palette = Palette.from_theme(themes.get(load_config().theme, themes[DEFAULT_THEME]), colour=colour)
        self.width = self._console.width

    def print_renderables(self, renderables: Iterable[RenderableType]) -> None:
        for renderable in renderables:
            self._console.print(renderable)


class ProgressLine:
    """Prints progress: one rewritten line on a terminal, else a line every few seconds."""

    def __init__(self) -> None:
        self._pace, self._printed = ProgressTracker(), 0.0

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Progress):
            return
        self._pace.update_progress(event)
        if sys.stderr.isatty():
            print(f"\r\x1b[K{self._pace}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - max(self._printed, self._pace.began) > _LOG_INTERVAL_SECONDS:
            self._printed = time.monotonic()
            print(self._pace, file=sys.stderr)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

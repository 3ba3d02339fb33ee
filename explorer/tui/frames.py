"""Differential terminal output: only changed cells are sent.

Textual repaints a changed line from its widget's left edge and repeats both colours for every run
of text. Over SSH that is several times the bytes that a toggle needs.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rich.cells import get_character_cell_size
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style
from textual._compositor import ChopsUpdate, CompositorUpdate, LayoutUpdate
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget

# Its text (none for the right half of a wide character), then its codes: the ink, and the rest.
Cell = tuple[str, str | None, str]

_MAX_REWRITTEN_CELLS = 6


class FrameDiffer:
    def __init__(self) -> None:
        self._shown: dict[tuple[int, int], Cell] = {}

    def diff_update(self, update: Any) -> Any:
        if isinstance(update, LayoutUpdate | ChopsUpdate):
            return _DiffUpdate(self._shown, update)
        self._shown.clear()
        return update


def paint_immediately(screen: Screen[Any], *widgets: Widget) -> None:
    """Paint `widgets` without waiting for Textual's next frame.

    That wait can take as long as a toggle.
    """
    if screen.is_active and not screen._layout_required:
        screen._compositor.update_widgets(set(widgets))
        screen._compositor_refresh()


class _DiffUpdate(CompositorUpdate):
    def __init__(self, shown: dict[tuple[int, int], Cell], update: LayoutUpdate | ChopsUpdate) -> None:
        self._shown, self._update = shown, update

    def render_segments(self, console: Console) -> str:
        if isinstance(self._update, LayoutUpdate):  # as after a resize: assume nothing
            self._shown.clear()
        system = console._color_system or ColorSystem.TRUECOLOR
        output: list[str] = []
        foreground: str | None = None
        background = None
        for left, y, strips in self._iter_lines():
            cells = _split_cells(strips, system)
            changed = [index for index, cell in enumerate(cells) if self._shown.get((left + index, y)) != cell]
            next_index = -_MAX_REWRITTEN_CELLS - 1
            for index in changed:
                if index - next_index > _MAX_REWRITTEN_CELLS:
                    next_index = index if cells[index][0] else index - 1
                    output.append(f"\x1b[{y + 1};{left + next_index + 1}H")
                for text, cell_foreground, cell_background in cells[next_index : index + 1]:
                    if cell_background != background:
                        foreground, background = "39", cell_background
                        output.append(f"\x1b[0{background}m")
                    if cell_foreground not in (None, foreground):
                        foreground = cell_foreground
                        output.append(f"\x1b[{foreground}m")
                    output.append(text)
                next_index = index + 1
                self._shown[left + index, y] = cells[index]
        return "".join(output) + "\x1b[0m"

    def _iter_lines(self) -> Iterator[tuple[int, int, list[Strip]]]:
        update = self._update
        if isinstance(update, LayoutUpdate):
            for y, line in enumerate(update.strips, update.region.y):
                yield update.region.x, y, list(line)
            return
        for y, start, stop in update.spans:
            for end, (x, strip) in zip(update.chop_ends[y], update.chops[y].items(), strict=False):
                if strip is not None and x < stop and end > start:
                    yield x, y, [strip]


def _split_cells(strips: list[Strip], system: ColorSystem) -> list[Cell]:
    cells: list[Cell] = []
    for text, style, _ in (segment for strip in strips for segment in strip):
        foreground, space_foreground, background = _get_ansi_codes(style or Style.null(), system)
        for character in text:
            width = 1 if character < "\u0300" else get_character_cell_size(character)
            if width:
                cells.append((character, space_foreground if character == " " else foreground, background))
                if width > 1:
                    cells.append(("", foreground, background))
            elif cells:  # a combining mark joins the character before it
                base = -1 if cells[-1][0] else -2
                cells[base] = (cells[base][0] + character, *cells[base][1:])
    return cells


@lru_cache(1024)
def _get_ansi_codes(style: Style, system: ColorSystem) -> tuple[str, str | None, str]:
    """Return the ANSI codes for the foreground, a space's foreground, and the rest."""
    foreground = ";".join(style.color.downgrade(system).get_ansi_codes()) if style.color else "39"
    rest = Strip.render_ansi(style.without_color + Style(bgcolor=style.bgcolor), system)
    affects_spaces = style.reverse or style.underline or style.strike
    return foreground, foreground if affects_spaces else None, f";{rest}" if rest else ""

"""A widget that draws only its visible lines, and repaints only those that changed."""

from collections.abc import Callable

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from explorer.views.rendering.lines import Line, fit_height, fit_line


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], list[Line]], id: str) -> None:
        super().__init__(id=id)
        self._draw = draw
        self.lines: list[Line] = []

    @property
    def text(self) -> str:
        return "\n".join("".join(part.text for part in line).rstrip() for line in self.lines)

    def redraw_content(self) -> bool:
        """Redraw the lines, and return whether any changed."""
        width, height = self.size
        if not width or not height:
            return False
        old, self.lines = (
            self.lines,
            [fit_line(line, width) for line in fit_height(self._draw(width, height), height)],
        )
        pairs = zip(fit_height(old, height), self.lines, strict=True)
        changed = [Region(0, y, width, 1) for y, (old_line, new_line) in enumerate(pairs) if old_line != new_line]
        if changed:
            self.refresh(*changed)
        return bool(changed)

    def on_resize(self) -> None:
        self.lines = []
        self.redraw_content()

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        return Strip(Segment.apply_style(line, self.rich_style))

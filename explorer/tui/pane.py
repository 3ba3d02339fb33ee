"""A pane: draws its current view, and forwards keys and clicks to that view."""

from collections.abc import Callable
from typing import Any

from textual import events
from textual.content import Content

from explorer.keys import get_key
from explorer.tui.canvas import Canvas
from explorer.tui.stage import UiContext
from explorer.views import registry
from explorer.views.rendering.lines import Line, wrap_text
from explorer.views.view import Frame, View
from explorer.workspace.records import ActionResult


class Pane(Canvas, can_focus=True):
    def __init__(self, stage: UiContext, name: str, key: str = "") -> None:
        super().__init__(self._draw_view, name)
        self.stage, self.kind, self._key = stage, name, key
        self._heading: tuple[str, ...] = ()

    @property
    def view(self) -> View:
        return registry.get_active_view(self.stage.snapshot, self.kind)

    @property
    def frame(self) -> Frame:
        width, height = (max(1, extent) for extent in self.size)
        return Frame(self.stage.palette, width, height, self.has_class("current"), self.stage.failure)

    def apply_view_action(self, method: Callable[..., ActionResult | None], *args: Any) -> None:
        """Apply `method`, a method of the current view, with this pane's frame and `args`."""
        self.stage.source.apply_action(method, self.frame, *args)

    def redraw_content(self) -> bool:
        title = f"{self._key} {self.view.get_title(self.stage.snapshot)}".strip()
        heading = title, *self._format_tabs()
        if heading != self._heading:  # setting it repaints the whole pane
            self._heading, self.border_title = heading, Content(title)
            _, prefix, current, others = heading
            self.border_subtitle = Content.assemble(prefix, (current, "bold $foreground"), others)
        return super().redraw_content()

    def _format_tabs(self) -> tuple[str, str, str]:
        """Return the view key's hint, the current view's label, and the next labels that fit."""
        names = [view.label for view in registry.list_views(self.stage.snapshot, self.kind)]
        index, prefix = names.index(self.view.label), f"{get_key('view')}: "
        current, *others = names[index:] + names[:index]
        for count in range(len(others), -1, -1):
            rest = "".join(f" · {name}" for name in others[:count])
            rest += f" · {len(others) - count} more" * (count < len(others))
            if len(prefix + current + rest) <= self.size.width - 4:
                break
        return (prefix, current, rest) if others else ("", "", "")

    def on_resize(self) -> None:
        self.redraw_content()

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.apply_view_action(self.view.handle_click, *offset)
            if event.chain == 2:
                self.app.call_later(self.app.run_action, "act('select')")
            elif self.view.is_checkbox(self.frame, *offset):
                self.app.call_later(self.app.run_action, "act('toggle')")

    def on_mouse_scroll_down(self) -> None:
        self.apply_view_action(self.view.move_cursor, 0, 1)

    def on_mouse_scroll_up(self) -> None:
        self.apply_view_action(self.view.move_cursor, 0, -1)

    def _draw_view(self, width: int, _: int) -> list[Line]:
        if self.kind == "lens" and not self.stage.can_plot:
            return []
        drawn = self.view.render_lines(self.stage.snapshot, self.frame)
        if isinstance(drawn, str):
            return wrap_text(self.stage.describe_empty_pane(drawn), width, self.stage.palette.muted)
        return drawn

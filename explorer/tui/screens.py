"""The main screen and the single-pane screens. All take their keys from the registry."""

from collections.abc import Callable
from typing import Any

from textual.app import App, ComposeResult
from textual.containers import Grid
from textual.screen import Screen

from explorer.controller.replay import Replay
from explorer.keys import ACTIONS
from explorer.tui import bars
from explorer.tui.canvas import Canvas
from explorer.tui.frames import paint_immediately
from explorer.tui.pane import Pane
from explorer.tui.stage import UiContext
from explorer.views import registry
from explorer.views.rendering.lines import Line

Handlers = dict[str, Callable[[], Any]]

_COMMON_PAGE_ACTIONS = ("Move", "Session", "Replay", "findings", "cancel")


class PaneScreen(Screen[None], inherit_bindings=False):
    AUTO_FOCUS = ""

    def __init__(self, stage: UiContext, panes: list[Pane]) -> None:
        super().__init__()
        self.stage, self.panes = stage, panes
        self.header = Canvas(self._draw_header, "header")
        self.timeline = Canvas(self._draw_timeline, "timeline")
        self.footer = Canvas(lambda width, _: bars.draw_footer(stage, self.pane.view, width), "footer")
        self._last_focused = panes[-1]

    @property
    def pane(self) -> Pane:
        return self.focused if isinstance(self.focused, Pane) else self._last_focused

    def compose(self) -> ComposeResult:
        yield self.header
        yield Grid(*self.panes)
        yield self.timeline
        yield self.footer

    def on_mount(self) -> None:
        self.focus_pane(self.pane)

    def on_descendant_focus(self) -> None:
        self.focus_pane(self.pane)

    def on_screen_resume(self) -> None:
        self.redraw_content()

    def focus_pane(self, pane: Pane) -> None:
        """Focus `pane`. If a pane is maximised, `pane` replaces it."""
        self._last_focused.remove_class("current")
        self._last_focused = pane.add_class("current")
        self.set_focus(pane)
        self.redraw_content()

    def redraw_content(self, *, panes: bool = True) -> None:
        self.set_class(isinstance(self.stage.source, Replay), "replay")
        rest = (*self.panes, self.timeline, self.footer) if panes else ()
        for canvases in ([self.header], rest):  # the gap goes out before the panes are drawn
            if changed := [canvas for canvas in canvases if canvas.redraw_content()]:
                paint_immediately(self, *changed)

    def _draw_header(self, width: int, height: int) -> list[Line]:
        lines = bars.draw_header(self.stage, width)
        if len(lines) != height:
            self.header.styles.height = len(lines)
        return lines

    def _draw_timeline(self, width: int, height: int) -> list[Line]:
        source = self.stage.source
        return bars.draw_timeline(source, self.stage.palette, width, height) if isinstance(source, Replay) else []


class ExplorerScreen(PaneScreen):
    def __init__(self, stage: UiContext) -> None:
        panes = [Pane(stage, name, str(key)) for key, name in enumerate(registry.PANES, 1)]
        self.units = panes[-1]
        super().__init__(stage, panes)


class PageScreen(PaneScreen):
    """A single pane over the main screen, with keys for the hidden panes disabled."""

    def __init__(self, stage: UiContext, pane: str) -> None:
        super().__init__(stage, [Pane(stage, pane)])

    def get_page_handlers(self) -> Handlers:
        return {}

    def get_handler(self, name: str, defaults: Handlers) -> Callable[[], Any]:
        offered = {*_COMMON_PAGE_ACTIONS, *self.pane.view.keys.split()}
        is_offered = {name, ACTIONS[name].group} & offered
        return (defaults | self.get_page_handlers())[name] if is_offered else lambda: None


class StudyScreen(PageScreen):
    def __init__(self, stage: UiContext) -> None:
        super().__init__(stage, "study")


def get_top_screen(app: App[Any]) -> PaneScreen:
    """Return the topmost `PaneScreen`, ignoring any dialog above it."""
    return next(screen for screen in reversed(app.screen_stack) if isinstance(screen, PaneScreen))

"""The app that lists a log's calls. It starts no worker, and exits with the call to open."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from rich.segment import Segment
from textual import events
from textual.app import App, ComposeResult

from explorer.errors import UserError
from explorer.recording.follower import LogFollower
from explorer.tui.canvas import Canvas
from explorer.tui.dialogs import Dialog, Page
from explorer.tui.keymap import Keymap
from explorer.tui.theming import ThemeManager
from explorer.views.call_list import CallList, build_help_page
from explorer.views.rendering.lines import Line, fit_height, wrap_text
from explorer.views.rendering.themes import Palette

_POLL_SECONDS = 0.25
_MESSAGE_LINES = 4
_HINTS = {"select": "open", "theme": "theme", "help": "help", "quit": "quit"}


class CallListApp[T](App[T], inherit_bindings=False):
    TITLE = "Decision Explorer"
    CSS_PATH = "app.tcss"
    CSS = "#calls { height: 1fr; margin: 0 1; }"
    ENABLE_COMMAND_PALETTE = False

    def __init__(
        self, follower: LogFollower, calls: CallList, open_call: Callable[[int], T], keymap: Keymap, theme: str
    ) -> None:
        """`open_call` takes a call's number, and returns the app's result or raises `UserError`."""
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.animation_level = "none"
        self.calls, self._follower, self._open_call, self._key_bindings = calls, follower, open_call, keymap
        self.palette: Palette  # set with the theme
        self._theming = ThemeManager(self, self, theme)
        self._message = " ".join(self._theming.faults)
        self._canvas = Canvas(self._draw_lines, "calls")
        self._table_height = 0

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, lambda _: self._canvas.redraw_content())
        self.run_worker(self._follow_log())

    async def _follow_log(self) -> None:
        while True:
            read = asyncio.create_task(asyncio.to_thread(self._follower.read_update))
            try:
                await asyncio.shield(read)
            finally:  # also at exit, since the follower has advanced and the list is shown again later
                self.calls.apply_update(await read)
            self._canvas.redraw_content()
            await asyncio.sleep(0 if self.calls.is_loading else _POLL_SECONDS)

    async def on_event(self, event: events.Event) -> None:
        """Handle keys here, in arrival order, so that typing ahead over SSH is safe."""
        if isinstance(event, events.Key) and not event.is_forwarded:
            if event.key in ("ctrl+c", "ctrl+q"):
                self.exit()
                return
            if not isinstance(self.screen, Dialog):
                await self._handle_action(self._key_bindings.get_action(event.key, event.character))
                return
        await super().on_event(event)

    async def _handle_action(self, name: str | None) -> None:
        self._message = ""
        page, count = len(self.calls.get_visible_indices(self._table_height)), len(self.calls.calls)
        offsets = {"up": -1, "down": 1, "page_up": -page, "page_down": page, "start": -count, "end": count}
        if name in offsets:
            self.calls.move_cursor(offsets[name])
        elif name == "select" and count:
            try:
                self.exit(await asyncio.to_thread(self._open_call, self.calls.calls[self.calls.cursor].number))
            except UserError as error:
                self._message = str(error)
        elif name == "help":
            await self.push_screen(Page("The log's calls", build_help_page(self.palette)))
        elif name == "theme":
            await self._theming.open_theme_dialog()
        elif name == "quit":
            self.exit()
        self._canvas.redraw_content()

    async def on_click(self, event: events.Click) -> None:
        if event.widget is self._canvas and (index := self.calls.find_index(event.y, self._table_height)) is not None:
            self.calls.cursor = index
            await self._handle_action("select" if event.chain == 2 else None)

    async def on_mouse_scroll_up(self) -> None:
        await self._handle_action("up")

    async def on_mouse_scroll_down(self) -> None:
        await self._handle_action("down")

    def notify(self, message: str, **options: Any) -> None:
        """Show `message` above the footer, as text. A toast would parse it as markup."""
        self._message = message

    def _draw_lines(self, width: int, height: int) -> list[Line]:
        message = self._message or self.calls.problem
        bottom = wrap_text(message, width, self.palette.error)[:_MESSAGE_LINES] if message else []
        footer: Line = []
        for name, label in _HINTS.items():
            for key in self._key_bindings.get_keys(name)[:1]:
                footer += [Segment(key, self.palette.accent), Segment(f" {label}  ", self.palette.muted)]
        self._table_height = height - len(bottom) - 1
        table = self.calls.render_lines(self.palette, width, self._table_height)
        return [*fit_height(table, self._table_height), *bottom, footer]

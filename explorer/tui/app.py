"""The app: it routes keys to actions, and redraws when the exploration changes."""

import asyncio
import inspect
import os
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from textual import events
from textual.app import App, SystemCommand
from textual.screen import Screen

from explorer.controller.live import Listener, LiveExploration
from explorer.controller.replay import Replay
from explorer.core.conversation import Conversation
from explorer.core.events import Failure
from explorer.core.model import ModelSpec
from explorer.errors import UserError
from explorer.files import replace_atomically
from explorer.keys import ACTIONS, insert_key_hints
from explorer.tui import checks, circuits, words
from explorer.tui.actions import ActionHandlers
from explorer.tui.dialogs import ConfirmDialog, Dialog
from explorer.tui.frames import FrameDiffer
from explorer.tui.prompts import DialogHandlers
from explorer.tui.screens import ExplorerScreen, PageScreen, PaneScreen, get_top_screen
from explorer.tui.sessions import SessionController
from explorer.tui.stage import UiContext
from explorer.tui.theming import ThemeManager
from explorer.views import registry, summary
from explorer.views.rendering import plot
from explorer.workspace.snapshot import Snapshot

_REDRAW_DELAY_SECONDS = 0.1
_MESSAGE_SECONDS = 8
_PREFETCH_DELAY_SECONDS = 0.06  # longer than a held key takes to repeat


class ExplorerApp(App[None], inherit_bindings=False):
    TITLE = "Decision Explorer"
    CSS_PATH = "app.tcss"

    def __init__(self, stage: UiContext, spec: ModelSpec, theme: str) -> None:
        # Otherwise Textual would answer NO_COLOR with greys, here black on black.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.animation_level = "none"
        self.stage, self.explorer = stage, ExplorerScreen(stage)
        self.theming = ThemeManager(self, stage, theme)
        show_message = partial(self.notify, timeout=12)
        listener = Listener(
            self._schedule_redraw,
            self._report_failure,
            show_message,
            summary.list_summary_queries,
            self._prerender_plot,
        )
        self.sessions = SessionController(self, stage, listener, spec)
        self._actions = ActionHandlers(self, stage, self.explorer, self.sessions)
        self._handlers = (
            self._actions.get_handlers()
            | DialogHandlers(self, stage, self.explorer).get_handlers()
            | self.sessions.get_handlers()
            | words.create_handlers(self, stage, self.explorer)
            | circuits.create_handlers(self, stage, self.explorer)
            | checks.create_handlers(self, stage, self.explorer)
            | {
                "copy": self._copy_pane_text,
                "screenshot": self._export_screen,
                "theme": self.theming.open_theme_dialog,
                "palette": self.action_command_palette,
                "quit": self._request_quit,
            }
        )
        self._redraw_due = self._awaits_lens = False
        self._held: asyncio.TimerHandle | None = None
        self._resting: asyncio.TimerHandle | None = None
        self._asked_about: Conversation | None = None
        self._frames = FrameDiffer()

    def get_default_screen(self) -> Screen[Any]:
        return self.explorer

    async def on_mount(self) -> None:
        if self.theming.faults:
            self._report_failure(Failure(" ".join(self.theming.faults)))
        self.sessions.attach_source()
        await self.sessions.show_matching_screen()

    async def on_ready(self) -> None:
        await asyncio.to_thread(plot.import_plotext)
        self.stage.can_plot = True
        self.stage.request_repaint()

    def on_unmount(self) -> None:
        self.sessions.close_source()

    async def on_event(self, event: events.Event) -> None:
        """Handle keys here, in arrival order, so that typing ahead over SSH is safe."""
        if isinstance(event, events.Key) and not event.is_forwarded:
            name = "quit" if event.key in ("ctrl+c", "ctrl+q") else None
            if isinstance(self.screen, PaneScreen):
                name = name or self.stage.keymap.get_action(event.key, event.character)
            if name == "toggle" and isinstance(self.stage.source, Replay):
                name = "play"
            if name is not None:
                await self.action_act(name)
                return
        await super().on_event(event)

    async def action_act(self, name: str) -> None:
        page = self.screen if isinstance(self.screen, PageScreen) else None
        handler = page.get_handler(name, self._handlers) if page else self._handlers[name]
        if ACTIONS[name].group != "Move":
            self.stage.message = None
        try:
            if inspect.isawaitable(result := handler()):
                await result
        except UserError as error:
            self.notify(str(error), severity="warning")
        self.stage.request_repaint()

    @property
    def draft(self) -> str:
        """The unsubmitted text of the open dialog."""
        dialogs = (screen for screen in self.screen_stack if isinstance(screen, Dialog))
        return next((dialog.draft for dialog in dialogs), "")

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for name, action in ACTIONS.items():
            keys = " or ".join(self.stage.keymap.get_keys(name))
            yield SystemCommand(action.title, f"{action.group} · {keys}", partial(self.action_act, name))

    def notify(self, message: str, **options: Any) -> None:
        """Show `message` in the header, where it covers no results."""
        notification = self.stage.message = (insert_key_hints(message), options.get("severity", "information"))
        self.set_timer(options.get("timeout") or _MESSAGE_SECONDS, partial(self._clear_message, notification))
        self.stage.request_repaint()

    def _clear_message(self, notification: tuple[str, str]) -> None:
        if self.stage.message is notification:
            self.stage.message = None
            self.stage.request_repaint()

    def _display(self, screen: Screen[Any], renderable: Any) -> None:
        super()._display(screen, renderable and self._frames.diff_update(renderable))

    def _schedule_redraw(self) -> None:
        """Schedule a redraw, coalescing a burst of changes into one."""
        if self.stage.snapshot.is_stale("lens") and not self._awaits_lens:
            # The new lens is usually moments away, and drawing now would slow the worker down.
            if self.stage.early_gap is not None:
                get_top_screen(self).redraw_content(panes=False)
                self._cancel_delayed_redraw()
            loop = asyncio.get_running_loop()
            self._held = self._held or loop.call_later(_REDRAW_DELAY_SECONDS, self.call_later, self._redraw_screens)
        elif not self._redraw_due:
            self._redraw_due = True
            self.call_later(self._redraw_screens)

    def _cancel_delayed_redraw(self) -> None:
        if self._held is not None:
            self._held.cancel()
        self._held = None

    def _redraw_screens(self) -> None:
        self._cancel_delayed_redraw()
        self._redraw_due = False
        snapshot = self.stage.snapshot
        self._awaits_lens = snapshot.is_stale("lens")
        for screen in self.screen_stack:
            if isinstance(screen, PaneScreen) and screen.is_current:
                screen.redraw_content(panes=snapshot is not self.stage.drawn or snapshot.table is None)
        if snapshot is not self.stage.drawn:
            if self._resting is not None:
                self._resting.cancel()
            self._resting = asyncio.get_running_loop().call_later(_PREFETCH_DELAY_SECONDS, self._prefetch_toggle)
        self.stage.drawn = snapshot
        self._ask_for_tool_result()

    def _prefetch_toggle(self) -> None:
        """Prefetch the result of a toggle, which is likely once the cursor is idle."""
        if self.is_running and isinstance(self.stage.source, LiveExploration):
            self.stage.source.prefetch_action(self._actions.toggle_target)

    def _prerender_plot(self, snapshot: Snapshot) -> None:
        """Render the lens plot of `snapshot` into the plot cache.

        A plot takes as long to draw as all other panes together.
        """
        pane = self.explorer.panes[registry.PANES.index("lens")]
        if self.stage.can_plot and pane.view.name == "lens":
            pane.view.render_lines(snapshot, pane.frame)

    def _report_failure(self, failure: Failure) -> None:
        if failure.needs_download:
            question = f"{failure.message} Download it from the Hugging Face hub?"
            self.push_screen(ConfirmDialog("Download?", question, self._download_model))
        else:
            self.notify(failure.message, severity="error", timeout=20)

    def _download_model(self) -> None:
        self.stage.live.spec = self.stage.live.spec.replace_fields(may_download=True)
        self.sessions.start_worker()

    def _ask_for_tool_result(self) -> None:
        """Open the follow-up dialog once when the model starts waiting for a tool result."""
        conversation = self.stage.snapshot.conversation
        is_due = conversation.stop == "tool input" and conversation is not self._asked_about
        if is_due and isinstance(self.stage.source, LiveExploration) and self.screen is self.explorer:
            self._asked_about = conversation
            self.call_later(self.action_act, "follow_up")

    def _copy_pane_text(self) -> None:
        if isinstance(self.screen, PaneScreen):
            self.copy_to_clipboard(self.screen.pane.text)
            self.notify("Copied this pane's text through the terminal (OSC 52).")

    def _export_screen(self) -> None:
        # Without the last message, which may name a local path.
        get_top_screen(self).redraw_content()
        names = (Path(f"decision-explorer-{number}.svg") for number in count(1))
        path = next(name for name in names if not name.exists())
        with replace_atomically(path) as partial_file:
            partial_file.write_text(self.export_screenshot(), encoding="utf-8")
        self.notify(f"Exported the screen to {path.resolve()}")

    async def _request_quit(self) -> None:
        if isinstance(self.screen, Dialog) and self.screen.draft:
            self.screen.show_error("Your text is still here. Esc discards it, and then q quits.")
        elif self.stage.unsaved and not isinstance(self.screen, ConfirmDialog):
            await self.push_screen(
                ConfirmDialog("Not saved", "This session could not be saved. Quit and lose it?", self.exit)
            )
        else:
            self.exit()

"""Key handlers for the previous view, range selection and the `why` action."""

from collections.abc import Callable
from typing import Any

from textual.app import App

from explorer.errors import UserError
from explorer.keys import get_key
from explorer.state import selection, why
from explorer.tui.screens import ExplorerScreen, get_top_screen
from explorer.tui.stage import UiContext
from explorer.views import registry


def create_handlers(app: App[Any], stage: UiContext, explorer: ExplorerScreen) -> dict[str, Callable[[], Any]]:
    def select_range() -> None:
        if get_top_screen(app).pane.kind != "conversation":
            raise UserError(f"A range is of text. Press {get_key('conversation')} for the conversation.")
        stage.source.apply_action(selection.toggle_range)

    def explain_decision() -> None:
        stage.source.apply_action(why.open_cause)
        explorer.focus_pane(explorer.panes[0])

    return {
        "why": explain_decision,
        "previous_view": lambda: stage.source.apply_action(registry.cycle_view, get_top_screen(app).pane.kind, -1),
        "range": select_range,
    }

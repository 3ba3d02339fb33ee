"""Key handlers for tokens, traces, circuits and jumping to a target."""

from collections.abc import Awaitable, Callable
from typing import Any

from textual.app import App

from explorer.state import circuits, traces
from explorer.tui.dialogs import InputDialog
from explorer.tui.pane import Pane
from explorer.tui.screens import ExplorerScreen
from explorer.tui.stage import UiContext
from explorer.views.layers import circuit
from explorer.views.units import actions, navigation


def create_handlers(app: App[Any], stage: UiContext, explorer: ExplorerScreen) -> dict[str, Callable[[], Any]]:
    def get_pane(kind: str) -> Pane:
        return next(candidate for candidate in explorer.panes if candidate.kind == kind)

    def trace_target() -> None:
        view, frame = explorer.pane.view, explorer.pane.frame
        if view.name == "trace":
            stage.source.apply_action(view.handle_select, frame)
        else:
            stage.source.apply_action(traces.start_trace, view.get_target(stage.snapshot, frame))
        explorer.focus_pane(explorer.units)

    def find_or_isolate_circuit() -> None:
        lens_pane = get_pane("lens")
        if explorer.pane is lens_pane and lens_pane.view.name == "circuit":
            stage.live.apply_action(circuits.toggle_isolation)
            if circuits.is_isolated(stage.snapshot):
                explorer.remove_class("maximised")  # the new reply is in pane 1
            return
        if lens_pane.view.name != "circuit":
            stage.source.apply_action(circuits.find_circuit)
        width, height = explorer.pane.size
        if width < circuit.DETAIL_SIZE[0] or height < circuit.DETAIL_SIZE[1]:
            explorer.add_class("maximised")
        explorer.focus_pane(lens_pane)

    def jump_to_target(text: str) -> None:
        outcome, kind = navigation.jump_to_target(stage.snapshot, text, explorer.pane.view)
        stage.source.apply_action(lambda _: outcome)
        explorer.focus_pane(get_pane(kind))

    def open_jump_dialog() -> Awaitable[None]:
        examples = "L28.N759, L5.H5@10, @11, L24.H10:80, L8.H6/L9.H9"
        return app.push_screen(
            InputDialog("Jump to a unit, token, reading or path", jump_to_target, placeholder=examples)
        )

    return {
        "at_token": lambda: stage.source.apply_action(actions.toggle_token_tracking),
        "trace": trace_target,
        "circuit": find_or_isolate_circuit,
        "jump": open_jump_dialog,
    }

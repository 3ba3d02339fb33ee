"""Handlers for registry actions. Those with a dialog are in `prompts` and `sessions`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, get_args

from textual.app import App

from explorer.analysis.units import measurements
from explorer.analysis.units.table import Side
from explorer.controller import jobs
from explorer.controller.replay import Replay
from explorer.core.targets import InterventionTarget
from explorer.core.units import KINDS
from explorer.state import circuits, selection
from explorer.tui.pane import Pane
from explorer.tui.screens import ExplorerScreen, Handlers, PageScreen, PaneScreen, StudyScreen, get_top_screen
from explorer.tui.sessions import SessionController
from explorer.tui.stage import UiContext, describe_restart
from explorer.views import registry
from explorer.views.conversation import tints
from explorer.views.experiments import study_screen
from explorer.views.units import actions
from explorer.views.view import UNBOUNDED, go_to_layer
from explorer.workspace import conversations, interventions
from explorer.workspace.flips import start_flip_search
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_MOVES = {
    "left": (-1, 0),
    "right": (1, 0),
    "up": (0, -1),
    "down": (0, 1),
    "start": (0, -UNBOUNDED),
    "end": (0, UNBOUNDED),
}


class ActionHandlers:
    def __init__(self, app: App[Any], stage: UiContext, explorer: ExplorerScreen, sessions: SessionController) -> None:
        self._app, self._stage, self._explorer, self._sessions = app, stage, explorer, sessions

    @property
    def _screen(self) -> PaneScreen:
        return get_top_screen(self._app)

    @property
    def _pane(self) -> Pane:
        return self._screen.pane

    def get_handlers(self) -> Handlers:
        display_actions: dict[str, Callable[[Snapshot], ActionResult | None]] = {
            **{name: partial(_toggle_setting, name=name) for name in ("linear", "sink", "template")},
            "previous_layer": lambda s: go_to_layer(s, s.layer - 1),
            "next_layer": lambda s: go_to_layer(s, s.layer + 1),
            "view": lambda s: registry.cycle_view(s, self._pane.kind),
            "whole_model": _toggle_whole_model,
            "side": _cycle_side,
            "describe": lambda s: tints.describe_unit(s, self._pane.view.get_unit(s, self._pane.frame)),
        }
        live_actions: dict[str, Callable[[Snapshot], ActionResult | None]] = {
            "toggle": self.toggle_target,
            "patch": lambda s: interventions.toggle_patch(s, self._get_target(s)),
            "scope": interventions.switch_scope,
            "undo": interventions.undo_action,
            "redo": interventions.redo_action,
            "clear": lambda s: interventions.clear_interventions(s) or circuits.clear_circuit(s),
            "rerun": selection.rerun_and_follow,
            "next_decision": partial(conversations.step_decision, by=1),
            "previous_decision": partial(conversations.step_decision, by=-1),
            "measure": self._measure_target,
            "sweep": lambda s: jobs.start_sweep(s, *self._pane.view.plan_sweep(s)),
            "sweep_model": _sweep_model,
            "flip": lambda s: start_flip_search(s, self._pane.view.plan_flip_search(s, False)),
            "flip_by_patching": lambda s: start_flip_search(s, self._pane.view.plan_flip_search(s, True)),
        }
        return {
            **{name: partial(lambda a: self._stage.source.apply_action(a), a) for name, a in display_actions.items()},
            **{name: partial(lambda a: self._stage.live.apply_action(a), a) for name, a in live_actions.items()},
            **{name: partial(self._move_cursor, *offset) for name, offset in _MOVES.items()},
            **{pane.kind: partial(self._explorer.focus_pane, pane) for pane in self._explorer.panes},
            "page_down": lambda: self._pane.apply_view_action(self._pane.view.scroll_pages, 1),
            "page_up": lambda: self._pane.apply_view_action(self._pane.view.scroll_pages, -1),
            "next_pane": partial(self._cycle_pane, 1),
            "previous_pane": partial(self._cycle_pane, -1),
            "maximise": lambda: self._explorer.toggle_class("maximised"),
            "select": self._on_select,
            "study": self._toggle_study_screen,
            "cancel": self._on_cancel,
        }

    def toggle_target(self, snapshot: Snapshot) -> ActionResult:
        return self._pane.view.toggle_target(snapshot, self._pane.frame)

    def _get_target(self, snapshot: Snapshot) -> InterventionTarget:
        return self._pane.view.get_target(snapshot, self._pane.frame)

    def _move_cursor(self, dx: int, dy: int) -> None:
        self._pane.apply_view_action(self._pane.view.move_cursor, dx, dy)

    def _measure_target(self, snapshot: Snapshot) -> ActionResult:
        queries = self._pane.view.plan_measurement(snapshot, self._pane.frame)
        return jobs.start_measurement(snapshot, queries, f"measure {self._get_target(snapshot)}")

    def _cycle_pane(self, offset: int) -> None:
        panes = self._screen.panes
        self._screen.focus_pane(panes[(panes.index(self._pane) + offset) % len(panes)])

    def _on_cancel(self) -> None:
        live = None if isinstance(self._stage.source, Replay) else self._stage.live
        is_busy = live is not None and live.is_busy
        if not is_busy and isinstance(self._screen, PageScreen):
            self._app.pop_screen()
        elif not is_busy and self._explorer.has_class("maximised"):
            self._explorer.remove_class("maximised")
        elif live is not None and live.cancel_work():
            self._app.notify(f"Cancelled. {describe_restart() * live.is_stopped}".strip())

    def _toggle_study_screen(self) -> Awaitable[Any]:
        if isinstance(self._screen, StudyScreen):
            return self._app.pop_screen()
        if not (self._stage.snapshot.recorded and self._stage.snapshot.study):
            self._stage.live.apply_action(jobs.start_study)
        return self._app.push_screen(StudyScreen(self._stage))

    def _on_select(self) -> Awaitable[Any] | None:
        snapshot = self._stage.snapshot
        if not isinstance(self._screen, StudyScreen) or snapshot.study is None:
            self._pane.apply_view_action(self._pane.view.handle_select)
            return None
        if isinstance(self._stage.source, Replay):
            self._sessions.resume_live()
        self._stage.live.apply_action(jobs.open_study_prompt, study_screen.get_cursor(snapshot, snapshot.study)[1])
        return self._app.pop_screen()


def _toggle_setting(snapshot: Snapshot, name: str) -> ActionResult:
    value = not getattr(snapshot.display, name)
    return ActionResult(snapshot.state.update_display(**{name: value}), f"{name} {'on' if value else 'off'}", name)


def _toggle_whole_model(snapshot: Snapshot) -> ActionResult:
    value = not snapshot.display.whole_model
    return actions.sort_table(snapshot, f"list {'all layers' if value else 'one layer'}", whole_model=value)


def _cycle_side(snapshot: Snapshot) -> ActionResult:
    sides = get_args(Side)
    side = sides[(sides.index(snapshot.display.side) + 1) % len(sides)]
    return actions.sort_table(snapshot, f"list {side}", side=side)


def _sweep_model(snapshot: Snapshot) -> ActionResult:
    query = measurements.build_sweep_query(snapshot, KINDS, None, snapshot.display.order == "patched")
    return jobs.start_sweep(snapshot, query, "the model")

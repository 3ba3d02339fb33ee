"""State shared by all widgets."""

from dataclasses import dataclass, field

from explorer.analysis.driver import describe_truncation
from explorer.controller.live import LiveExploration
from explorer.controller.replay import Replay, describe_replay_limit
from explorer.errors import UserError
from explorer.keys import get_key
from explorer.session.autosave import Autosave
from explorer.tui.keymap import Keymap
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot


def describe_restart() -> str:
    return f"Press {get_key('go_live')} to continue."


@dataclass
class UiContext:
    source: LiveExploration | Replay
    autosave: Autosave | None
    keymap: Keymap
    palette: Palette = field(init=False)  # set with the theme
    can_plot: bool = False  # not before the first frame is out
    drawn: Snapshot | None = None  # what the panes show
    message: tuple[str, str] | None = None  # with its severity; it takes the summary's place

    @property
    def snapshot(self) -> Snapshot:
        return self.source.snapshot

    @property
    def live(self) -> LiveExploration:
        if not isinstance(self.source, LiveExploration):
            raise UserError(describe_replay_limit())
        return self.source

    @property
    def early_gap(self) -> float | None:
        return self.source.early_gap if isinstance(self.source, LiveExploration) else None

    @property
    def unsaved(self) -> bool:
        return self.autosave is not None and bool(self.autosave.problem)

    @property
    def failure(self) -> str:
        """The reason that a result required by the view is unavailable, or ""."""
        if isinstance(self.source, Replay):
            return ""
        if failures := list(self.source.failures.values()):
            return f"{failures[-1]} Press {get_key('undo')} to undo, or go on to try again."
        return f"Stopped. {describe_restart()}" * self.source.has_stopped_view

    def request_repaint(self) -> None:
        self.drawn = None
        self.source.listener.changed()

    def describe_empty_pane(self, placeholder: str) -> str:
        """Return the text for a pane without results. `placeholder` is the view's own text."""
        source, snapshot = self.source, self.snapshot
        if isinstance(source, Replay):
            if snapshot.lens and snapshot.table and not placeholder.endswith("…"):
                return placeholder
            return (
                f"Not recorded at this step. Press {get_key('next_step')} for the next, "
                f"or {get_key('go_live')} to continue live."
            )
        if source.problem:
            return (
                f"{source.problem}\nPress {get_key('go_live')} to start the worker again, or {get_key('quit')} to quit."
            )
        if snapshot.model is None:
            return "Waiting for the model to load…"
        if self.failure or snapshot.decision is not None:
            return self.failure or placeholder
        if source.is_stopped:
            return f"Stopped before the decision. {describe_restart()}"
        if snapshot.conversation.stop in (None, "cancelled"):
            return "Waiting for the model's decision…"
        if truncation := describe_truncation(snapshot.conversation):
            return f"No decision: {truncation}"
        if snapshot.conversation.decisions:
            return (
                f"No decision there. Press {get_key('next_decision')} for the earlier ones, "
                f"or {get_key('conversation')} and {get_key('select')} on a token."
            )
        return (
            f"No decision: the reply holds no command. Press {get_key('conversation')}, "
            f"then {get_key('select')} on a token to decide there."
        )

"""Stepping through a session file, with no model."""

from explorer.controller.live import Listener
from explorer.errors import UserError
from explorer.keys import get_key
from explorer.session.store import SessionReader
from explorer.views import registry
from explorer.workspace.snapshot import Action, P


def describe_replay_limit() -> str:
    return f"This is a replay. Press {get_key('go_live')} to continue live from this step."


class Replay:
    def __init__(self, session: SessionReader) -> None:
        self.session = session
        self.listener = Listener()
        self.playing = False
        self.noted = session.list_annotated_steps()
        self.seek_step(0)

    def seek_step(self, number: int) -> None:
        number = max(0, min(number, self.session.length - 1))
        self.step, self.number = self.session.read_step(number), number
        self.snapshot = registry.restore_snapshot(self.step.snapshot)
        self.listener.changed()

    def apply_action(self, action: Action[P], *args: P.args, **kwargs: P.kwargs) -> None:
        """Apply `action` if it changes only the display; otherwise raise `UserError`."""
        outcome = action(self.snapshot, *args, **kwargs)
        if outcome is None:
            return
        if outcome.jobs or outcome.state.current is not self.snapshot.current:
            raise UserError(describe_replay_limit())
        self.snapshot = registry.sync_snapshot(self.snapshot.replace_fields(state=outcome.state))
        self.listener.changed()

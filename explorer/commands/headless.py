"""Drive the app's live exploration without a screen, until it has no pending work."""

from typing import TYPE_CHECKING, Any

from explorer.analysis.query import Query
from explorer.controller.live import LiveExploration
from explorer.core.events import Emit, Event, Failure, ignore_event
from explorer.engine.client import raise_failure
from explorer.engine.in_process_client import InProcessClient
from explorer.workspace.records import ActionResult, Job
from explorer.workspace.snapshot import Action, P, Snapshot

if TYPE_CHECKING:
    from explorer.engine.core import EngineCore


class HeadlessRunner:
    def __init__(self, live: LiveExploration, core: "EngineCore", on_progress: Emit = ignore_event) -> None:
        self.live, self._on_progress = live, on_progress
        self.worker = InProcessClient(core)
        live.listener.failed = raise_failure
        live.connect_worker(self.worker)

    def run_until_idle(self) -> Snapshot:
        while self.worker.waiting:
            self.worker.receive_events(self._on_event)
        return self.live.snapshot

    def run_action(self, action: Action[P], *args: P.args, **kwargs: P.kwargs) -> Snapshot:
        self.live.apply_action(action, *args, **kwargs)
        return self.run_until_idle()

    def run_query(self, query: Query[Any]) -> Any:
        """Return the result of `query`, which the current session step then holds too."""
        return self.run_action(lambda s: ActionResult(s.state, jobs=(Job(query),))).get_result(query)

    def _on_event(self, number: int, event: Event) -> None:
        if isinstance(event, Failure):
            raise_failure(event)
        self._on_progress(event)
        self.live.on_event(number, event)

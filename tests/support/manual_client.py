"""A worker that runs only when it is told to, so that a test decides what arrives when."""

from contextlib import closing

from explorer.controller.live import LiveExploration
from explorer.controller.resume import resume_session
from explorer.core.events import Failure
from explorer.engine.client import capture_result
from explorer.engine.in_process_client import InProcessClient
from explorer.engine.scheduler import compute_rank
from explorer.session import catalogue
from explorer.session.autosave import Autosave
from explorer.session.store import SessionReader
from explorer.workspace.arguments import Arguments
from tests.support.drivers import read_steps

SCENARIO = """
system = "Pick."
question = "Which?"
options = ["Yes", "No"]
max_tokens = 6
[contrast]
Yes = ["One", "Two", "Three", "Four"]
No = ["Five", "Six", "Seven", "Eight"]
"""


class ManualClient(InProcessClient):
    def __init__(self, live, engine):
        super().__init__(engine)
        self.live, self.engine, self.sent = live, engine, []
        self.failures, self.messages = [], []
        live.listener.failed = lambda failure: self.failures.append(failure.message)
        live.listener.notified = self.messages.append
        live.connect_worker(self)

    def submit_query(self, query):
        self.sent.append(query)
        return super().submit_query(query)

    def find_query_number(self, kind):
        return next(number for number, query in self.waiting.items() if isinstance(query, kind))

    def collect_events(self, number):
        """Run a query, and give what it sends without delivering any of it."""
        events = []
        events.append(capture_result(self.engine.run_query, self.waiting.pop(number), events.append))
        return events

    def deliver_events(self, number, events):
        for event in events:
            self.live.on_event(number, event)

    def fail_query(self, number):
        del self.waiting[number]
        self.live.on_event(number, Failure("Memory ran out."))

    def run_until_idle(self, holding=()):
        """`holding` are kinds of query that stay unanswered."""
        while ready := [n for n, query in self.waiting.items() if not isinstance(query, holding)]:
            number = min(
                ready, key=lambda query_number: (compute_rank(query_number, self.waiting[query_number]), query_number)
            )
            self.deliver_events(number, self.collect_events(number))
        return self.live.snapshot

    def apply_action(self, action, *args, **kwargs):
        self.live.apply_action(action, *args, **kwargs)
        return self.run_until_idle()


class AutosavingClient(ManualClient):
    """A live exploration that saves itself, and can be quit and resumed."""

    @classmethod
    def from_arguments(cls, engine, **arguments):
        autosave = Autosave(catalogue.generate_session_path())
        return cls(
            LiveExploration.from_state(engine.spec, Arguments(**arguments).build_state(), autosave.queue_step),
            autosave,
            engine,
        )

    def __init__(self, live, autosave, engine):
        super().__init__(live, engine)
        self.autosave = autosave

    def read_saved_steps(self):
        self.autosave.close()
        return read_steps(self.autosave.path)

    def resume_session(self, engine=None):
        self.autosave.close()
        engine = engine or self.engine
        with closing(SessionReader(self.autosave.path)) as session:
            return AutosavingClient(*resume_session(session, engine.spec), engine)

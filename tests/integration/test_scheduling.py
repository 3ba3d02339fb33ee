"""Long work blocks no view, `esc` stops all of it, and saving starts none."""

import queue
import threading
from types import SimpleNamespace

import pytest

import explorer
from explorer.analysis.circuit.queries import CircuitQuery
from explorer.analysis.contrast import ContrastQuery
from explorer.analysis.generation import ConversationQuery
from explorer.analysis.query import ForegroundQuery, Priority
from explorer.analysis.tracing import PathTraceQuery, parse_endpoint
from explorer.analysis.words.survey import SegmentAblationQuery
from explorer.core.events import PreemptionPoint, QueryResult
from explorer.core.targets import parse_target
from explorer.engine.scheduler import Scheduler, compute_rank
from explorer.state import circuits, traces
from explorer.views import registry
from explorer.workspace import conversations, interventions
from explorer.workspace.conversations import get_rerun
from tests.support import tiny
from tests.support.drivers import (
    NAMES,
    TEXT,
    create_live_app,
    get_notice,
    get_screen_text,
    press_keys,
    read_steps,
    run_app,
    wait_until,
)
from tests.support.manual_client import AutosavingClient


class SchedulerHarness:
    """A real scheduler, whose queries run until they are released."""

    def __init__(self):
        self.events, self.released, self.depth = queue.Queue(), set(), 0
        self.scheduler = Scheduler(lambda number, _: self.events.put(("ended", number)))
        threading.Thread(target=self.scheduler.serve_forever, args=(self.run_query,), daemon=True).start()

    def run_query(self, query, emit):
        self.events.put(("began", query.number))
        while query.number not in self.released:
            self.depth = len(self.scheduler._running)
            emit(PreemptionPoint())
            threading.Event().wait(0.001)

    def submit_query(self, number, priority):
        self.scheduler.submit_query(number, SimpleNamespace(number=number, priority=priority, label=""))

    def get_event(self):
        return self.events.get(timeout=30)


def test_the_latest_long_work_interrupts_earlier_work():
    work = SchedulerHarness()
    for number, priority in enumerate([Priority.REPLY, Priority.JOB, Priority.LONG_JOB], 1):
        work.submit_query(number, priority)
        assert work.get_event() == ("began", number)
    work.submit_query(4, Priority.BACKGROUND)
    work.released.update([1, 2, 3, 4])
    expected = [("ended", 3), ("ended", 2), ("ended", 1), ("began", 4), ("ended", 4)]
    assert [work.get_event() for _ in expected] == expected


def test_replaced_work_ends_before_its_successor_begins():
    work = SchedulerHarness()
    for number in range(1, 30):
        with work.scheduler._changed:
            work.scheduler.submit_query(number - 1, None)
            work.submit_query(number, Priority.LONG_JOB)
        assert work.get_event() == ("began", number) and work.depth <= 1
    work.released.add(29)


def start_reply(engine):
    """Return an exploration whose reply has reached its first decision and is still open."""
    exploration = AutosavingClient.from_arguments(engine)
    exploration.run_until_idle(holding=ConversationQuery)
    number = exploration.find_query_number(ConversationQuery)
    query, events = exploration.waiting[number], exploration.collect_events(number)
    exploration.waiting[number] = query
    first = next(e for e in events if isinstance(e, QueryResult) and e.value.decisions)
    exploration.deliver_events(number, [first])
    exploration.run_until_idle(holding=(ConversationQuery, ContrastQuery))
    return exploration


@pytest.mark.parametrize(
    ("view", "kind"), [(("conversation", "words"), SegmentAblationQuery), (("lens", "patching"), ForegroundQuery)]
)
def test_a_view_runs_before_the_rest_of_the_reply(get_engine, view, kind):
    exploration = start_reply(get_engine(tiny.SMALL))
    exploration.live.apply_action(registry.show_view, *view)
    waiting = exploration.waiting
    assert isinstance(waiting[min(waiting, key=lambda n: compute_rank(n, waiting[n]))], kind)


def test_a_cancelled_reply_stays_stopped_until_it_is_restarted(get_engine):
    exploration = start_reply(get_engine(tiny.SMALL))
    live = exploration.live
    assert live.cancel_work() and not exploration.waiting
    partial = live.snapshot.conversation
    assert partial.stop == "cancelled" and partial.decisions and live.is_stopped

    snapshot = exploration.apply_action(interventions.toggle_ablation, parse_target("L28.N1"))
    assert snapshot.lens is not snapshot.baseline and snapshot.conversation == partial
    assert live.restart_stopped()
    assert exploration.run_until_idle(ContrastQuery).conversation.stop == "answer" and not live.is_stopped


def test_a_cancelled_reply_can_be_edited_and_is_finished_on_resume(get_engine):
    exploration = start_reply(get_engine(tiny.SMALL))
    exploration.live.cancel_work()
    exploration.live.apply_action(conversations.edit_system_prompt, "Use the calculator.")
    assert exploration.run_until_idle(ContrastQuery).lens is not None
    exploration.live.apply_action(interventions.undo_action)
    exploration.live.cancel_work()
    assert exploration.resume_session().run_until_idle(ContrastQuery).conversation.stop == "answer"


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        (circuits.find_circuit, CircuitQuery),
        (lambda snapshot: traces.start_trace(snapshot, parse_endpoint("L3.H1")), PathTraceQuery),
        (lambda snapshot: registry.show_view(snapshot, "conversation", "words"), SegmentAblationQuery),
    ],
)
def test_cancel_stops_a_views_work(get_engine, tiny_model, action, kind):
    contrast = [TEXT.replace("John gave", "Mary gave")]
    exploration = AutosavingClient.from_arguments(get_engine(tiny_model), text=TEXT, options=NAMES, contrast=contrast)
    exploration.run_until_idle()
    exploration.live.apply_action(action)
    exploration.run_until_idle(holding=kind)
    query = exploration.waiting[exploration.find_query_number(kind)]
    assert exploration.live.cancel_work() and not exploration.waiting
    assert exploration.apply_action(registry.show_view, "attention", "tokens").get_result(query) is None
    assert exploration.live.has_stopped_view
    exploration.live.restart_stopped()
    assert exploration.run_until_idle().results.has_complete_result(query)


async def test_escape_stops_a_reply_in_the_app(tiny_model):
    app = create_live_app(model=tiny_model, text=TEXT, options=NAMES, max_tokens=1000)
    async with app.run_test(size=(160, 48)) as pilot:
        await wait_until(lambda: app.stage.snapshot.lens is not None)
        await press_keys(pilot, "escape")
        assert app.stage.snapshot.conversation.stop == "cancelled"
        assert "stopped: R continues" in get_screen_text(app) and "Cancelled" in get_notice(app)
        await pilot.press("R")
        assert not app.stage.live.is_stopped


async def test_a_new_question_asks_for_its_contrast(tiny_model):
    async with run_app(create_live_app(model=tiny_model, text=TEXT, options=NAMES, contrast=["Old text"])) as pilot:
        app = pilot.app
        assert 'contrast "Old text"' in get_screen_text(app)
        await press_keys(pilot, "i", ["One more"], "enter")
        assert "Contrast for the new question" in get_screen_text(app)
        await press_keys(pilot, ["New text"], "tab", "enter")
        assert app.stage.snapshot.contrast.prompts == ("New text",)
        assert 'contrast "New text"' in get_screen_text(app)


def test_saving_writes_no_contrast_reply(tmp_path):
    model = explorer.load(tiny.SMALL)
    choice = model.decide().ablate("L28.N1")
    snapshot = read_steps(choice.save(tmp_path / "quick.session"))[-1].snapshot
    assert model._engine.core.context.first_decision.cache_info().misses == 0
    assert snapshot.lens.gap == pytest.approx(choice.gap) and snapshot.table is not None


def test_the_contrast_returns_to_the_background_when_its_view_closes(get_engine):
    exploration = start_reply(get_engine(tiny.SMALL))
    exploration.live.apply_action(registry.show_view, "lens", "patching")
    exploration.live.apply_action(registry.show_view, "lens", "lens")
    kinds = set(map(type, exploration.waiting.values()))
    assert ContrastQuery in kinds and ForegroundQuery not in kinds


def test_a_new_worker_reads_a_stored_contrast_before_any_quick_query_uses_it(get_engine, tiny_model):
    exploration = AutosavingClient.from_arguments(get_engine(tiny_model), text=TEXT, options=NAMES, contrast=["Other"])
    exploration.run_until_idle()
    exploration.live.connect_worker(exploration)
    exploration.sent.clear()
    exploration.live.apply_action(interventions.toggle_ablation, parse_target("L3.N1"))
    assert not exploration.run_until_idle(holding=ContrastQuery).is_stale("table")
    quick = [query for query in exploration.sent if query.priority <= Priority.DETAIL]
    assert quick and not any(getattr(query, "contrast", None) for query in quick)
    assert exploration.run_until_idle().table.units.patch_estimated is not None


def test_a_rerun_survives_the_end_of_the_reply_and_a_cancellation(get_engine):
    exploration = start_reply(get_engine(tiny.SMALL))
    live = exploration.live
    live.apply_action(conversations.rerun_reply)
    assert live.cancel_work() and live.restart_stopped()
    snapshot = exploration.run_until_idle(ContrastQuery)
    assert snapshot.conversation.stop == get_rerun(snapshot).stop == "answer"


def test_a_restarted_reply_generates_no_token_twice(get_engine, tiny_model, monkeypatch):
    engine = get_engine(tiny_model)
    exploration = AutosavingClient.from_arguments(engine, text=TEXT, options=NAMES, max_tokens=12)
    whole = exploration.run_until_idle().conversation
    query, thread = exploration.live.snapshot.branch.origin, whole.threads[0]
    stop = thread.spans[-1].start + 7
    spans = (*thread.spans[:-1], thread.spans[-1].replace_fields(stop=stop))
    partial = thread.replace_fields(ids=thread.ids[:stop], spans=spans)
    cancelled = whole.replace_fields(threads=(partial,), stop="cancelled")

    limits, generate = [], engine.context.backend.generate_tokens

    def record_limit(run, context, limit, *arguments):
        limits.append(limit)
        return generate(run, context, limit, *arguments)

    monkeypatch.setattr(engine.context.backend, "generate_tokens", record_limit)
    assert engine.run_query(query.resume_from(cancelled)) == whole and limits == [5]

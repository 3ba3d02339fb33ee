"""The worker process: urgent work interrupts long jobs without disturbing them."""

import queue
import re
import socket
from pathlib import Path

import psutil

from explorer.analysis.lens import LogitLensQuery
from explorer.analysis.query import ModelInfoQuery
from explorer.analysis.units import measurements
from explorer.core.events import Failure, PreemptionPoint, Progress, QueryResult
from explorer.core.runs import Intervention, Run
from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.core.targets import parse_target
from explorer.core.units import KINDS
from explorer.engine.subprocess_client import SubprocessClient
from explorer.experiments.study.queries import StudyQuery
from tests.support import sentences, tiny
from tests.support.drivers import NAMES, TEXT, start_exploration


def test_a_toggle_overtakes_a_sweep_a_fault_is_logged_and_a_closed_socket_ends_it_all(get_engine):
    engine = get_engine(tiny.GPT2)
    snapshot = start_exploration(engine, text=TEXT, options=NAMES).live.snapshot
    worker, events = SubprocessClient(engine.spec), queue.Queue()
    worker.start_listener(lambda *event: events.put(event), lambda _: None)
    everything, ended = measurements.build_sweep_query(snapshot, KINDS, None, False), []

    def wait_for_event(number, kind, final=False):
        while True:
            whose, event = events.get(timeout=120)
            ended.extend([whose] * getattr(event, "final", False))
            if whose == number and isinstance(event, kind) and (not final or event.final):
                return event

    try:  # requests are numbered from 1
        worker.submit_query(ModelInfoQuery())
        worker.submit_query(everything)
        wait_for_event(2, QueryResult)
        worker.submit_query(
            LogitLensQuery(snapshot.run.add_interventions([Intervention(parse_target("L9.H9"))]), snapshot.scored)
        )
        wait_for_event(3, QueryResult)
        wait_for_event(2, QueryResult)  # the sweep goes on
        worker.cancel_request(2)
        worker.submit_query(everything.replace_fields(layer=11))
        wait_for_event(4, QueryResult, final=True)
        assert ended == [1, 3, 4]

        worker.submit_query(LogitLensQuery(Run((10**9,)), snapshot.scored))
        log = re.search(r"details are in (.*)\.$", wait_for_event(5, Failure).message)[1]
        assert "Traceback" in Path(log).read_text()

        worker.submit_query(everything)
        wait_for_event(6, QueryResult)
        process = psutil.Process(worker.pid)
        with socket.fromfd(worker._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as ours:
            ours.shutdown(socket.SHUT_RDWR)
        process.wait(10)
    finally:
        worker.close()


def test_a_study_pauses_also_where_it_runs_no_model(get_engine, tiny_model):
    rows = sentences.generate_name_sentences(16, NAMES)
    events = []
    query = StudyQuery.from_prompts(Prompt(text, RAW_TEXT, NAMES, right) for text, right, _ in rows)
    get_engine(tiny_model).run_query(query, events.append)
    choosing = events[events.index(Progress("choosing the consensus units")) + 1 :]
    assert all(item == PreemptionPoint() for item in choosing[: 8 * 40])

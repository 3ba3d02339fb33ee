"""The `EngineClient` contract, on every transport."""

from contextlib import ExitStack, closing

import distributed
import pytest

from explorer.analysis.query import ModelInfoQuery, PrefetchQuery
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.events import Failure, Progress, QueryResult
from explorer.core.model import ModelSpec
from explorer.core.scenario import RAW_TEXT, Prompt
from explorer.engine.dask_client import DaskClient
from explorer.engine.factory import create_client
from explorer.engine.subprocess_client import SubprocessClient
from explorer.errors import UserError
from explorer.experiments.check.blame import BlamePlanQuery
from explorer.experiments.check.queries import CheckQuery, CommonPrefixQuery
from tests.support.drivers import NAMES

VARIANT = Variant("", RAW_TEXT.replace_fields(max_tokens=2), ())
QUESTIONS = tuple(Prompt(f"{n} " * n + "and", UNSET_SCENARIO, NAMES) for n in range(1, 7))
QUERIES = [CommonPrefixQuery(VARIANT, (question,)) for question in QUESTIONS]
CHECK = CheckQuery((VARIANT,), QUESTIONS[:2])
FAILING_QUERY, FAILURE_TEXT = BlamePlanQuery(CHECK), "share no system prompt"


@pytest.fixture(scope="module", params=["in process", "subprocess", "dask"])
def client(request, tiny_model):
    spec, address = ModelSpec(str(tiny_model)), None
    with ExitStack() as stack:
        if request.param == "dask":
            options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
            cluster = distributed.LocalCluster(n_workers=1, processes=False, **options)
            address = stack.enter_context(cluster).scheduler_address
        is_subprocess = request.param == "subprocess"
        yield stack.enter_context(closing(SubprocessClient(spec) if is_subprocess else create_client(spec, address)))


def receive_last_events(client, *numbers):
    """Return the last event of every request that ends before all of `numbers` have ended."""
    events = {}

    def on_event(number, event):
        if isinstance(event, Failure) or getattr(event, "final", False):
            events[number] = event

    while not events.keys() >= set(numbers):
        client.receive_events(on_event)
    return events


def test_run_query_returns_the_result_of_a_direct_call(client, get_engine, tiny_model):
    events, core = [], get_engine(tiny_model)
    assert client.run_query(ModelInfoQuery()) == core.run_query(ModelInfoQuery())
    actual, expected = client.run_query(CHECK, events.append), core.run_query(CHECK)
    assert [outcome.gap for (outcome,) in actual[0]] == pytest.approx(
        [outcome.gap for (outcome,) in expected[0]], abs=1e-4
    )
    assert (Progress("checking", 2, 2) in events) != isinstance(client, DaskClient)


def test_map_queries_yields_each_index_once_and_consumes_lazily(client, get_engine, tiny_model):
    queries = iter(QUERIES)
    results = client.map_queries(queries)
    first = next(results)
    assert queries.__length_hint__() == len(QUERIES) - client.max_pending_queries > 0
    assert sorted([first, *results]) == list(enumerate(map(get_engine(tiny_model).run_query, QUERIES)))


def test_each_request_ends_with_a_result_or_a_failure(client, get_engine, tiny_model):
    failing, succeeding = client.submit_query(FAILING_QUERY), client.submit_query(QUERIES[0])
    events = receive_last_events(client, failing, succeeding)
    assert failing < succeeding
    assert isinstance(events[failing], Failure) and FAILURE_TEXT in events[failing].message
    assert isinstance(events[succeeding], QueryResult)
    assert events[succeeding].value == get_engine(tiny_model).run_query(QUERIES[0])


def test_a_failure_raises_and_leaves_the_client_usable(client, get_engine, tiny_model):
    with pytest.raises(UserError, match=FAILURE_TEXT):
        client.run_query(FAILING_QUERY)
    with pytest.raises(UserError, match=FAILURE_TEXT):
        list(client.map_queries([FAILING_QUERY, *QUERIES]))
    assert list(client.map_queries(QUERIES[-1:])) == [(0, get_engine(tiny_model).run_query(QUERIES[-1]))]


def test_a_cancelled_request_has_no_result(client):
    cancelled = client.submit_query(CHECK.replace_fields(questions=QUESTIONS * 100))
    client.cancel_request(cancelled)
    # It has the lowest priority, so it would run after the other if that were not cancelled.
    last = client.submit_query(PrefetchQuery(QUERIES[0]))
    assert receive_last_events(client, last).keys() == {last}
    client.cancel_request(last)  # a finished request: no effect
    assert client.run_query(QUERIES[0])

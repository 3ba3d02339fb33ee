"""The interface through which every query reaches an `EngineCore`, whatever the transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

from explorer.analysis.query import Query
from explorer.core.events import Emit, Event, Failure, QueryResult, ignore_event
from explorer.errors import DownloadRequiredError, UserError

EventHandler = Callable[[int, Event], None]  # takes the request number and the event


class EngineClient(ABC):
    """A transport implements the abstract methods; the blocking calls are built on them.

    A request's last event is a final `QueryResult` or a `Failure`. The blocking calls discard the
    events of other requests, so do not call them while a request from `submit_query` is pending.
    """

    max_pending_queries = 1  # how many queries `map_queries` submits ahead

    def __init__(self) -> None:
        self._request_numbers = count(1)

    @abstractmethod
    def submit_query(self, query: Query[Any]) -> int:
        """Queue `query` and return its request number, which increases with each call."""

    @abstractmethod
    def cancel_request(self, number: int) -> None:
        """Cancel request `number` if it is pending. Events already in transit still arrive."""

    @abstractmethod
    def receive_events(self, on_event: EventHandler) -> None:
        """Block until `on_event` has received at least one event of a pending request.

        Raise `UserError` if the connection to the engine is lost.
        """

    @abstractmethod
    def close(self) -> None:
        """Cancel all requests and release the transport."""

    def run_query[A](self, query: Query[A], emit: Emit = ignore_event) -> A:
        """Return the result of `query`. `emit` receives its progress and partial results."""
        ((_, result),) = self.map_queries([query], emit)
        return result

    def map_queries(self, queries: Iterable[Query[Any]], emit: Emit = ignore_event) -> Iterator[tuple[int, Any]]:
        """Yield each query's index and result in completion order, consuming `queries` lazily.

        A `Failure` is raised as a `UserError`, and cancels the other queries.
        """
        unsubmitted = enumerate(queries)
        indices: dict[int, int] = {}  # by pending request number
        finished: list[tuple[int, Any]] = []

        def on_event(number: int, event: Event) -> None:
            if number not in indices:
                return
            if isinstance(event, Failure):
                raise_failure(event)
            if isinstance(event, QueryResult) and event.final:
                finished.append((indices.pop(number), event.value))
            else:
                emit(event)

        try:
            while True:
                free_count = max(0, self.max_pending_queries - len(indices))
                for index, query in islice(unsubmitted, free_count):
                    indices[self.submit_query(query)] = index
                if not indices:
                    return
                self.receive_events(on_event)
                while finished:
                    yield finished.pop()
        finally:
            for number in indices:
                self.cancel_request(number)


def capture_result(compute: Callable[..., Any], *args: Any) -> QueryResult | Failure:
    """Return a request's last event: the result of `compute(*args)`, or its `UserError`."""
    try:
        return QueryResult(compute(*args), final=True)
    except UserError as error:
        return Failure(str(error), isinstance(error, DownloadRequiredError))


def raise_failure(failure: Failure) -> None:
    raise (DownloadRequiredError if failure.needs_download else UserError)(failure.message)

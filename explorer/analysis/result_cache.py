"""Query results: an immutable map, and a cache with a size limit in bytes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from explorer.analysis.query import Query
from explorer.core.runs import Run

MAX_CACHE_BYTES = 2**26

ResultEntry = tuple[Query[Any], Any]

_ENTRY_OVERHEAD = 4096  # bytes, for a query and the small parts of its result


class ResultMap:
    """Results indexed by run, so that the cost of listing one run's ignores the others."""

    def __init__(self, results: Iterable[ResultEntry] = ()) -> None:
        self._by_run: dict[Run | None, dict[Query[Any], Any]] = {}
        for query, result in results:
            self._by_run.setdefault(query.subject, {})[query] = result

    def __iter__(self) -> Iterator[ResultEntry]:
        return (entry for entries in self._by_run.values() for entry in entries.items())

    def get_result[A](self, query: Query[A]) -> A | None:
        return self.get_run_results(query.subject).get(query)

    def has_complete_result(self, query: Query[Any]) -> bool:
        result = self.get_result(query)
        return result is not None and query.is_complete(result)

    def get_run_results(self, run: Run | None) -> Mapping[Query[Any], Any]:
        return self._by_run.get(run, {})

    def replace_result[A](self, query: Query[A], value: A | None) -> "ResultMap":
        """Return a copy that maps `query` to `value`. None removes the entry."""
        entries = {q: existing for q, existing in self.get_run_results(query.subject).items() if q != query}
        result = ResultMap()
        result._by_run = self._by_run.copy()
        result._by_run[query.subject] = entries if value is None else entries | {query: value}
        if not result._by_run[query.subject]:
            del result._by_run[query.subject]
        return result


class ResultCache:
    """An LRU cache limited to `MAX_CACHE_BYTES` bytes.

    Results that are persistent or in use are never evicted.
    """

    def __init__(self, results: Iterable[ResultEntry] = ()) -> None:
        self.results = ResultMap(results)
        self._sizes: dict[Query[Any], int] = {}
        self._in_use: set[Query[Any]] = set()

    def add_result[A](self, query: Query[A], result: A) -> None:
        self.results = self.results.replace_result(query, result)
        if query.persistent:
            return
        self._sizes[query] = _ENTRY_OVERHEAD + _count_array_bytes(result)
        excess = sum(self._sizes.values()) - MAX_CACHE_BYTES
        for old in list(self._sizes) if excess > 0 else ():
            if excess > 0 and old not in self._in_use and old is not query:
                excess -= self._sizes.pop(old)
                self.results = self.results.replace_result(old, None)

    def mark_in_use(self, queries: Iterable[Query[Any]]) -> None:
        self._in_use = set(queries)
        for query in self._in_use:
            if query in self._sizes:
                self._sizes[query] = self._sizes.pop(query)


def _count_array_bytes(value: object) -> int:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if isinstance(value, tuple):
        return sum(map(_count_array_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0

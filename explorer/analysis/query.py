"""A query is an immutable value that holds exactly the inputs of its result.

The same value is the worker's task, the cache key, the identifier in a session file and the input
to `verify`.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args

import numpy as np
from msgspec import field

from explorer.core.base import Record
from explorer.core.events import Emit
from explorer.core.model import ModelInfo
from explorer.core.runs import Metric, Run
from explorer.core.units import Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

UnitMaskGetter = Callable[[], np.ndarray]


class Priority(IntEnum):
    """A query preempts any with a larger value, except among long work.

    From `JOB` to `REPLY`, the most recently sent query runs first, since the user is waiting for
    it. In that range the value orders only the queries that one action sends together.
    """

    VIEW = 0
    DETAIL = 1
    JOB = 2
    LONG_JOB = 3
    REPLY = 4
    AHEAD = 5
    BACKGROUND = 6

    @property
    def is_long_work(self) -> bool:
        return Priority.JOB <= self <= Priority.REPLY


class Query[A](Record, frozen=True, cache_hash=True):
    label: ClassVar[str] = ""
    default_priority: ClassVar[Priority] = Priority.JOB
    # Whether the result is never evicted from the cache, and is restored by `resume`.
    persistent: ClassVar[bool] = False
    by_unit: ClassVar[bool] = False  # whether `prune_result` depends on the units worth keeping

    @classmethod
    def get_result_type(cls) -> Any:
        bases = (base for ancestor in cls.__mro__ for base in vars(ancestor).get("__orig_bases__", ()))
        return next(get_args(base)[0] for base in bases if get_args(base))

    @property
    def priority(self) -> Priority:
        return self.default_priority

    @property
    def subject(self) -> Run | None:
        """The run under which the result is indexed."""
        return None

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> A:
        """Return the result. `emit` receives progress events and partial results."""
        raise NotImplementedError

    def is_valid_result(self, result: A, layout: Layout) -> bool:
        """Return whether the views can render `result`. Session files are untrusted input."""
        return True

    def is_complete(self, result: A) -> bool:
        return True

    def merge_results(self, earlier: A, unfinished: A) -> A:
        """Merge `unfinished` into `earlier`, so that a restarted query loses no known values."""
        return unfinished

    def find_partial_result(self, lookup: Callable[[Self], A | None]) -> A | None:
        """Return a result to resume from, using `lookup` to find a query's cached result."""
        return lookup(self)

    def resume_from(self, earlier: A) -> Self:
        """Return the query to run instead of this one, given its `earlier` result."""
        return self

    def prepare_verification(self, stored: A, layout: Layout) -> tuple["Query[A]", A]:
        """Return the query that `verify` runs for `stored`, and its expected result."""
        return self, stored

    def to_comparable(self, result: A, layout: Layout) -> object:
        """Return the part of `result` that `verify` compares."""
        return result

    def prune_result(self, result: A, units: UnitMaskGetter) -> A:
        """Return the part of `result` to store. `units()` is the mask of the units to keep."""
        return result

    def release_checkpoint(self, model: ModelInfo) -> None:
        """Delete any interruption-recovery data, once the result is stored."""


# Yields each query's number and result, in any order.
QueryMapper = Callable[[Iterable[Query[Any]]], Iterator[tuple[int, Any]]]


class RunQuery[A](Query[A], frozen=True):
    run: Run = field(name="run")

    @property
    def subject(self) -> Run:
        return self.run


class ScoredQuery[A](RunQuery[A], frozen=True):
    """A query whose result depends on the metric: the options whose gap is measured."""

    scored: Metric = field(name="scored")


class ModelInfoQuery(Query[ModelInfo], frozen=True):
    """Returns the model's metadata. As the first query, it triggers model loading."""

    label = "loading the model"
    default_priority = Priority.VIEW

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> ModelInfo:
        return context.info


class _Reprioritized(Query[Any], frozen=True):
    query: Query[Any]

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Any:
        return self.query.compute_result(context, emit)


class PrefetchQuery(_Reprioritized, frozen=True):
    """Runs `query` at a priority below every job."""

    default_priority = Priority.AHEAD


class ForegroundQuery(_Reprioritized, frozen=True):
    """A background query, run as long work because a view waits for it."""

    default_priority = Priority.LONG_JOB


def is_complete_array(array: np.ndarray, *shape: int) -> bool:
    """Return whether `array` has `shape` and contains no NaN."""
    return array.shape == shape and not np.isnan(array).any()


def apply_unit_mask(units: UnitMaskGetter, values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN wherever `units()` is false."""
    return np.where(units(), values, np.float32("nan"))

"""Events that a running query emits."""

from collections.abc import Callable
from typing import Any

from explorer.core.base import ArrayRecord, Record


class Progress(Record, frozen=True):
    label: str
    done: float = 0
    total: float = 0


class PreemptionPoint(Record, frozen=True):
    """Lets a higher-priority task preempt work that runs no model. It is not forwarded."""


class EarlyGap(Record, frozen=True):
    """The gap, emitted before the logit lens is complete."""

    gap: float


class QueryResult(ArrayRecord, frozen=True):
    """A query's result, which is partial unless `final` is set."""

    value: Any
    final: bool = False


class Failure(Record, frozen=True):
    message: str
    needs_download: bool = False


Event = Progress | PreemptionPoint | EarlyGap | QueryResult | Failure
Emit = Callable[[Event], None]


def ignore_event(_: Event) -> None:
    pass

"""Restore the undo history and the persistent results from a session's earlier steps."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from explorer.analysis.generation import GenerationQuery
from explorer.analysis.query import Query
from explorer.analysis.result_cache import ResultMap
from explorer.experiments.check.queries import CheckQuery
from explorer.session.database import DamagedSessionError
from explorer.session.store import SessionReader
from explorer.workspace.records import UNDO_DEPTH, UndoState
from explorer.workspace.snapshot import Snapshot


def restore_snapshot(session: SessionReader, number: int, last: Snapshot) -> Snapshot:
    """Return `last`, the snapshot of step `number`, as a live snapshot with its history."""
    undo_states: dict[int, UndoState] = {}
    results: dict[Query[Any], Any] = {}
    for earlier in _iter_readable_snapshots(session, number + 1):
        undo_states[earlier.current.number] = earlier.current
        for query, result in earlier.results:
            if not earlier.model_info.has_same_weights(last.model_info):
                if isinstance(query, GenerationQuery):
                    results[query] = result.replace_fields(stop=None)
            elif query.persistent:
                replaces = query not in results or query.is_complete(result)
                results[query] = result if replaces else query.merge_results(results[query], result)
    state = last.state
    past = tuple(_iter_ancestors(state.current, undo_states))[:UNDO_DEPTH][::-1]
    future = tuple(undo_states[undone.number] for undone in state.future if undone.number in undo_states)
    return Snapshot(state.replace_fields(past=past, future=future), last.model_info, ResultMap(results.items()))


def list_retained_steps(session: SessionReader) -> list[int]:
    """Return the numbers of the steps that are not undone at the end of the session."""
    states = [session.read_step(n, persistent_only=True).snapshot.current for n in range(session.length)]
    ancestors = _iter_ancestors(states[-1], {entry.number: entry for entry in states})
    numbers = {states[-1].number, *(entry.number for entry in ancestors)}
    return [number for number, state in enumerate(states) if state.number in numbers]


def find_excluded_checks(session: SessionReader, numbers: Collection[int]) -> frozenset[CheckQuery]:
    """Return the checks that first appear in a step that is not in `numbers`."""
    first_steps: dict[CheckQuery, int] = {}
    for number in range(session.length) if len(numbers) < session.length else ():
        for check in session.read_step(number, persistent_only=True).snapshot.state.checks:
            first_steps.setdefault(check, number)
    excluded = set(first_steps.values()).difference(numbers)
    return frozenset(check for check, number in first_steps.items() if number in excluded)


def _iter_readable_snapshots(session: SessionReader, count: int) -> Iterator[Snapshot]:
    for number in range(count):
        with suppress(DamagedSessionError):  # one damaged step does not cost the others
            yield session.read_step(number, persistent_only=True).snapshot


def _iter_ancestors(state: UndoState, states: dict[int, UndoState]) -> Iterator[UndoState]:
    while state.parent in states and state.parent < state.number:
        state = states[state.parent]
        yield state

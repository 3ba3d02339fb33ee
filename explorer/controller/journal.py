"""Recording of an exploration as numbered steps for its session file."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.analysis.query import Query
from explorer.workspace.snapshot import Snapshot, Step

SaveStep = Callable[[int, Step], None]

_RECENT_STEP_COUNT = 8  # steps that a note or a late result can still reach


@dataclass
class _Entry:
    step: Step
    topic: str = ""
    awaited: set[Query[Any]] = field(default_factory=set)


class Journal:
    def __init__(self, save_step: SaveStep, first_number: int = 0) -> None:
        self._save_step = save_step
        self.number = first_number - 1
        self._entries: dict[int, _Entry] = {}

    @property
    def has_steps(self) -> bool:
        return bool(self._entries)

    @property
    def note(self) -> str:
        return self._entries[self.number].step.note if self._entries else ""

    def begin_step(self, action: str, snapshot: Snapshot, topic: str = "") -> None:
        """Begin a step. Consecutive actions with the same `topic` share one step."""
        step, last = Step(action, time.time(), snapshot), self._entries.get(self.number)
        if last and last.step.snapshot.model is None and last.step.snapshot.current == snapshot.current:
            last.step = replace(last.step, snapshot=snapshot)  # it would have no figures
        elif last and topic and topic == last.topic and not last.step.note:
            last.step = step
        else:
            self.number += 1
            self._entries[self.number] = _Entry(step, topic)

    def set_note(self, number: int, note: str) -> None:
        self._write_step(number if number in self._entries else self.number, note=note)

    def update_step(self, snapshot: Snapshot, running: Collection[Query[Any]]) -> None:
        """Store `snapshot` in the current step. Nothing is saved until the model is known."""
        if not self._entries or snapshot.model is None:
            return
        for number, entry in list(self._entries.items()):
            if entry.step.snapshot.model is None:
                self._write_step(number, snapshot=entry.step.snapshot.replace_fields(model=snapshot.model))
            elif number < self.number - _RECENT_STEP_COUNT and entry.awaited.isdisjoint(running):
                del self._entries[number]
        self._write_step(self.number, snapshot=snapshot)

    def expect_results(self, queries: Collection[Query[Any]]) -> None:
        if self._entries:
            self._entries[self.number].awaited.update(queries)

    def record_late_result(self, query: Query[Any], result: Any) -> None:
        """Add `result` to the step that requested `query`, if that is no longer current."""
        step_numbers = [number for number, entry in self._entries.items() if query in entry.awaited]
        if step_numbers and step_numbers[-1] != self.number:
            snapshot = self._entries[step_numbers[-1]].step.snapshot
            results = snapshot.results.replace_result(query, result)
            self._write_step(step_numbers[-1], snapshot=snapshot.replace_fields(results=results))

    def _write_step(self, number: int, **changes: Any) -> None:
        entry = self._entries[number]
        entry.step = replace(entry.step, **changes)
        if entry.step.snapshot.model is not None:
            self._save_step(number, entry.step)

"""The batch loop of every experiment: dispatch, checkpointing, progress and preemption."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.analysis.query import Query, QueryMapper
from explorer.core.events import Emit, PreemptionPoint, Progress
from explorer.experiments.checkpoint import Checkpoint

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


def make_local_mapper(context: "AnalysisContext", emit: Emit) -> QueryMapper:
    """Return the `map_queries` of an experiment that itself runs as one query, in the engine."""
    return lambda queries: enumerate(query.compute_result(context, emit) for query in queries)


@dataclass(frozen=True)
class BatchRunner:
    map_queries: QueryMapper
    emit: Emit
    checkpoint: Checkpoint | None = None  # locked by the caller; required for arrays

    def run_stage(
        self,
        stage: str,
        label: str,
        batches: Sequence[Sequence[int]],
        make_query: Callable[[Sequence[int]], Query[Any]],
        record_type: Any,
    ) -> Iterator[Any]:
        """Yield a record for each item of `batches`, in order, running only uncheckpointed batches.

        Args:
            stage: The prefix of the checkpoint's file names.
            label: The label of the `Progress` events, which count items.
            batches: The item indices of each query.
            make_query: Builds a batch's query, whose result is a (record, array or None) pair for
                each item. Arrays are not kept in memory: see `load_array`.
            record_type: The type with which a checkpointed record is decoded.
        """
        checkpoint = self.checkpoint
        records = {
            number: checkpoint.read_record(f"{stage}-{number}", list[record_type])
            for number in range(len(batches))
            if checkpoint and checkpoint.has_record(f"{stage}-{number}")
        }
        missing = [number for number in range(len(batches)) if number not in records]
        done, total = sum(map(len, records.values())), sum(map(len, batches))
        self.emit(Progress(label, done, total))
        completions = self.map_queries(make_query(batches[number]) for number in missing)
        for next_number in range(len(batches)):
            while next_number not in records:
                query_index, outputs = next(completions)
                number = missing[query_index]
                records[number] = [record for record, _ in outputs]
                if checkpoint:
                    for index, (_, array) in zip(batches[number], outputs, strict=True):
                        if array is not None:
                            checkpoint.write_array(f"{stage}-{index}", array)
                    # Written last, because it marks the batch as complete.
                    checkpoint.write_record(f"{stage}-{number}", records[number])
                self.emit(Progress(label, done := done + len(outputs), total))
            yield from records.pop(next_number)

    def load_array(self, stage: str, index: int) -> np.ndarray:
        """Return the array that `stage` produced for item `index`."""
        assert self.checkpoint is not None
        self.emit(PreemptionPoint())  # aggregation runs no model, so it has no other such point
        return self.checkpoint.read_array(f"{stage}-{index}")

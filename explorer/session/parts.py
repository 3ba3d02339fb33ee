"""Format 2: a step is the state and its query results, each stored as a separate blob."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import is_
from typing import Any

import msgspec
import numpy as np

from explorer.analysis.result_cache import ResultEntry, ResultMap
from explorer.core.model import ModelInfo
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.study.queries import StudyQuery
from explorer.registry import QUERY_NAMES, QUERY_TYPES
from explorer.session import codec, consistency
from explorer.session.codec import DECODE_ERRORS, BlobDecoder, Blobs
from explorer.session.thinning import MAX_STORED_ROWS, select_stored_units
from explorer.workspace.records import Branch, Display, State, UndoState
from explorer.workspace.snapshot import Snapshot


class StepManifest(msgspec.Struct, omit_defaults=True):
    """The names of a step's blobs."""

    model: str = msgspec.field(name="model")
    undo_state: str = msgspec.field(name="moment")
    display: str = msgspec.field(name="display")
    branches: list[str] = msgspec.field(name="branches")
    # each result's stored type name, query and value
    results: list[tuple[str, str, str]] = msgspec.field(name="results")
    # the numbers of the undone states; the next to redo is last
    redo: list[int] = msgspec.field(name="redo", default_factory=list)
    undo_state_count: int = msgspec.field(name="made", default=1)
    study: str | None = msgspec.field(name="study", default=None)
    rows: str | None = msgspec.field(name="rows", default=None)
    checks: list[str] = msgspec.field(name="checks", default_factory=list)


# The objects that it follows from, and its blobs.
_EncodedValue = tuple[tuple[object, ...], str, Blobs]


class SnapshotEncoder:
    """Encodes only what has changed since the previous step."""

    def __init__(self) -> None:
        self._known: dict[int, _EncodedValue] = {}

    def encode_snapshot(self, snapshot: Snapshot) -> tuple[StepManifest, Blobs]:
        """Return the manifest and blobs, omitting results that would be rejected on reading."""
        state, used, units = snapshot.state, {}, cache(partial(select_stored_units, snapshot))

        def encode_part(value: Any, stored: Callable[[], Any] | None = None, *dependencies: object) -> str:
            cached, sources = self._known.get(id(value)), (value, *dependencies)
            if not (cached and len(cached[0]) == len(sources) and all(map(is_, cached[0], sources))):
                cached = (sources, *codec.encode_value(stored() if stored else value))
            used[id(value)] = cached
            return cached[1]

        entries, results = list(snapshot.iter_results()), []
        table = (state.rows, *(result for _, result in entries))
        for query, result in entries:
            if type(query) in QUERY_NAMES and consistency.is_valid_result(query, result, snapshot.layout):
                with suppress(codec.CorruptDataError):
                    stored = encode_part(result, partial(query.prune_result, result, units), *table * query.by_unit)
                    results.append((QUERY_NAMES[type(query)], encode_part(query), stored))
        rows = state.rows
        manifest = StepManifest(
            model=encode_part(snapshot.model),
            undo_state=encode_part(state.current),
            display=encode_part(state.display),
            branches=list(map(encode_part, state.branches)),
            results=results,
            redo=[undone.number for undone in state.future],
            undo_state_count=state.undo_state_count,
            study=state.study and encode_part(state.study),
            checks=list(map(encode_part, state.checks)),
            rows=None if rows is None else encode_part(rows, lambda: rows[:MAX_STORED_ROWS].astype(np.int32)),
        )
        self._known = used
        return manifest, {key: data for _, _, blobs in used.values() for key, data in blobs.items()}


def decode_snapshot(manifest_json: str, decoder: BlobDecoder, persistent_only: bool) -> tuple[Snapshot, list[str]]:
    """Return the snapshot and the type names of corrupt results. Unknown types are skipped.

    Redo states hold only their numbers: each is stored in full in the step that created it.
    """
    manifest, decode = msgspec.json.decode(manifest_json, type=StepManifest), decoder.decode_value
    model: ModelInfo = decode(manifest.model, ModelInfo)
    consistency.validate_layout(model.layout)
    state = State(
        branches=tuple(decode(name, Branch) for name in manifest.branches),
        current=decode(manifest.undo_state, UndoState),
        display=decode(manifest.display, Display),
        future=tuple(map(UndoState, manifest.redo)),
        undo_state_count=manifest.undo_state_count,
        study=decode(manifest.study, StudyQuery) if manifest.study else None,
        checks=tuple(decode(name, CheckQuery) for name in manifest.checks),
        rows=decode(manifest.rows, np.ndarray) if manifest.rows else None,
    )
    if not 0 <= state.current.branch < len(state.branches):
        raise codec.CorruptDataError("its conversation does not fit the rest")
    results: list[ResultEntry] = []
    corrupt = []
    for name, query_blob, result_blob in manifest.results:
        if (query_type := QUERY_TYPES.get(name)) and (query_type.persistent or not persistent_only):
            try:
                query, result = (decode(query_blob, query_type), decode(result_blob, query_type.get_result_type()))
                if not consistency.is_valid_result(query, result, model.layout):
                    raise codec.CorruptDataError
                results.append((query, result))
            except DECODE_ERRORS:
                corrupt.append(name)
    return Snapshot(state, model, ResultMap(results), recorded=True), corrupt

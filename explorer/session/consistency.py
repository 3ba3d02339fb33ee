"""Consistency checks for a decoded step, since session files are untrusted input."""

from typing import Any

from explorer.analysis.generation import is_valid_conversation, is_valid_decision
from explorer.analysis.query import Query
from explorer.core.units import Layout
from explorer.errors import UserError
from explorer.session.codec import CorruptDataError
from explorer.workspace.snapshot import Snapshot

MAX_UNITS = 2**24
MAX_LAYERS = 1024


def is_valid_result(query: Query[Any], result: Any, layout: Layout) -> bool:
    try:
        return query.is_valid_result(result, layout)
    except UserError:  # it names a unit that the model lacks
        return False


def validate_layout(layout: Layout) -> None:
    counts = [count for layer in layout.counts for count in layer]
    if not (0 < layout.layer_count <= MAX_LAYERS and min(counts) >= 0 and sum(counts) <= MAX_UNITS):
        raise CorruptDataError("its model has no possible shape")


def validate_state(snapshot: Snapshot) -> None:
    layout, rows = snapshot.layout, snapshot.state.rows
    if not is_valid_conversation(snapshot.conversation):
        raise CorruptDataError("its conversation does not fit the rest")
    if snapshot.decision and not is_valid_decision(snapshot.conversation, snapshot.decision):
        raise CorruptDataError("its decision does not fit the rest")
    if rows is not None and not (
        rows.ndim == 1 and rows.dtype.kind == "i" and ((rows >= 0) & (rows < layout.size)).all()
    ):
        raise CorruptDataError("its table does not fit the rest")
    try:
        layout.check_layer(snapshot.layer)
        if snapshot.display.described:
            layout.check_unit(snapshot.display.described)
    except UserError as error:
        raise CorruptDataError("it names a unit or a layer that its model lacks") from error

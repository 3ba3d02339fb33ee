"""A head's role at one position: the tokens that it attends to and that it promotes."""

from typing import TYPE_CHECKING

from msgspec import field

from explorer.analysis.lens import TopTokens
from explorer.analysis.query import Priority, RunQuery
from explorer.analysis.units.description import rank_logit_shifts
from explorer.core.base import Record
from explorer.core.events import Emit
from explorer.core.targets import Node, get_node_position
from explorer.core.units import Layout, select_top_indices

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_TOP_TOKEN_COUNT = 3


class HeadRole(Record, frozen=True):
    reads: tuple[tuple[int, float], ...] = field(name="reads")  # tokens, with their weights
    # none where the model's residual path is not linear
    promotes: TopTokens = field(name="promotes")
    suppresses: TopTokens = field(name="suppresses")


class HeadRoleQuery(RunQuery[HeadRole], frozen=True):
    label = "reading the circuit's heads"
    default_priority = Priority.LONG_JOB
    persistent = True
    node: Node = field(name="node")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> HeadRole:
        token = get_node_position(self.node, len(self.run.ids))
        weights, shifts = context.backend.analyze_head(self.run, self.node.unit, token)
        reads = tuple(
            (position, float(weights[position])) for position in select_top_indices(weights, _TOP_TOKEN_COUNT).tolist()
        )
        return HeadRole(reads, *rank_logit_shifts(context, shifts, _TOP_TOKEN_COUNT))

    def is_valid_result(self, result: HeadRole, layout: Layout) -> bool:
        return all(0 <= position < len(self.run.ids) for position, _ in result.reads)

    def to_comparable(self, result: HeadRole, layout: Layout) -> object:
        return (tuple((str(position), x) for position, x in result.reads), result.promotes, result.suppresses)

"""Grouping of a run's variants into batches that share the most computation."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import ceil
from typing import NamedTuple

from explorer.core.units import Kind
from explorer.model import memory
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Edits, Plan

_CPU_ROWS = 512  # a CPU gains little from larger batches
_CPU_VALUES = 2**23  # and nothing once a tensor is too large for its memory to be reused
_CPU_SCORES = 7_000_000  # nor from attention scores that outgrow its cache
_GPU_ROWS = 8192
_PASS_COST_TOKENS = 24  # the fixed cost of a pass, in tokens
# This many variants of one sublayer get their own batch, which shares all lower layers.
_MIN_DEDICATED_BATCH = 64


class EditVariant(NamedTuple):
    """A variant that adds `edits` to the run, which change nothing before token `first`."""

    first: int
    depth: tuple[int, int]
    variant_index: int
    edits: Edits

    @classmethod
    def from_edits(cls, variant_index: int, edits: Edits) -> "EditVariant":
        first, depth = min(edit.start for edit in edits), min(edit.unit.depth for edit in edits)
        return cls(first, depth, variant_index, edits)


class PlanVariant(NamedTuple):
    """A variant with its own `plan`, which diverges from the run's at token `first`."""

    first: int
    variant_index: int
    plan: Plan


def group_by_token(variants: list[EditVariant]) -> Iterator[list[EditVariant]]:
    """Yield groups of `variants` by first edited token, in descending order.

    A small group is merged with an earlier token's, which saves a forward pass.
    """
    rows: list[EditVariant] = []
    for variant in sorted(variants, key=lambda row: -row.first):
        if rows and len(rows) * (rows[-1].first - variant.first) > _PASS_COST_TOKENS:
            yield rows
            rows = []
        rows.append(variant)
    yield from filter(None, [rows])


def group_by_depth(variants: list[EditVariant]) -> Iterator[list[EditVariant]]:
    """Yield groups of `variants` by depth, starting with the last and cheapest layer."""
    pending: list[EditVariant] = []
    ordered = sorted(variants, key=lambda row: row.depth, reverse=True)
    for _, group in groupby(ordered, key=lambda row: row.depth):
        rows = list(group)
        if len(rows) < _MIN_DEDICATED_BATCH:
            pending += rows
        else:
            yield from filter(None, (pending, rows))
            pending = []
    yield from filter(None, [pending])


def group_by_area(
    variants: list[PlanVariant], max_area: int, can_stack: Callable[[Plan], bool]
) -> Iterator[list[PlanVariant]]:
    """Group `variants` while padding them to one length costs less than another pass."""
    rows: list[PlanVariant] = []
    for variant in sorted(variants, reverse=True):
        if rows and not (
            _compute_padded_area([*rows, variant])
            <= min(max_area, _compute_padded_area(rows) + _compute_padded_area([variant]) + _PASS_COST_TOKENS)
            and can_stack(rows[0].plan)
            and can_stack(variant.plan)
        ):
            yield rows
            rows = []
        rows.append(variant)
    yield rows


def get_max_rows(runner: Runner) -> int:
    structure, tokens = runner.structure, len(runner.tokens)
    max_width = max(point.count * point.width for point in structure.points.values())
    heads = (point.count for site, point in structure.points.items() if site[1] is Kind.HEAD)
    scores = max(heads, default=1) * runner.tokens.stop
    logit_count = runner.output_count * structure.config.vocab_size
    row_bytes = 4 * (4 * tokens * (max_width + scores) + 3 * logit_count)
    row_bytes += 4 * runner.state_bytes
    is_cpu = structure.device.type == "cpu"
    useful = max(_CPU_ROWS, _CPU_VALUES // max_width * (tokens == 1))
    limit = min(useful, max(64, _CPU_SCORES // scores)) if is_cpu else _GPU_ROWS
    if tokens > 1:  # rows join layer by layer, so half of them run on average
        limit = max(4, 2 * limit // tokens)
    return max(2, min(limit, memory.get_free_bytes(structure.device) // 4 // row_bytes))


def map_batches[Row, Result](
    rows: Sequence[Row], size: int, measure: Callable[[Sequence[Row]], Result]
) -> Iterator[Result]:
    """Yield `measure` of evenly sized batches of at most `size` rows.

    Sizes are balanced because a small remainder costs a whole forward pass. The size is halved
    after an out-of-memory error.
    """
    size = ceil(len(rows) / ceil(len(rows) / size))
    while rows:
        size = min(size, len(rows))
        try:
            result = measure(rows[:size])
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not memory.is_out_of_memory(error):
                raise
            size //= 2
            continue
        yield result
        rows = rows[size:]


def _compute_padded_area(rows: list[PlanVariant]) -> int:
    return len(rows) * (max(len(row.plan.ids) for row in rows) - rows[-1].first)

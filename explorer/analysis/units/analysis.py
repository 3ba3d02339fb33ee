"""The unit table: which units it lists, in which order, and which of them are measured."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.effects import SweepQuery, UnitEffectsQuery
from explorer.analysis.maps.alignment import build_align_query
from explorer.analysis.subject import Subject
from explorer.analysis.units.estimates import EstimateQuery, TokenEstimateQuery
from explorer.analysis.units.measurements import (
    build_sweep_query,
    list_active_units,
    list_layer_queries,
    list_missing_queries,
)
from explorer.analysis.units.table import RECORDED_ROWS, Order, Side, Table, get_known_value
from explorer.core.runs import ZERO, Patch
from explorer.core.targets import Node, TokenSpan
from explorer.core.units import KINDS, Kind, Unit, select_top_indices
from explorer.figures.result import Result
from explorer.formatting import format_signed

LISTED_KINDS = {"neurons": (Kind.NEURON,), "heads": (Kind.HEAD,), "sublayers": (Kind.ATTN, Kind.MLP, Kind.RESID)}

AUTO_MEASURE_COUNT = 15

_FIXED_TITLES = {"active": "Active interventions", "consensus": "The study's consensus"}
_ZEROING_COLUMNS = ("direct", "estimated", "measured")


class UnitsAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {
        "estimates": EstimateQuery,
        "token estimates": TokenEstimateQuery,
        "effects": UnitEffectsQuery,
        "sweep": SweepQuery,
    }
    uses_contrast_stats = True
    # A key of `LISTED_KINDS`, "active" or "consensus". Any other lists neurons, with no finding.
    listing: str = "neurons"
    layer: int | None = None  # None: the emergence layer
    whole_model: bool = False  # list the units of every layer
    span: TokenSpan | None = None  # one token before the decision; None: the decision
    order: Order = "effect"
    side: Side = "both"
    consensus: tuple[Unit, ...] = ()
    ranked_rows: np.ndarray | None = None  # an earlier ranking, in place of `rank_rows`

    @property
    def effective_order(self) -> Order:
        """`order`, or "effect" if its column exists only at the decision."""
        return "effect" if self.span and self.order in ("direct", "loudness", "contrast") else self.order

    def get_title(self, subject: Subject) -> str:
        noun = self.listing if self.listing in LISTED_KINDS else "neurons"
        has_layer = self.layer is not None or subject.baseline is not None
        parts = (
            noun.capitalize() + f" {self.span}" * bool(self.span),
            "all layers" if self.whole_model else f"L{subject.resolve_layer(self.layer)}" * has_layer,
            f"by {self.effective_order}",
            self.side * (self.side != "both"),
            "at all positions" * (subject.scope == "all" and not self.span),
        )
        return _FIXED_TITLES.get(self.listing) or " · ".join(filter(None, parts))

    def list_rows(self, subject: Subject, kinds: Iterable[Kind] | None = None) -> np.ndarray:
        """Return the layout rows of the listed units, or of `kinds` in the listed layers."""
        if kinds is None and self.listing in _FIXED_TITLES:
            units = list_active_units(subject) if self.listing == "active" else self.consensus
            return np.array([subject.layout.get_row(unit) for unit in units], np.int64)
        layer = None if self.whole_model else subject.resolve_layer(self.layer)
        return subject.layout.get_rows(kinds or LISTED_KINDS.get(self.listing, [Kind.NEURON]), layer)

    def get_table(self, subject: Subject) -> Table | None:
        return subject.table if self.span is None else _build_token_table(subject, self.span)

    def rank_rows(self, subject: Subject) -> np.ndarray | None:
        """Return the listed rows by descending magnitude, or None while values are missing."""
        if (table := self.get_table(subject)) is None or subject.baseline is None:
            return None
        if (values := table.get_column(self.effective_order, rows := self.list_rows(subject))) is None:
            return None
        is_partial = table.recorded and np.isnan(table.units.activation[rows]).any()
        rows = rows[select_top_indices(np.abs(values), RECORDED_ROWS if is_partial else len(rows))]
        if self.side == "both":
            return rows
        # Zeroing a supporter lowers the margin of the baseline's winner.
        supports = np.asarray(table.get_column("effect", rows)) * subject.baseline_margin < 0
        return rows[supports == (self.side == "supporters")]

    def list_queries(self, subject: Subject) -> RequiredQueries:
        layer, span = subject.resolve_layer(self.layer), self.span
        if span is None:
            yield from list_layer_queries(subject, layer, partial(self._select_top_rows, subject))
            return
        yield from (_build_token_estimate(subject, span), build_align_query(subject))
        yield from list_layer_queries(subject, layer)
        if (table := self.get_table(subject)) is None:
            return
        targets = (item.target for item in subject.active_interventions)
        active = [subject.layout.get_row(t.unit) for t in targets if isinstance(t, Node) and t.scope == span]
        for patching, scores in ((True, table.units.patch_estimated), (False, table.units.estimated)):
            if scores is not None:
                rows = np.r_[self._select_top_rows(subject, [scores]), np.array(active, np.int64)]
                yield from list_missing_queries(subject, rows, patching, span)

    def to_result(self, subject: Subject) -> Result | None:
        if (table := self.get_table(subject)) is None:
            return None
        rows = self.list_rows(subject) if self.listing in _FIXED_TITLES else self.ranked_rows
        rows = self.rank_rows(subject) if rows is None else rows
        if rows is None or not len(rows):
            return None
        arrays = {name: values[rows] for name, values in table.get_named_columns().items() if values is not None}
        axes = {"unit": list(map(str, subject.layout.get_units(rows))), "column": list(arrays)}
        is_patched = self.order == "patched" and "patch_estimated" in arrays
        drawn = ("patch_estimated", "patch_measured") if is_patched else _ZEROING_COLUMNS
        values = np.stack(list(arrays.values()), axis=1)
        return Result(self.get_title(subject), "change of the gap", values, axes, "bars", drawn)

    def to_json(self, subject: Subject) -> JsonObject:
        rows = self.list_rows(subject, [Kind.NEURON, Kind.HEAD])
        return {"layer": subject.resolve_layer(self.layer), "units": serialize_units(subject, rows)}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if subject.table and self.listing in LISTED_KINDS:
            yield "Looks against causes", self._compare_direct_effects(subject, subject.table)

    def _select_top_rows(self, subject: Subject, rankings: list[np.ndarray]) -> np.ndarray:
        rows = self.list_rows(subject)
        if self.listing in _FIXED_TITLES:
            return rows
        return np.concatenate(
            [rows[select_top_indices(np.abs(scores[rows]), AUTO_MEASURE_COUNT)] for scores in rankings]
        )

    def _compare_direct_effects(self, subject: Subject, table: Table) -> str:
        """Compare the units with the largest direct attribution and the largest measured effect."""
        rows, direct, zeroed = self.list_rows(subject), table.units.direct, table.zeroed
        count = np.count_nonzero(~np.isnan(zeroed[rows]))
        if not count or np.isnan(direct[rows]).all():
            return ""
        top_direct, strongest = (
            int(rows[select_top_indices(np.abs(scores[rows]), 1)[0]]) for scores in (direct, zeroed)
        )
        layout, effect = subject.layout, get_known_value(zeroed, top_direct)
        scope = "the model's" if self.whole_model else "the layer's"
        text = (
            f"Of {scope} {self.listing}, {layout.get_unit(top_direct)} has the largest direct push "
            f"({format_signed(direct[top_direct], 3)})"
        )
        text += "." if effect is None else f"; zeroing it moves the gap by {format_signed(effect, 3)}."
        among = f"all {count:,}" if count == len(rows) else f"the {count:,} measured"
        if strongest == top_direct:
            return f"{text} That is also the largest effect of {among}."
        max_effect = format_signed(zeroed[strongest], 3)
        return f"{text} Of {among}, {layout.get_unit(strongest)} moves it most ({max_effect})."


class SweepAnalysis(Analysis, frozen=True):
    """The measured effect of every unit of one layer."""

    layer: int | None = None  # None: the emergence layer
    patching: bool = False

    def list_queries(self, subject: Subject) -> list[SweepQuery]:
        return [build_sweep_query(subject, KINDS, subject.resolve_layer(self.layer), self.patching)]

    def to_result(self, subject: Subject) -> Result | None:
        (query,) = self.list_queries(subject)
        if (effects := subject.get_result(query)) is None:
            return None
        names = list(map(str, subject.layout.get_units(query.get_unit_rows(subject.layout))))
        quantity = f"effect of {'patching' if self.patching else 'zeroing'}"
        return Result(f"Layer {query.layer}", quantity, effects, {"unit": names}, "bars")


def serialize_units(subject: Subject, rows: np.ndarray) -> list[JsonObject]:
    """Return one object for each of `rows` whose activation was recorded."""
    if (table := subject.table) is None:
        return []
    rows, columns = rows[~np.isnan(table.units.activation[rows])], table.get_named_columns()
    return [
        {
            "unit": str(unit),
            **{name: get_known_value(values, row) for name, values in columns.items()},
            "note": table.get_note(row),
        }
        for row, unit in zip(rows.tolist(), subject.layout.get_units(rows), strict=True)
    ]


def _build_token_estimate(subject: Subject, span: TokenSpan) -> TokenEstimateQuery | None:
    return subject.run and TokenEstimateQuery(subject.run, subject.scored, span.first, subject.contrast)


@lru_cache(2)
def _build_token_table(subject: Subject, span: TokenSpan) -> Table | None:
    if (units := subject.get_result(_build_token_estimate(subject, span))) is None:
        return None
    zeroed, patched = (subject.get_measured_effects(change, span) for change in (ZERO, Patch(subject.contrast)))
    return Table(units, zeroed, patched, None, subject.recorded)

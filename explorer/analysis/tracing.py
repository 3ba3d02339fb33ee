"""A unit's senders and receivers: all paths are estimated, and the top ones measured."""

import math
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.effects import TargetEffectsQuery
from explorer.analysis.query import ScoredQuery
from explorer.analysis.subject import Subject
from explorer.core.base import Record
from explorer.core.events import Emit, QueryResult, ignore_event
from explorer.core.runs import Patch, Scale
from explorer.core.targets import InterventionTarget, Node, Path, TokenSpan, make_node, parse_target
from explorer.core.units import Kind, Layout, Unit, select_top_indices
from explorer.errors import UserError, require_value
from explorer.figures.result import Result
from explorer.formatting import format_signed

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

MAX_LISTED_PATHS = 100  # on each side
MEASURED_PATH_COUNT = 12

_ENDPOINT_KINDS = (Kind.NEURON, Kind.HEAD, Kind.MLP, Kind.ATTN)


Endpoint = Node | None  # None: the logits


class PathEffect(Record, frozen=True):
    path: Path = field(name="path")
    estimated: float | None = field(name="estimated")  # None for a path that is already changed
    measured: float | None = field(name="measured", default=None)

    @property
    def effect(self) -> float:
        return (self.estimated or 0.0) if self.measured is None else self.measured


class PathEffects(Record, frozen=True):
    """The paths into and out of a node, each sorted by descending absolute effect."""

    senders: tuple[PathEffect, ...] = field(name="senders")
    receivers: tuple[PathEffect, ...] = field(name="receivers")

    def merge_effects(self, effects: dict[Path, float]) -> "PathEffects":
        def update_side(links: tuple[PathEffect, ...]) -> tuple[PathEffect, ...]:
            updated = (link.replace_fields(measured=effects.get(link.path, link.measured)) for link in links)
            return tuple(sorted(updated, key=lambda link: -abs(link.effect)))

        return PathEffects(update_side(self.senders), update_side(self.receivers))

    @property
    def pending_paths(self) -> tuple[Path, ...]:
        sides = (self.senders, self.receivers)
        return tuple(
            link.path
            for side in sides
            for rank, link in enumerate(side)
            if link.measured is None and (rank < MEASURED_PATH_COUNT or link.estimated is None)
        )


class PathTraceQuery(ScoredQuery[PathEffects], frozen=True):
    label = "tracing"
    persistent = True
    change: Scale | Patch = field(name="change")
    node: Node | None = field(name="node")  # None: the logits

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> PathEffects:
        links = self._estimate_paths(context).merge_effects({})
        # Measuring can demote a top estimate, so repeat until the top paths are all measured.
        while paths := links.pending_paths:
            emit(QueryResult(links))
            effects = TargetEffectsQuery(self.run, self.scored, self.change, paths).compute_result(
                context, ignore_event
            )
            links = links.merge_effects(dict(zip(paths, effects.tolist(), strict=True)))
        return links

    def _estimate_paths(self, context: "AnalysisContext") -> PathEffects:
        node, layout, length = self.node, context.layout, len(self.run.ids)
        scores = context.backend.compute_path_attribution(self.run, self.scored, node, self.change, _ENDPOINT_KINDS)
        rows = np.sort(layout.get_rows(_ENDPOINT_KINDS))
        # A layer's attention would only repeat its heads.
        with_heads = (layer for layer in range(layout.layer_count) if layout.count_units(layer, Kind.HEAD))
        excluded = np.isin(rows, [layout.get_slice(layer, Kind.ATTN).start for layer in with_heads])
        if node:  # a sublayer's own units are its parts, not its senders
            same_depth = (kind for kind in _ENDPOINT_KINDS if Unit(node.unit.layer, kind).depth == node.unit.depth)
            excluded |= np.isin(rows, layout.get_rows(same_depth, node.unit.layer))

        def select_endpoints(values: np.ndarray, tokens: np.ndarray) -> list[tuple[Node, float]]:
            values[excluded] = 0
            cells = find_top_cells(values, MAX_LISTED_PATHS)
            return [(make_node(layout.get_unit(rows[n]), int(tokens[column]), length), x) for n, column, x in cells]

        senders = {Path(end, node): x for end, x in select_endpoints(*scores.senders)}
        receivers = {Path(node, end): x for end, x in select_endpoints(*scores.receivers)} if node else {}
        if node and scores.output:
            receivers[Path(node, None)] = scores.output
        active = [e.target for e in self.run.interventions if isinstance(e.target, Path)]
        incoming = senders | {path: None for path in active if path.receiver == node}
        outgoing = receivers | {path: None for path in active if path.sender == node}
        return PathEffects(*(tuple(PathEffect(*entry) for entry in side.items()) for side in (incoming, outgoing)))

    def is_complete(self, result: PathEffects) -> bool:
        return not result.pending_paths

    def is_valid_result(self, result: PathEffects, layout: Layout) -> bool:
        for link in (*result.senders, *result.receivers):
            link.path.validate_target(layout, len(self.run.ids))
        return True

    def to_comparable(self, result: PathEffects, layout: Layout) -> object:
        """Return ranked path names, which may swap ranks where their effects are equal."""
        if not self.is_complete(result):
            return None
        sides = (result.senders, result.receivers)
        return tuple(tuple((str(e.path), abs(e.effect)) for e in side) for side in sides), tuple(
            np.sort([link.effect for link in side[:MEASURED_PATH_COUNT]]) for side in sides
        )


class TraceAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"trace": PathTraceQuery, "place effects": TargetEffectsQuery}
    node: Endpoint = None

    @classmethod
    def from_target(cls, subject: Subject, target: InterventionTarget | None) -> Self:
        """Return the trace of `target`, or raise `UserError` if no path can start there."""
        if target is not None and not isinstance(target, Node):
            raise UserError(f"Tracing starts from a head, a neuron or a sublayer, not from {target}.")
        if target:
            Path(target, None).validate_target(subject.layout, len(subject.pieces))
        return cls(target and normalize_node(subject, target))

    def get_title(self, subject: Subject) -> str:
        return f"Paths of {format_endpoint(self.node)} · {'patched' if subject.contrast else 'zeroed'}"

    def build_query(self, subject: Subject) -> PathTraceQuery | None:
        return subject.run and PathTraceQuery(subject.run, subject.scored, subject.default_change, self.node)

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [self.build_query(subject)]

    def get_links(self, subject: Subject) -> PathEffects | None:
        """Return the trace's paths, updated with every path measured since."""
        result = subject.get_result(self.build_query(subject))
        measured = {
            target: effect
            for query, effects in subject.list_run_results(TargetEffectsQuery)
            if query.change == subject.default_change
            for target, effect in zip(query.listed, effects.tolist(), strict=True)
            if isinstance(target, Path) and not math.isnan(effect)
        }
        return result and (result.merge_effects(measured) if measured else result)

    def get_other_end(self, path: Path) -> Endpoint:
        return path.receiver if path.sender == self.node else path.sender

    def to_result(self, subject: Subject) -> Result | None:
        if (links := self.get_links(subject)) is None:
            return None
        rows = sorted(interleave_links(links), key=lambda link: -abs(link.effect))
        values = np.array([(link.estimated, link.measured) for link in rows], np.float32)
        axes = {"path": [str(link.path) for link in rows], "column": ["estimated", "measured"]}
        return Result(self.get_title(subject), "change of the gap", values.reshape(-1, 2), axes, "bars")

    def to_json(self, subject: Subject) -> JsonObject:
        return {
            name: [{"place": str(link.path), "estimated": link.estimated, "measured": link.measured} for link in side]
            for name, side in self._get_sides(subject).items()
        }

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        sentences = []
        for noun, side in self._get_sides(subject).items():
            if listed := ", ".join(
                f"{format_endpoint(self.get_other_end(link.path))} ({format_signed(link.effect)})"
                for link in side[:3]
                if link.measured is not None
            ):
                sentences.append(f"The strongest {noun} of {format_endpoint(self.node)}: {listed}.")
        yield "Which paths", " ".join(sentences)

    def _get_sides(self, subject: Subject) -> dict[str, tuple[PathEffect, ...]]:
        links = self.get_links(subject)
        return {"senders": links.senders, "receivers": links.receivers} if links else {}


def build_path_query(subject: Subject, paths: Iterable[Path]) -> TargetEffectsQuery:
    return TargetEffectsQuery(require_value(subject.run), subject.scored, subject.default_change, tuple(paths))


def interleave_links(links: PathEffects | None) -> list[PathEffect]:
    """Interleave senders and receivers in threes, so that the strongest of both are visible."""
    sides = (links.senders, links.receivers) if links else ()
    threes = ([side[start : start + 3] for start in range(0, len(side), 3)] for side in sides)
    return [link for turn in zip_longest(*threes, fillvalue=()) for three in turn for link in three]


def format_endpoint(end: Endpoint) -> str:
    return str(end or "OUT")


def parse_endpoint(text: str) -> InterventionTarget | None:
    return None if text.strip().upper() == "OUT" else parse_target(text)


def normalize_node(subject: Subject, node: Node) -> Node:
    """Return `node` with a span of only the last token rewritten as "decision"."""
    scope = node.scope
    if isinstance(scope, TokenSpan) and scope.first == scope.last:
        return make_node(node.unit, scope.first, len(subject.pieces))
    return node


def find_top_cells(values: np.ndarray, count: int) -> list[tuple[int, int, float]]:
    """Return (row, column, value) for up to `count` nonzero cells of largest magnitude."""
    magnitudes = np.maximum(values.max(axis=1, initial=0), -values.min(axis=1, initial=0))
    # Only the top rows can contain a top cell, so copy only those.
    rows = np.sort(select_top_indices(magnitudes, count))
    flat = values[rows].ravel()
    cells = (index for index in select_top_indices(np.abs(flat), count).tolist() if abs(flat[index]) > 0)
    width = int(values.shape[1])
    return [(int(rows[index // width]), index % width, float(flat[index])) for index in cells]

"""The effect of changing one kind of unit at each layer and token."""

import time
from typing import TYPE_CHECKING

import numpy as np
from msgspec import field

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Priority, RunQuery, ScoredQuery, is_complete_array
from explorer.core.base import Record
from explorer.core.events import Emit
from explorer.core.runs import Contrast, Intervention, Patch, Run, Scale, count_unaffected_tokens
from explorer.core.targets import InterventionTarget, Node, TokenSpan
from explorer.core.units import Kind, Layout, Unit

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

MAP_KINDS = (Kind.RESID, Kind.ATTN, Kind.MLP)

_TIMED_BLOCKS = 4
_TIMED_ROWS = (16, 128, 512)
_MIN_TIMING_SECONDS = 0.03


class MapEstimateQuery(ScoredQuery[np.ndarray], frozen=True):
    """Estimated effects as kinds × layers × tokens, from one backward pass.

    A sublayer that is not a unit gets 0.
    """

    label = "estimating the map"
    change: Scale | Patch = field(name="change")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> np.ndarray:
        scores = context.backend.compute_token_attribution(self.run, self.scored, MAP_KINDS, self.change)
        maps = np.zeros((len(MAP_KINDS), context.layout.layer_count, len(self.run.ids)), np.float32)
        for unit, row in zip(
            context.layout.get_units(np.sort(context.layout.get_rows(MAP_KINDS))), scores, strict=True
        ):
            maps[MAP_KINDS.index(unit.kind), unit.layer] = row
        return maps

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        return is_complete_array(result, len(MAP_KINDS), layout.layer_count, len(self.run.ids))


class MapEffectsQuery(EffectsQuery, frozen=True):
    """Measured effects in layer-major order, for each layer that has a unit of `kind`."""

    label = "measuring the map"
    default_priority = Priority.LONG_JOB
    kind: Kind = field(name="kind")

    def get_layers(self, layout: Layout) -> np.ndarray:
        return np.flatnonzero([layout.count_units(layer, self.kind) for layer in range(layout.layer_count)])

    def get_costs(self, layout: Layout, skipped: int = 0) -> np.ndarray:
        """Return tokens × blocks to run for each cell. The first `skipped` tokens cost 0."""
        tokens = np.arange(len(self.run.ids))
        blocks = layout.layer_count - self.get_layers(layout) - (self.kind is Kind.RESID)
        return np.outer(blocks, (len(tokens) - tokens) * (tokens >= skipped)).ravel()

    def refine_costs(self, context: "AnalysisContext") -> np.ndarray:
        contrast = self.change.contrast if isinstance(self.change, Patch) else None
        shared = context.backend.count_shared_tokens(self.run.ids, contrast) if contrast else 0
        return self.get_costs(context.layout, count_unpatched_tokens(self.run, shared))

    def get_targets(self, layout: Layout, indices: np.ndarray) -> list[InterventionTarget]:
        rows, tokens = np.divmod(indices, len(self.run.ids))
        cells = zip(self.get_layers(layout)[rows].tolist(), tokens.tolist(), strict=True)
        return [Node(Unit(layer, self.kind), TokenSpan(position, position)) for layer, position in cells]

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        return self.kind in MAP_KINDS and super().is_valid_result(result, layout)

    def to_grid(self, result: np.ndarray, layout: Layout) -> np.ndarray:
        """Reshape `result` to layers × tokens, with NaN for layers without such a unit."""
        cells = np.full((layout.layer_count, len(self.run.ids)), np.nan, np.float32)
        cells[self.get_layers(layout)] = result.reshape(-1, len(self.run.ids))
        return cells


class BlockTimingQuery(ScoredQuery[float], frozen=True):
    """The current time in seconds per token and block in a batch. Sessions omit it."""

    label = "timing the model"

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> float:
        blocks = max(1, min(_TIMED_BLOCKS, context.layout.layer_count - 1))
        node = Node(Unit(max(0, context.layout.layer_count - 1 - blocks), Kind.RESID))
        context.backend.compute_gap(self.run, self.scored)

        def time_batch(rows: int) -> float:
            variants = [(Intervention(node, Scale(2 + row)),) for row in range(rows)]
            start = time.perf_counter()
            context.measure_effects(self.run, self.scored, variants)
            return time.perf_counter() - start

        for rows in _TIMED_ROWS:
            if (seconds := time_batch(rows)) > _MIN_TIMING_SECONDS * (1 + 9 * (rows == _TIMED_ROWS[0])):
                break
        return min(seconds, time_batch(rows)) / rows / blocks  # one of the two may be interrupted


class TokenAlignment(Record, frozen=True):
    shared: int = field(name="shared")  # leading tokens that every contrast prompt has too
    # For each prompt and each later token of ours, the tokens whose mean it takes.
    partners: tuple[tuple[tuple[str, ...], ...], ...] = field(name="partners")


class AlignmentQuery(RunQuery[TokenAlignment], frozen=True):
    label = "aligning the contrast"
    contrast: Contrast = field(name="contrast")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> TokenAlignment:
        sources = context.get_contrast_ids(self.contrast)
        shared = context.backend.count_shared_tokens(self.run.ids, self.contrast)
        partners = tuple(
            tuple(
                tuple(context.tokens.piece(source[position]) for position in paired)
                for paired in self.contrast.align_tokens(self.run.ids, source)[shared:]
            )
            for source in sources
        )
        return TokenAlignment(shared, partners)

    def is_valid_result(self, result: TokenAlignment, layout: Layout) -> bool:
        lengths = {len(partners) for partners in result.partners}
        return result.shared >= 0 and lengths == {len(self.run.ids) - result.shared} != {0}


def count_unpatched_tokens(run: Run, shared: int) -> int:
    """Return how many of the `shared` leading tokens a patch leaves unchanged in `run`."""
    return count_unaffected_tokens(run.interventions, shared, lambda _: shared)

"""Compilation of a run to a plan: remove and reindex tokens, and resolve patch values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from explorer.core.runs import (
    Change,
    Contrast,
    Intervention,
    Patch,
    Run,
    Scale,
    SetValues,
    Steer,
    TokenIds,
    check_change,
    count_unaffected_tokens,
)
from explorer.core.targets import AttentionEdge, Node, Path, Scope, TokenSpan
from explorer.core.units import Kind, Site, Unit
from explorer.errors import UserError
from explorer.model.interventions.contrasts import ContrastActivations
from explorer.model.interventions.edits import UNBOUNDED, Edit, Edits, Plan, Receiver
from explorer.model.structure.discovery import ModelStructure
from explorer.model.structure.features import FeatureLayout

ALL_TOKENS_REMOVED = "That removes every token. Leave at least one for the model to read."

# From token ids and the positions that a removal keeps: the token at each position that remains.
TokenRepair = Callable[[TokenIds, list[int]], Mapping[int, int]]


class Planner:
    """Builds plans for sequences that start with the run's first `shared` tokens.

    Plans end with `forced_ids`, which are teacher-forced after the decision. `first_affected` is
    the first token that an intervention changes, or at which a contrast differs. A patch before it
    would write the existing value, so it is omitted there.
    """

    def __init__(
        self,
        structure: ModelStructure,
        features: FeatureLayout,
        contrasts: ContrastActivations,
        repair: TokenRepair | None,
        run: Run,
        shared: int,
        forced_ids: TokenIds,
    ) -> None:
        self.structure, self.run, self._forced_ids = structure, run, forced_ids
        self._features, self._contrasts, self._shared_count = features, contrasts, shared
        is_kept = np.ones(shared, bool)
        for intervention in run.interventions:
            self._validate_intervention(intervention)
            if type(intervention.target) is TokenSpan:
                is_kept[intervention.target.first : intervention.target.last + 1] = False
        self.kept = np.flatnonzero(is_kept)
        self._tokens: Mapping[int, int] | TokenIds = run.ids
        if repair and len(self.kept) < shared:
            self._tokens = repair(run.ids[:shared], self.kept.tolist())
            self.kept = np.array(list(self._tokens), int)
            is_kept = np.isin(np.arange(shared), self.kept)
        # The number of kept tokens before each token.
        self._kept_counts: list[int] = [0, *np.cumsum(is_kept).tolist()]
        self._includes_decision = 0 < shared == len(run.ids)
        if self._includes_decision and not len(self.kept):
            raise UserError(ALL_TOKENS_REMOVED)
        self.first_affected = self.count_unaffected_tokens(run.interventions)

    @cached_property
    def plan(self) -> Plan:
        return self.build_plan_from(self.first_affected)

    def build_plan_from(self, token: int) -> Plan:
        """Return a plan that remains valid under any further edits from `token` on."""
        ids = tuple(self._tokens[position] for position in self.kept.tolist())
        ordered = sorted(self.run.interventions, key=_get_precedence)
        edits = self.build_edits(ordered, min(token, self.first_affected))
        return Plan(ids + self._forced_ids, edits, 1 + len(self._forced_ids))

    def build_variant_edits(self, variant: Sequence[Intervention]) -> Edits | None:
        """Return the edits that extend `plan` with `variant`, or None if it needs a new plan."""
        for intervention in variant:
            self._validate_intervention(intervention)
            if type(intervention.target) is TokenSpan:
                return None
        unaffected_count = self.count_unaffected_tokens(variant)
        if (unaffected_count < self.first_affected and self._omits_patch_tokens) or self.kept[
            -1
        ] < self._shared_count - 1:
            return None
        return self.build_edits(variant, min(unaffected_count, self.first_affected))

    def count_unaffected_tokens(self, interventions: Sequence[Intervention]) -> int:
        return count_unaffected_tokens(interventions, max(0, len(self.kept) - 1), self._count_shared_tokens)

    def get_token_range(self, scope: Scope | TokenSpan) -> tuple[int, int]:
        """Return the start and stop positions of `scope` after token removal."""
        if scope == "decision":
            return len(self.kept) - self._includes_decision, len(self.kept)
        if scope == "all":
            return 0, UNBOUNDED
        assert isinstance(scope, TokenSpan)
        first, stop = min(scope.first, self._shared_count), min(scope.last + 1, self._shared_count)
        return self._kept_counts[first], self._kept_counts[stop]

    def get_patch_values(self, patch: Patch, site: Site, start: int, stop: int) -> np.ndarray:
        """Return the values of `patch` at `site` from `start` to `stop`, tokens × features."""
        return self._contrasts.get_aligned_values(_require_contrast(patch), self.run.ids, site, self.kept[start:stop])

    def get_decision_patch_values(self, patch: Patch) -> np.ndarray:
        """Return the value of `patch` for every feature at the decision."""
        return self._contrasts.get_decision_mean(_require_contrast(patch))

    def compute_steering_vector(self, unit: Unit, steer: Steer) -> np.ndarray:
        if steer.values or steer.toward is None:
            return np.frombuffer(self._require_width(unit, steer.values), np.float32)
        if isinstance(steer.away, Contrast):
            away = self._contrasts.get_decision_mean(steer.away)
        else:
            away = self._contrasts.get_last_token_states([steer.away])[0].features
        columns = self._features.get_columns(unit)
        return np.asarray(self._contrasts.get_decision_mean(steer.toward)[columns] - away[columns], np.float32)

    def locate_tokens(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` without the forced tokens' columns, and the run's indices of the rest.

        The last axis of `values` covers the plan's last tokens.
        """
        count = max(0, values.shape[-1] - len(self._forced_ids))
        return values[..., :count], self.kept[len(self.kept) - count :]

    def scatter_tokens(self, values: np.ndarray) -> np.ndarray:
        """Map `values` for the plan's last tokens to the run's indices, with 0 elsewhere."""
        values, indices = self.locate_tokens(values)
        if len(indices) == self._shared_count:
            return values
        result = np.zeros((*values.shape[:-1], self._shared_count), values.dtype)
        result[..., indices] = values
        return result

    @cached_property
    def _omits_patch_tokens(self) -> bool:
        patches = (intervention.target for intervention in self.run.interventions if type(intervention.change) is Patch)
        nodes = (target.sender if type(target) is Path else target for target in patches)
        return any(type(node) is Node and self.get_token_range(node.scope)[0] < self.first_affected for node in nodes)

    def _require_width(self, unit: Unit, values: bytes) -> bytes:
        if len(values) != 4 * self.structure.points[unit.site].width:
            raise UserError(f"The values for {unit} come from a model of another shape.")
        return values

    def _validate_intervention(self, intervention: Intervention) -> None:
        target = intervention.target
        target.validate_target(self.structure.layout, len(self.run.ids))
        check_change(target, intervention.change)

    def _count_shared_tokens(self, patch: Patch) -> int:
        return self._contrasts.count_shared_tokens(_require_contrast(patch), self.run.ids)

    def build_edits(self, interventions: Sequence[Intervention], patch_start: int) -> Edits:
        edits: list[Edit] = []
        for intervention in interventions:
            match intervention.target:
                case Node() as node:
                    edits += self._build_node_edits(node, intervention.change, patch_start)
                case AttentionEdge() as reading:
                    edits += self._build_knockout_edits(reading)
                case Path() as path:
                    edits += self._build_path_edits(path, intervention.change, patch_start)
        return tuple(edits)

    def _build_node_edits(self, node: Node, change: Change, patch_start: int) -> list[Edit]:
        unit, (start, stop) = node.unit, self.get_token_range(node.scope)
        if type(change) is Patch:  # tokens after the decision have no aligned contrast token
            start, stop = max(start, patch_start), min(stop, len(self.kept))
        if start >= stop:
            return []
        if type(change) is Scale:
            return [Edit(unit, start, stop, change.factor)]
        if type(change) is SetValues:
            return [Edit(unit, start, stop, 0.0, self._require_width(unit, change.values))]
        if type(change) is Steer:
            offset = np.float32(change.factor) * self.compute_steering_vector(unit, change)
            return [Edit(unit, start, stop, 1.0, offset.tobytes(), is_additive=True)]
        assert type(change) is Patch
        if node.scope == "decision":
            values = self.get_decision_patch_values(change)[self._features.get_columns(unit)]
        else:
            values = self.get_patch_values(change, unit.site, start, stop)[:, self.structure.get_columns(unit)]
        return [Edit(unit, start, stop, 0.0, values.tobytes())]

    def _build_knockout_edits(self, edge: AttentionEdge) -> Iterator[Edit]:
        blocked, layout = range(*self.get_token_range(edge.tokens)), self.structure.layout
        head_layers = (layer for layer in range(layout.layer_count) if layout.count_units(layer, Kind.HEAD))
        units = [edge.heads] if edge.heads else [Unit(layer, Kind.ATTN) for layer in head_layers]
        if not units:
            raise UserError(f"This model has no heads, so there is no reading {edge}.")
        if blocked and self._includes_decision:
            yield from (Edit(unit, *self.get_token_range("decision"), blocked_tokens=blocked) for unit in units)

    def _build_path_edits(self, path: Path, change: Change, patch_start: int) -> list[Edit]:
        receiver = self.resolve_receiver(path.receiver)
        edits = self._build_node_edits(path.sender, change, patch_start) if receiver.start < receiver.stop else []
        return [edit.replace_fields(receiver=receiver) for edit in edits if edit.start < receiver.stop]

    def resolve_receiver(self, node: Node | None) -> Receiver:
        """Return the receiver for `node`. None means the logits: the last block's output."""
        node = node or Node(Unit(len(self.structure.blocks) - 1, Kind.RESID))
        return Receiver(node.unit, *self.get_token_range(node.scope))


def _get_precedence(intervention: Intervention) -> int:
    target = intervention.target
    node = target.sender if type(target) is Path else target
    scope = node.scope if type(node) is Node else None
    return 0 if scope == "all" else 2 if scope == "decision" else 1


def _require_contrast(patch: Patch) -> Contrast:
    if patch.contrast is None:
        raise UserError("Patching needs contrast prompts. Give some with --contrast.")
    return patch.contrast

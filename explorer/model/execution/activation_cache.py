"""A run's activations at its decision token, and recent ones that another run can reuse."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.core.units import Kind, Site
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import INPUT_SITE, UNBOUNDED, Edits, diff_edits, get_sender_edits
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.structure.discovery import ModelStructure

_MAX_RECENT = 4


class ActivationCache(ActivationObserver):
    """Activations at the decision token, each rows × 1 × features.

    Only `all_rows` and `weights` include path rows as well as the main rows.
    """

    records_attention = True
    outputs: Tensor  # set by the runner

    def __init__(self, structure: ModelStructure, differentiable: bool = False) -> None:
        super().__init__({INPUT_SITE, *structure.points})
        self.structure, self.differentiable = structure, differentiable
        self.unedited: dict[Site, Tensor] = {}  # before the point's own edit
        self.all_rows: dict[Site, tuple[Tensor, Tensor]] = {}  # before and after that edit
        self.residuals: list[Tensor] = []  # entering each block, then leaving the last
        self.weights: dict[int, Tensor] = {}
        self.main_rows = [0]
        self.lens_rows: dict[Any, list[Any]] = {}  # by token pair
        # For a runner to resume from: all its tokens' residuals, and the mappings between blocks.
        self.block_inputs: list[Tensor] = []
        self.mappings: list[Any] = []

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        if site == INPUT_SITE and self.differentiable:
            unedited = unedited.detach().requires_grad_()
        before, unedited = _split_token(unedited, batch.decision_index)
        edited = batch.apply_edits(site, unedited)
        after, edited = (before, edited) if edited is unedited else _split_token(edited, batch.decision_index)
        main_values = batch.select_main_rows(before), batch.select_main_rows(after)
        if site not in self.all_rows:  # the backward pass may run a block again
            self.main_rows, self.all_rows[site] = batch.main_rows, (before, after)
            self.unedited[site] = main_values[0]
            if site[1] is Kind.RESID:
                self.residuals.append(main_values[1])
        return edited

    def on_attention(self, layer: int, weights: Tensor) -> None:
        self.weights.setdefault(layer, weights)

    def add_layers(self, first_layer: int, kind: Kind, unedited: Sequence[Tensor], edited: Sequence[Tensor]) -> None:
        """Store one row's activations of `kind`, for consecutive layers."""
        sites = [(layer, kind) for layer in range(first_layer, first_layer + len(edited))]
        self.unedited.update(zip(sites, unedited, strict=True))
        self.all_rows.update(zip(sites, zip(unedited, edited, strict=True), strict=True))
        self.residuals += edited if kind is Kind.RESID else ()

    def copy_below(self, layer: int) -> "ActivationCache":
        """Return a new cache with the activations computed before `layer`."""
        activations = ActivationCache(self.structure)
        activations.unedited = {site: x for site, x in self.unedited.items() if site[0] < layer}
        activations.all_rows = {site: self.all_rows[site] for site in activations.unedited}
        activations.weights = {index: x for index, x in self.weights.items() if index < layer}
        activations.extra_outputs = dict(self.extra_outputs)
        activations.residuals, activations.block_inputs = (self.residuals[: layer + 1], self.block_inputs[: layer + 1])
        activations.lens_rows = {key: rows[: layer + 1] for key, rows in self.lens_rows.items()}
        activations.mappings = list(map(copy.copy, self.mappings))
        return activations


class RecentActivations:
    """Activation caches for one token sequence, keyed by edits.

    The entry without edits is never evicted, since most other runs are close to it.
    """

    def __init__(self) -> None:
        self._unedited: deque[tuple[Edits, ActivationCache]] = deque(maxlen=1)
        self._recent: deque[tuple[Edits, ActivationCache]] = deque(maxlen=_MAX_RECENT)

    def add_entry(self, edits: Edits, activations: ActivationCache) -> None:
        (self._recent if edits else self._unedited).append((edits, activations))

    def get_entry(self, edits: Edits) -> ActivationCache | None:
        return next((activations for key, activations in self._list_entries() if key == edits), None)

    def find_closest(self, base: Edits, added: Edits) -> tuple[ActivationCache | None, int]:
        """Return the cache that shares the most layers with `base + added`, and that count."""
        paths = get_sender_edits(base + added)
        new_edits = added + paths if get_sender_edits(added) else added
        max_layer = min((edit.unit.layer for edit in new_edits), default=UNBOUNDED)
        best, start = None, 0
        for edits, activations in self._list_entries():
            layers = (edit.unit.layer for edit in diff_edits(edits, base))
            layer = min(max_layer, len(activations.residuals) - 2, *layers)
            # Keys shared between blocks include path rows, and so match no other batch.
            if layer > start and not (activations.mappings and (paths or get_sender_edits(edits))):
                best, start = activations, layer
        for entry in [pair for pair in self._recent if pair[1] is best]:
            self._recent.remove(entry)  # otherwise prefetched runs would evict it
            self._recent.append(entry)
        return best, start

    def _list_entries(self) -> list[tuple[Edits, ActivationCache]]:
        return [*self._unedited, *self._recent]


def _split_token(values: Tensor, index: int) -> tuple[Tensor, Tensor]:
    """Return the token at `index`, and `values` rebuilt from it so gradients flow through both."""
    if values.shape[1] == 1:
        return values, values
    token = values[:, index : index + 1].clone()
    if token.requires_grad:
        values = torch.cat([values[:, :index], token, values[:, index + 1 :]], dim=1)
    return token, values

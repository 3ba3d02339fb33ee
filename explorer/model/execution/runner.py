"""The base class for rerunning a sequence's last tokens under any edits.

A batch's *outputs* are the last block's, from the decision token on: variants × tokens × width.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from explorer.model.execution import checkpointing
from explorer.model.execution.activation_cache import ActivationCache, RecentActivations
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Edits
from explorer.model.interventions.hook_dispatch import Handlers
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.structure.discovery import ModelStructure


class Runner(ABC):
    """Reruns `tokens`. Edits before them must be those that the runner was created with."""

    state_bytes = 0  # per row, in addition to its activations
    has_prefix = False  # whether it can run its last token alone, in the context of earlier ones

    def __init__(
        self, structure: ModelStructure, tokens: range, output_count: int, recent: RecentActivations | None
    ) -> None:
        self.structure, self.tokens, self.output_count = structure, tokens, output_count
        self._recent = recent or RecentActivations()

    @abstractmethod
    def run_batch(self, batch: Batch, observer: ActivationObserver, overrides: Handlers | None = None) -> Tensor:
        """Run `batch` from the embeddings, and return its outputs."""

    def create_batch(self, base: Edits, variants: Sequence[Edits] = ((),)) -> Batch:
        return Batch(self.structure, self.tokens, base, variants, self.output_count)

    def get_activations(self, edits: Edits) -> ActivationCache:
        """Return all activations at the decision under `edits`, computing them if uncached."""
        activations = self._recent.get_entry(edits)
        if activations is None:
            activations = self._compute_activations(edits)
            self._recent.add_entry(edits, activations)
        return activations

    def warm_cache(self, edits: Edits) -> None:  # noqa: B027
        """Cache the activations under `edits`, if `compute_outputs` can resume from them."""

    def compute_outputs(
        self, base: Edits, variants: Sequence[Edits], observer: ActivationObserver | None = None
    ) -> Tensor:
        """Return the outputs for `base` plus each of `variants`."""
        return self.run_batch(self.create_batch(base, variants), observer or ActivationObserver())

    def run_with_grad(self, rows: Sequence[Edits], overrides: Handlers | None = None) -> ActivationCache:
        """Return the activations of `rows` with their autograd graph.

        The handlers in `overrides` replace the sublayers, so path edits are dropped if any are
        given.
        """
        if overrides:
            rows = [tuple(edit for edit in edits if not edit.receiver) for edits in rows]
        activations = ActivationCache(self.structure, differentiable=True)
        runner = self._get_last_token_runner() if overrides else self
        activations.outputs = runner.run_batch(runner.create_batch((), rows), activations, overrides)
        return activations

    def _count_recomputed_blocks(self, batch: Batch, observer: ActivationObserver) -> int:
        """Return how many of the lowest blocks are rerun for the backward pass."""
        if not observer.differentiable or len(self.tokens) == 1:
            return 0
        return checkpointing.count_recomputed_blocks(self.structure, batch.size * len(self.tokens))

    def _compute_activations(self, edits: Edits) -> ActivationCache:
        activations = ActivationCache(self.structure)
        activations.outputs = self.run_batch(self.create_batch(edits), activations)
        return activations

    def _get_last_token_runner(self) -> "Runner":
        """Return a runner for the last token only, which need not attend to earlier ones."""
        return self

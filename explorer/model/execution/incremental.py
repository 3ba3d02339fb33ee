"""Incremental execution: rerun a range of tokens and layers for many variants.

An edit at token p in layer L changes nothing before p or below L. The runner therefore keeps the
key-value cache of the tokens before p, which all variants share, and the arguments that each of the
model's blocks receives for the remaining tokens. A run starts at the first layer in which it
differs from an existing activation cache. Usually p is the decision token.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import TokenIds
from explorer.core.units import Kind
from explorer.model.execution import checkpointing
from explorer.model.execution import kv_cache as caches
from explorer.model.execution.activation_cache import ActivationCache, RecentActivations
from explorer.model.execution.prefill import PrefillRunner
from explorer.model.execution.prefix_cache import Prefix
from explorer.model.execution.runner import Runner
from explorer.model.interventions import hooks
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Edits
from explorer.model.interventions.hook_dispatch import Handlers, use_hooks
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.structure import module_adapters


class IncrementalRunner(Runner):
    has_prefix = True

    def __init__(
        self,
        prefill: PrefillRunner,
        prefixes: Sequence[Prefix],
        suffixes: Sequence[TokenIds],
        output_count: int,
        recent: RecentActivations | None,
        can_broadcast: bool,
    ) -> None:
        """Create one batch row for each of `suffixes`, after one shared prefix or one each."""
        first, count = max(len(cached.ids) for cached in prefixes), max(map(len, suffixes))
        super().__init__(prefill.structure, range(first, first + count), output_count, recent)
        self._prefixes = prefixes  # referenced, so that other passes can reuse them
        prefix_caches = [prefix.cache for prefix in prefixes]
        self._cache = caches.share_cache(
            prefix_caches[0] if len(prefix_caches) == 1 else caches.stack_caches(prefix_caches)
        )
        self._is_croppable, self._can_broadcast = prefill.is_croppable, can_broadcast
        self.state_bytes = caches.get_state_bytes(self._cache)
        padded = [ids + ids[-1:] * (count - len(ids)) for ids in suffixes]
        # Stacked prefixes are left-padded.
        lengths, stop = np.array([[len(prefix.ids)] for prefix in prefixes]), self.tokens.stop
        padding = (
            {"attention_mask": np.arange(stop) >= first - lengths, "position_ids": lengths} if len(prefixes) > 1 else {}
        )
        self._embedded, self._calls = prefill.record_block_calls(padded, self._cache, stop, **padding)
        arguments = (argument for args, kwargs in self._calls for argument in (*args, *kwargs.values()))
        self._mappings = list({id(x): x for x in arguments if isinstance(x, Mapping)}.values())

    def run_batch(self, batch: Batch, observer: ActivationObserver, overrides: Handlers | None = None) -> Tensor:
        return self._run_blocks(
            batch, observer, self._create_activation_cache(batch.expand_all_rows(self._embedded)), overrides
        )

    def warm_cache(self, edits: Edits) -> None:
        self.get_activations(edits)

    def compute_outputs(
        self, base: Edits, variants: Sequence[Edits], observer: ActivationObserver | None = None
    ) -> Tensor:
        batch = self.create_batch(base, variants)
        if not self._mappings:  # keys shared between blocks would not grow with the batch
            batch.defer_rows()
        start = self._find_reusable_activations(base, tuple(chain.from_iterable(variants)))
        shortcuts = self._build_broadcast_hooks(batch, observer) if observer else self._build_last_mlp_hook(batch)
        return self._run_blocks(batch, observer or ActivationObserver(), start, shortcuts)

    def _build_broadcast_hooks(self, batch: Batch, observer: ActivationObserver) -> Handlers:
        """Return hooks that run row-invariant sublayers on the first row only.

        There are none if each row has its own recurrent state, keys or attention mask.
        """
        has_row_state = not self._is_croppable or self._mappings
        if not self._can_broadcast or has_row_state or batch.get_knockout_query() is not None:
            return {}
        points = (point for site, point in self.structure.points.items() if observer.is_row_invariant(site))
        on_first_row = partial(module_adapters.transform_input, lambda hidden: hidden[:1])
        return {point.module: on_first_row for point in points if point.source is point.module}

    def _build_last_mlp_hook(self, batch: Batch) -> Handlers | None:
        """Return a hook that runs the last block's MLP from the decision token on, or None.

        Nothing reads its output at earlier tokens.
        """
        neurons, points = (len(self._calls) - 1, Kind.NEURON), self.structure.points
        mlp = points.get((neurons[0], Kind.MLP))
        can_skip = self._can_broadcast and neurons in points and neurons not in batch.sites
        if not (batch.decision_index and can_skip and mlp and mlp.source is mlp.module):
            return None
        has_neurons = any(child is points[neurons].source for child in mlp.module.children())
        return {mlp.module: partial(_run_from_token, batch.decision_index)} if has_neurons else None

    def _compute_activations(self, edits: Edits) -> ActivationCache:
        activations = self._find_reusable_activations(edits, ())
        activations.outputs = self._run_blocks(self.create_batch(edits), activations, activations)
        return activations

    def _find_reusable_activations(self, base: Edits, added: Edits) -> ActivationCache:
        """Return the most lower layers of cached activations valid under `base` and `added`."""
        closest, layer = self._recent.find_closest(base, added)
        return closest.copy_below(layer) if closest else self._create_activation_cache(self._embedded)

    def _create_activation_cache(self, embedded: Tensor) -> ActivationCache:
        activations = ActivationCache(self.structure)
        activations.block_inputs, activations.mappings = ([embedded], list(map(copy.copy, self._mappings)))
        return activations

    def _run_blocks(
        self, batch: Batch, observer: ActivationObserver, start: ActivationCache, overrides: Handlers | None = None
    ) -> Tensor:
        hidden = start.block_inputs[-1]
        swaps = dict(zip(map(id, self._mappings), start.mappings, strict=True))
        handlers = hooks.build_handlers(batch, observer, overrides)
        recomputed = self._count_recomputed_blocks(batch, observer)
        with torch.set_grad_enabled(observer.differentiable), use_hooks(handlers):
            for layer in range(len(start.block_inputs) - 1, min(len(self._calls), observer.last_layer + 1)):
                call = partial(self._call_block, layer, swaps)
                call = partial(checkpointing.run_checkpointed, call, handlers) if layer < recomputed else call
                hidden = call(batch.expand_block_input(layer, hidden, self._can_broadcast))
                if observer is start:
                    start.block_inputs.append(hidden)
            return batch.select_outputs(hidden)

    def _call_block(self, layer: int, mappings: dict[int, Any], hidden: Tensor) -> Tensor:
        cache = caches.get_block_cache(self._cache, layer, len(hidden), self._prefixes[0].rows)
        # Families name and order these arguments differently, so they are matched by identity.
        swaps = {**mappings, id(self._cache): cache}
        args, kwargs = self._calls[layer]
        return self.structure.blocks[layer].forward(
            hidden,
            *[swaps.get(id(value), value) for value in args],
            **{name: swaps.get(id(value), value) for name, value in kwargs.items()},
        )


def _run_from_token(index: int, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` on the tokens from `index` on, and return zeros for the earlier ones."""
    if args or kwargs or hidden.ndim != 3:
        return forward(hidden, *args, **kwargs)
    return torch.nn.functional.pad(forward(hidden[:, index:]), (0, 0, index, 0))

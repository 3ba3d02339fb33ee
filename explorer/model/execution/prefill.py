"""Chunked prefill, which starts from the longest cached prefix."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explorer.core.units import Kind, Site
from explorer.model.execution import kv_cache as caches
from explorer.model.execution.prefix_cache import Prefix, PrefixCache, ResidualChunk
from explorer.model.interventions import hooks
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Plan, get_edits_before, get_sender_edits
from explorer.model.interventions.hook_dispatch import Handlers, use_hooks
from explorer.model.interventions.hooks import ActivationCapture
from explorer.model.structure.discovery import ModelStructure

CHUNK_SIZE = 512

BlockCall = tuple[tuple[Any, ...], dict[str, Any]]  # a block's arguments, after the residual stream

# Every block's input is cached up to this many bytes, and then every fourth block's.
_DENSE_BYTES = 2**26
_CHECKPOINT_INTERVAL = 4


class PrefillRunner:
    def __init__(self, structure: ModelStructure) -> None:
        self.structure = structure
        cache = caches.create_cache(structure.config)
        self.is_croppable = caches.is_croppable(cache)
        self.prefixes = PrefixCache(self.is_croppable)
        # A block can be skipped if its only state is its own keys and values.
        self.can_skip_blocks = self.is_croppable and len(cache.layers) == len(structure.blocks)

    def clear_caches(self) -> None:
        self.prefixes.clear_entries()

    def compute_prefix(self, plan: Plan, count: int) -> Prefix:
        """Return the computed prefix of the first `count` tokens of `plan`."""
        computed, target = self._match_prefix(plan, count, count)
        while len(computed.ids) < count:
            computed, _ = self._extend_prefix(computed, target, len(plan.ids))
        self.prefixes.add_weak(computed)
        return computed

    def compute_residuals(self, plan: Plan, first: int, retain: bool = True) -> Iterator[Tensor]:
        """Yield the last block's output from position `first` on, in chunks."""
        computed, target = self._match_prefix(plan, len(plan.ids), first)
        while (start := len(computed.ids)) < len(plan.ids):
            computed, output = self._extend_prefix(computed, target, len(plan.ids), retain)
            if len(computed.ids) > first:
                yield output[max(0, first - start) :]

    def compute_site_values(self, plan: Plan, sites: Collection[Site], first: int) -> Iterator[dict[Site, Tensor]]:
        """Yield the tensors of `sites` before their own edits, from `first` on, in chunks.

        Blocks above the highest site are skipped.
        """
        layers = [max(0, layer) for layer, _ in sites]
        skipped: Handlers = dict.fromkeys(self.structure.blocks[max(layers) + 1 :], _pass_through)
        prefix = self.compute_prefix(plan, first)
        computed, target = self._match_prefix(plan, len(plan.ids), len(prefix.ids))
        start, length = len(computed.ids), len(plan.ids)
        while start < length:
            capture = ActivationCapture(unedited=sites)
            start = self._run_chunk(computed.cache, target, start, length, capture, min(layers), skipped)
            yield capture.unedited

    def run_decoder(
        self, rows: Sequence[Any], cache: caches.Cache, handlers: Handlers, length: int, **inputs: np.ndarray
    ) -> None:
        """Run the decoder on part of a sequence whose total length is `length`.

        `inputs` are further arguments of the decoder, such as `attention_mask`.
        """
        device = self.structure.device
        if self._uses_long_rope(length):
            rotary = self.structure.decoder.get_submodule("rotary_emb")
            handlers = {**handlers, rotary: partial(_compute_rope_for_length, length)}
        inputs["input_ids"] = np.array(rows)
        tensors = {name: torch.as_tensor(x, device=device) for name, x in inputs.items()}
        with torch.no_grad(), use_hooks(handlers):
            self.structure.decoder(cache=cache, use_cache=True, **tensors)

    def record_block_calls(
        self, rows: Sequence[Any], cache: caches.Cache, length: int, **inputs: np.ndarray
    ) -> tuple[Tensor, list[BlockCall]]:
        """Return the first block's input and each block's arguments, as in `run_decoder`, but run no block."""
        streams, calls = [], []

        def record_call(_: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            streams.append(hidden)
            calls.append((args, kwargs))
            return hidden

        self.run_decoder(rows, cache, dict.fromkeys(self.structure.blocks, record_call), length, **inputs)
        return streams[-1], calls

    def _list_retained_layers(self, token_count: int) -> range:
        """Return the layers whose input is cached for a chunk that ends after `token_count` tokens."""
        blocks = len(self.structure.blocks)
        step = 1 if token_count * blocks * self.structure.width * 4 <= _DENSE_BYTES else _CHECKPOINT_INTERVAL
        return range(step, blocks * self.can_skip_blocks, step)

    def _create_target(self, plan: Plan, count: int) -> Prefix:
        ids, edits = np.asarray(plan.ids[:count], dtype=np.int64), get_edits_before(plan.edits, count)
        return Prefix(ids, edits, self._uses_long_rope(len(plan.ids)), Batch(self.structure, range(0), edits).size)

    def _uses_long_rope(self, length: int) -> bool:
        return self.structure.rope_switch is not None and length > self.structure.rope_switch

    def _match_prefix(self, plan: Plan, count: int, max_reused: int) -> tuple[Prefix, Prefix]:
        """Return the cached part of the first `count` tokens, and the full target prefix."""
        target = self._create_target(plan, count)
        ids, edits, rows = target.ids, target.edits, target.rows
        best, cached_count = self.prefixes.find_longest(target, max_reused)
        if best is None:
            return replace(target, ids=ids[:0], cache=caches.create_cache(self.structure.config)), target
        cache = caches.crop_cache(best.cache, cached_count)
        # No path has begun, so all rows are equal.
        if get_sender_edits(best.edits) != get_sender_edits(edits):
            cache = caches.repeat_first_row(cache, rows)
        chunks = best.slice_chunks(0, cached_count)
        return replace(target, ids=ids[:cached_count], cache=cache, chunks=chunks), target

    def _extend_prefix(
        self, computed: Prefix, target: Prefix, length: int, retain: bool = True
    ) -> tuple[Prefix, Tensor]:
        """Return `computed` extended by one chunk, and the last block's output for the chunk."""
        blocks, start = len(self.structure.blocks), len(computed.ids)
        layers = self._list_retained_layers(min(start + CHUNK_SIZE, length)) if retain else range(0)
        capture = ActivationCapture(edited=[(layer - 1, Kind.RESID) for layer in (*layers, blocks)])
        cache = caches.crop_cache(computed.cache, start)
        stop = self._run_chunk(cache, target, start, length, capture, blocks - 1)
        inputs = ((layer, capture.edited.get((layer - 1, Kind.RESID))) for layer in layers)
        chunk = ResidualChunk(start, stop, {layer: x for layer, x in inputs if x is not None})
        chunks = (*computed.chunks, chunk)
        extended = replace(target, ids=target.ids[:stop], cache=cache, chunks=chunks)
        if retain:
            self.prefixes.add_recent(extended)
        return extended, capture.edited[blocks - 1, Kind.RESID]

    def _run_chunk(
        self,
        cache: caches.Cache,
        target: Prefix,
        start: int,
        length: int,
        capture: ActivationCapture,
        required_layer: int,
        skipped: Handlers | None = None,
    ) -> int:
        """Extend `cache` in place by one chunk, and return the chunk's stop position.

        At least the blocks from `required_layer` up are run.
        """
        stop = min(start + CHUNK_SIZE, len(target.ids))
        lower = self.can_skip_blocks and self.prefixes.find_cached_layers(target, start, stop, required_layer)
        stop = lower.stop if lower else stop
        handlers = hooks.build_handlers(Batch(self.structure, range(start, stop), target.edits), capture)
        handlers |= skipped or {}
        if lower:
            block_input = lower.block_inputs[lower.layer][None]
            capture.edited |= {(layer - 1, Kind.RESID): x for layer, x in lower.block_inputs.items()}
            handlers |= dict.fromkeys(self.structure.blocks[: lower.layer], lambda *_, **__: block_input)
        self.run_decoder([target.ids[start:stop]] * target.rows, cache, handlers, length)
        if lower:
            cache.layers[: lower.layer] = lower.cache.layers[: lower.layer]
        return stop


def _pass_through(_: Any, hidden: Tensor, *__: Any, **___: Any) -> Tensor:
    return hidden


def _compute_rope_for_length(length: int, forward: Any, hidden: Tensor, position_ids: Tensor) -> Any:
    padded = torch.nn.functional.pad(position_ids, (0, 1), value=length - 1)
    return tuple(part[:, :-1] for part in forward(hidden, padded))

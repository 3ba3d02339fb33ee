"""A cache of recently computed token prefixes, for reuse by later forward passes."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from explorer.model.execution import kv_cache as caches
from explorer.model.interventions.edits import Edits, diff_edits, get_sender_edits

MAX_DRAFT_TOKENS = 7  # per forward pass

_MAX_PREFIXES = 10  # more than are stacked at once
_MAX_CACHE_BYTES = 2**29


class ResidualChunk(NamedTuple):
    """The input residuals of some layers from `start` to `stop`, each tokens × width."""

    start: int
    stop: int
    block_inputs: dict[int, Tensor]


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: np.ndarray
    edits: Edits
    long_rope: bool
    rows: int = 1  # of the cache: the main row, and a path row per receiver
    cache: caches.Cache = None
    chunks: tuple[ResidualChunk, ...] = ()

    def count_common_tokens(self, other: "Prefix") -> int:
        length = min(len(self.ids), len(other.ids)) * (self.long_rope == other.long_rope)
        differs = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differs[0]) if len(differs) else length

    def count_reusable_tokens(self, other: "Prefix") -> int:
        """Return the number of leading tokens that have the same activations in `other`."""
        starts = (edit.start for edit in diff_edits(self.edits, other.edits))
        return min([self.count_common_tokens(other), *starts])

    def slice_chunks(self, start: int, stop: int) -> tuple[ResidualChunk, ...]:
        inside = (chunk for chunk in self.chunks if chunk.start < stop and chunk.stop > start)
        return tuple(_slice_chunk(chunk, max(start, chunk.start), min(stop, chunk.stop)) for chunk in inside)

    def get_size_bytes(self) -> int:
        tokens = (len(chunk.block_inputs) * (chunk.stop - chunk.start) for chunk in self.chunks)
        tensors = (x for chunk in self.chunks for x in chunk.block_inputs.values())
        residual_bytes = next((x[0].nbytes for x in tensors), 0)
        return caches.get_cache_bytes(self.cache) + sum(tokens) * residual_bytes


class CachedLayers(NamedTuple):
    """The layers below `layer`, already computed for the tokens up to `stop`."""

    layer: int
    stop: int
    cache: caches.Cache
    block_inputs: dict[int, Tensor]


class PrefixCache:
    def __init__(self, croppable: bool) -> None:
        self._croppable = croppable
        self._recent: list[Prefix] = []
        self._referenced: WeakValueDictionary[int, Prefix] = WeakValueDictionary()

    def clear_entries(self) -> None:
        self._recent = []
        self._referenced.clear()

    def find_longest(self, target: Prefix, max_length: int) -> tuple[Prefix | None, int]:
        """Return the best cached prefix for `target`, and its number of reusable tokens."""
        best, best_length = None, 0
        for prefix in list(self._referenced.values()):
            usable = min(max_length, prefix.count_reusable_tokens(target))
            if usable > best_length and (self._croppable or usable == len(prefix.ids)):
                best, best_length = prefix, usable
        self._mark_used(best)
        return best, best_length

    def find_cached_layers(self, target: Prefix, start: int, stop: int, max_layer: int) -> CachedLayers | None:
        """Return lower layers from a prefix whose differing edits do not affect them, or None."""
        options = []
        for prefix in list(self._referenced.values()):
            end = min(stop, prefix.count_common_tokens(target))
            if end < min(stop, start + MAX_DRAFT_TOKENS) or get_sender_edits(prefix.edits + target.edits):
                continue
            changed = (diff for diff in diff_edits(prefix.edits, target.edits) if diff.start < end)
            limit = min([max_layer, *(edit.unit.layer for edit in changed)])
            parts = prefix.slice_chunks(start, end)
            if limit > 0 and sum(part.stop - part.start for part in parts) == end - start:
                layers = [layer for layer in range(1, limit + 1) if all(layer in p.block_inputs for p in parts)]
                options += [(layers[-1] * (end - start), end, layers, parts, prefix)] if layers else []
        if not options:
            return None
        _, end, layers, parts, prefix = max(options, key=lambda option: option[0])
        self._mark_used(prefix)
        inputs = {layer: _concatenate_parts([part.block_inputs[layer] for part in parts]) for layer in layers}
        return CachedLayers(layers[-1], end, caches.crop_cache(prefix.cache, end), inputs)

    def add_weak(self, prefix: Prefix) -> None:
        """Make `prefix` reusable for as long as another object references it."""
        self._referenced[id(prefix)] = prefix

    def add_recent(self, new: Prefix) -> None:
        """Retain `new` and a few recent prefixes.

        A prefix that `new` contains, apart from rejected draft tokens, is evicted.
        """
        self.add_weak(new)
        others = [
            old
            for old in self._recent
            if old.edits != new.edits or len(old.ids) - old.count_reusable_tokens(new) > MAX_DRAFT_TOKENS
        ]
        self._recent, size = [new], 0
        for old in others[: _MAX_PREFIXES - 1]:
            size += old.get_size_bytes()
            if len(self._recent) < 2 or size < _MAX_CACHE_BYTES:
                self._recent.append(old)

    def _mark_used(self, used: Prefix | None) -> None:
        self._recent.sort(key=lambda prefix: prefix is not used)


def _slice_chunk(chunk: ResidualChunk, start: int, stop: int) -> ResidualChunk:
    if (start, stop) == chunk[:2]:
        return chunk
    tokens = slice(start - chunk.start, stop - chunk.start)
    return ResidualChunk(start, stop, {layer: x[tokens] for layer, x in chunk.block_inputs.items()})


def _concatenate_parts(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

"""Key-value caches that can be shared.

Attention layers keep every position (masks enforce sliding windows) and never write in place, so
a copy or a crop is a view. Recurrent layers do write in place: they are cloned, and cannot be
cropped.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, DynamicLayer, cache_utils

from explorer.model.interventions.edits import UNBOUNDED
from explorer.model.kernels.attention import attach_prefix

Cache = Any


def create_cache(config: Any) -> Cache:
    cache = DynamicCache(config=config)
    cache.layers = [
        DynamicLayer() if type(layer) is cache_utils.DynamicSlidingWindowLayer else layer for layer in cache.layers
    ]
    return cache


def is_croppable(cache: Cache) -> bool:
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def get_cache_bytes(cache: Cache) -> int:
    keys = (getattr(layer, "keys", None) for layer in cache.layers)
    return sum(2 * key.nbytes for key in keys if key is not None)


def get_state_bytes(cache: Cache) -> int:
    """Return the size of the largest recurrent state, which each batch row must copy."""
    layers = (getattr(layer, "recurrent_states", {}) for layer in cache.layers)
    states = (state for layer in layers for state in layer.values() if state is not None)
    return max((state.nbytes for state in states), default=0)


def crop_cache(cache: Cache, length: int) -> Cache:
    """Return an independent cache of the first `length` tokens."""
    result = copy.copy(cache)
    result.layers = []
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.is_initialized:
            layer = copy.copy(layer)
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
        else:
            layer = copy.deepcopy(layer)
        result.layers.append(layer)
    return result


def create_placeholder(cache: Cache, length: int) -> Cache:
    """Return a cache like the croppable `cache` that holds no data, and reports `length` tokens."""
    result, layer = copy.copy(cache), DynamicLayer()
    layer.keys = layer.values = torch.empty(1).expand(1, 1, length, 1)
    layer.is_initialized = True
    result.layers = [layer] * len(cache.layers)
    return result


def repeat_first_row(cache: Cache, rows: int) -> Cache:
    """Return an independent cache with the first row of `cache` repeated `rows` times."""
    result = crop_cache(cache, UNBOUNDED)
    for layer in result.layers:
        layer.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return result


def stack_caches(caches: Sequence[Cache]) -> Cache:
    """Return a cache with one left-padded row for each of the croppable `caches`."""

    def pad_and_concatenate(tensors: list[Tensor]) -> Tensor:
        longest = max(tensor.shape[2] for tensor in tensors)
        return torch.cat([functional.pad(t, (0, 0, longest - t.shape[2], 0)) for t in tensors])

    result = copy.copy(caches[0])
    result.layers = list(map(copy.copy, result.layers))
    for index, layer in enumerate(result.layers):
        layer.keys = pad_and_concatenate([cache.layers[index].keys for cache in caches])
        layer.values = pad_and_concatenate([cache.layers[index].values for cache in caches])
    return result


class _SharedLayer(DynamicLayer):  # type: ignore[misc]
    """A read-only cache layer, which any number of runs and rows can share."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:  # a runner from the first token has an empty prefix
            return attach_prefix(key, key[:1, :, :0].detach(), value[:1, :, :0].detach()), value
        return attach_prefix(key, self.keys, self.values), value


def share_cache(cache: Cache) -> Cache:
    """Return a view of `cache` with read-only attention layers, for incremental execution."""
    result = copy.copy(cache)
    result.layers = list(cache.layers)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            result.layers[index] = _SharedLayer()
            vars(result.layers[index]).update(vars(layer))
    return result


def get_block_cache(cache: Cache, index: int, rows: int, prefix_rows: int) -> Cache:
    """Return the shared `cache`, with a private state per row if block `index` has state."""
    if index >= len(cache.layers) or type(cache.layers[index]) is _SharedLayer:
        return cache
    result = copy.copy(cache)
    result.layers = list(cache.layers)
    layer = result.layers[index] = copy.deepcopy(cache.layers[index])
    layer.reorder_cache(torch.arange(rows) % prefix_rows)
    # The new state is never read, and writing it in place would break the backward pass.
    layer.update_recurrent_state = lambda state, *_, **__: state
    return result

"""Blockwise CPU attention over many tokens, using this package's matrix products.

With oneDNN, this is twice as fast as torch's kernel, and can be preempted.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.model.kernels.linear import HAS_ONEDNN, compute_product

MaskFunction = Callable[[slice], Tensor]  # for some queries, (rows × 1 ×) queries × tokens

_MIN_SCORE_COUNT = 2**18  # of one key's heads; fewer are not worth a call each
_BLOCK_SCORES = 2**21  # these stay in the cache
_QUERY_BLOCK_LIMITS = (32, 256)  # the least and the most in a block


def is_applicable(query: Tensor, key: Tensor) -> bool:
    scores = query.shape[1] // key.shape[1] * query.shape[2] * key.shape[2]
    return HAS_ONEDNN and query.is_cpu and scores >= _MIN_SCORE_COUNT


def compute_attention(query: Tensor, key: Tensor, value: Tensor, get_mask: MaskFunction) -> Tensor:
    """Return the attention output. All tensors are rows × heads × tokens × features.

    `query` must already be scaled.
    """
    grouped = query.unflatten(1, (key.shape[1], -1))
    return _Attention.apply(grouped, key.contiguous(), value.contiguous(), get_mask).flatten(1, 2)


class _QueryBlock(NamedTuple):
    """A block of queries of the heads that share a key head, and the tokens they attend to."""

    queries: tuple[int, int, slice, slice]
    tokens: tuple[int, int, slice]
    masked: Tensor  # queries × the last of those tokens; all may read the others

    def compute_weights(self, query: Tensor, key: Tensor) -> Tensor:
        scores = compute_product(query[self.queries], key[self.tokens])
        scores[..., scores.shape[-1] - self.masked.shape[1] :].masked_fill_(self.masked, -torch.inf)
        return torch.softmax(scores, -1, out=scores)


def _iter_blocks(query: Tensor, key: Tensor, get_mask: MaskFunction) -> Iterator[_QueryBlock]:
    rows, keys, heads, queries, _ = query.shape
    size = int(np.clip(_BLOCK_SCORES // heads // key.shape[2], *_QUERY_BLOCK_LIMITS))
    for start in range(0, queries, size):
        query_slice = slice(start, start + size)
        masks = get_mask(query_slice).numpy()
        for row in range(rows):
            mask = masks if masks.ndim == 2 else masks[row % len(masks), 0]
            first, last = np.flatnonzero(mask.any(0))[[0, -1]].tolist()
            visible = mask[:, first : last + 1]
            masked = torch.from_numpy(~visible[:, int(visible.all(0).argmin()) :])
            for key_head in range(keys):
                yield _QueryBlock(
                    (row, key_head, slice(None), query_slice), (row, key_head, slice(first, last + 1)), masked
                )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, allowed: MaskFunction) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for block in _iter_blocks(query, key, allowed):
            output[block.queries] = compute_product(block.compute_weights(query, key), value[block.tokens].t())
        context.save_for_backward(query, key, value, output)
        context.allowed = allowed
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = context.saved_tensors
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        means = (gradient * output).sum(-1, keepdim=True)
        for block in _iter_blocks(query, key, context.allowed):
            weights, grad_output = block.compute_weights(query, key), gradient[block.queries]
            grad_scores = compute_product(grad_output, value[block.tokens]).sub_(means[block.queries]).mul_(weights)
            grad_query[block.queries] = compute_product(grad_scores, key[block.tokens].t())
            grad_key[block.tokens] += _sum_per_token(grad_scores, query[block.queries])
            grad_value[block.tokens] += _sum_per_token(weights, grad_output)
        return grad_query, grad_key, grad_value, None


def _sum_per_token(scores: Tensor, vectors: Tensor) -> Tensor:
    """Return tokens × features, summed over heads and queries, without copying `scores`."""
    return compute_product(vectors.flatten(0, 1).t(), scores.flatten(0, 1).t()).t()

"""An attention function, registered with transformers so that any model's blocks call it.

In incremental execution the cached prefix is attached to the key tensor, and all variants in the
batch read that single copy. Long queries never allocate a tokens × tokens matrix. One query token
can be the *focus*: its attention weights are reported, and its attention edges can be knocked out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from explorer.errors import UserError
from explorer.model.kernels import long_attention
from explorer.model.kernels.key_centering import get_key_offset
from explorer.model.kernels.linear import apply_linear

IMPLEMENTATION_NAME = "decision_explorer"

_PREFIX_ATTRIBUTE = "shared_prefix"
_QUERY_BLOCK_SIZE = 256
# Tokens; for more, a copy of the prefix for each row costs less than all their scores.
_MAX_SHARED_PREFIX_QUERIES = 32
# Multiplications, above which `apply_linear` beats a batched product.
_PER_HEAD_KERNEL_THRESHOLD = 2**22
_MASKED_SCORE_THRESHOLD = -1e8  # any score below this comes from a mask


class AttentionFocus(NamedTuple):
    layer: int
    heads: int
    query: int  # among the tokens of this call
    blocked: Tensor | None  # this and the weights are rows × heads × tokens
    on_weights: Callable[[Tensor], None] | None

    def mask_scores(self, scores: Tensor) -> Tensor:
        if self.blocked is None:
            return scores
        scores = scores.masked_fill(self.blocked.to(scores.device), -torch.inf)
        if (scores.amax(-1) < _MASKED_SCORE_THRESHOLD).any():
            raise UserError(
                f"That blocks every token that a head of layer {self.layer} can read, which leaves "
                "it nothing to attend to. Block fewer tokens, or switch the head itself off."
            )
        return scores


class _NoFocus(nn.Module):
    def forward(self, _: nn.Module) -> AttentionFocus | None:
        return None


class _AttentionKernel(nn.Module):
    def forward(self, *args: Any, **options: Any) -> tuple[Tensor, None]:
        return _compute_attention(*args, **options)


FOCUS = _NoFocus()  # hooked like any module, to give each attention module its focus
KERNEL = _AttentionKernel()  # hooked to trace the call


class _ScoreConfig(NamedTuple):
    scaling: float
    softcap: float | None
    sinks: Tensor | None

    @property
    def is_ordinary(self) -> bool:
        return self.softcap is None and self.sinks is None

    def compute_weights(self, scores: Tensor, mask: Tensor | None, focus: AttentionFocus | None = None) -> Tensor:
        """Return the attention weights, rows × heads × queries × tokens."""
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        if focus and focus.blocked is not None:
            scores = focus.mask_scores(scores[:, :, 0])[:, :, None]
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
    # Without a mask function of the same name, sliding windows are silently ignored.
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])


def attach_prefix(key: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attach the prefix's `keys` and `values` to `key` as an attribute, and return `key`.

    The prefix then also reaches layers that reuse this layer's keys.
    """
    setattr(key, _PREFIX_ATTRIBUTE, (keys, values))
    return key


def get_score_config(
    query: Tensor, scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **_: Any
) -> _ScoreConfig:
    return _ScoreConfig(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux)


def _dispatch_attention(*args: Any, **options: Any) -> tuple[Tensor, None]:
    return KERNEL.forward(*args, **options)


def _compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    scoring = get_score_config(query, **options)
    prefix, focus, mask = (getattr(key, _PREFIX_ATTRIBUTE, None), FOCUS.forward(module), attention_mask)
    rows, _heads, tokens, _width = query.shape
    # A soft cap or a sink makes the weights depend on the absolute scores.
    offset = get_key_offset(module, query, key, scoring.scaling) if scoring.is_ordinary else None
    if offset is not None:
        key, prefix = key - offset, prefix and (prefix[0] - offset, prefix[1])
    if tokens == 1:
        return _attend_few_queries(query, key, value, prefix, mask, scoring, focus), None
    if prefix is not None and tokens > _MAX_SHARED_PREFIX_QUERIES:
        pairs = zip(prefix, (key, value), strict=True)
        key, value = (torch.cat([_tile_rows(old, rows), _tile_rows(new, rows)], 2) for old, new in pairs)
        prefix = None
    if prefix is None:
        output = _attend_many_queries(query, key, value, mask, scoring)
    else:
        output = _attend_few_queries(query, key, value, prefix, _get_mask(mask, query), scoring)
    if focus:
        focus_slice = slice(focus.query, focus.query + 1)
        focus_output = _attend_few_queries(
            query[:, :, focus_slice], key, value, prefix, _get_mask(mask, query, focus_slice), scoring, focus
        )
        output = torch.cat([output[:, : focus_slice.start], focus_output, output[:, focus_slice.stop :]], dim=1)
    return output, None


def _get_mask(mask: Tensor | None, query: Tensor, queries: slice = slice(None)) -> Tensor:
    """Return the rows `queries` of `mask`, or of a causal mask if `mask` is None.

    transformers passes no mask if there are no earlier tokens and no sliding window.
    """
    if mask is not None:
        return mask[..., queries, :]
    positions = torch.arange(query.shape[2], device=query.device)
    return positions <= positions[queries, None]


def _tile_rows(values: Tensor, rows: int) -> Tensor:
    return values.expand(rows // len(values), *values.shape).flatten(0, 1)


def _attend_many_queries(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: _ScoreConfig
) -> Tensor:
    is_ordinary = scoring.is_ordinary
    if is_ordinary and long_attention.is_applicable(query, key):
        shape = query.new_empty(0, 0, query.shape[2])  # the query itself would outlive its block
        allowed = partial(_get_mask, mask, shape)
        output = long_attention.compute_attention(query * scoring.scaling, key, value, allowed)
        return output.transpose(1, 2).contiguous()
    if not (is_ordinary and query.is_cpu):  # a GPU's memory-efficient kernel needs a key per head
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if is_ordinary:
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scaling, enable_gqa=query.is_cpu
        )
        return output.transpose(1, 2).contiguous()
    masks = _get_mask(mask, query).split(_QUERY_BLOCK_SIZE, -2)
    blocks = zip((query * scoring.scaling).split(_QUERY_BLOCK_SIZE, 2), masks, strict=True)
    outputs = [scoring.compute_weights(query_block @ key.mT, block_mask) @ value for query_block, block_mask in blocks]
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous()


def _attend_few_queries(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prefix: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
    scoring: _ScoreConfig,
    focus: AttentionFocus | None = None,
) -> Tensor:
    rows, heads, queries, width = query.shape
    # With a single key, an elementwise product is faster than a matrix product.
    key_count, is_single_key = key.shape[2], key.shape[2] == 1
    query = (query * scoring.scaling).reshape(rows, key.shape[1], -1, width)
    scores = (query * key).sum(-1, keepdim=True) if is_single_key else query @ key.mT
    if prefix is not None:
        scores = torch.cat([_multiply_shared(query, prefix[0].mT), scores], dim=-1)
    weights = scoring.compute_weights(scores.view(rows, heads, queries, -1), mask, focus)
    if focus and focus.on_weights:
        weights = weights[:, :, 0]
        focus.on_weights(weights)
    weights = weights.reshape(scores.shape)
    output = weights[..., -1:] * value if is_single_key else weights[..., -key_count:] @ value
    if prefix is not None:
        output += _multiply_shared(weights[..., :-key_count], prefix[1])
    return output.view(rows, heads, queries, -1).transpose(1, 2).contiguous()


def _multiply_shared(rows: Tensor, shared: Tensor) -> Tensor:
    """Return `rows @ shared` without copying `shared`, cycling over its batch dimension."""
    batch, heads, group, inner = rows.shape
    repeats, matrices = batch // len(shared), shared.flatten(0, 1)
    stacked = rows.reshape(repeats, len(matrices), group, inner).transpose(0, 1).flatten(1, 2)
    if shared.is_cpu and stacked[0].numel() * shared.shape[-1] > _PER_HEAD_KERNEL_THRESHOLD:
        pairs = zip(stacked, matrices, strict=True)
        result = torch.stack([apply_linear(matrix.mT, None, x) for x, matrix in pairs])
    else:
        result = torch.bmm(stacked, matrices)
    return result.unflatten(1, (repeats, group)).transpose(0, 1).unflatten(1, (-1, heads)).flatten(0, 1)

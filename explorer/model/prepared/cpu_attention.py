"""The ATTEND instruction on a CPU."""

import math
from typing import Any

import numpy as np

from explorer.model.kernels.tiles import FLOAT32, LANES, ROWS, WEIGHT_ROWS, accumulate_tile_sums, compute_tile_dots
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.cpu_addressing import as_bytes, as_floats, get_address, get_operand, jit


@jit
def attend_group(context: np.ndarray, instruction: np.ndarray, token: int, token_count: int, key_head: int) -> None:
    """Run the heads that share `key_head`, for one token."""
    _, _, heads, key_heads, width = instruction[isa.HEADER]
    size, length = heads // key_heads, context[isa.SCALARS, isa.POSITION] + token_count
    queries = get_operand(context, instruction, isa.SOURCE, token) + 4 * key_head * size * width
    outputs = get_operand(context, instruction, isa.OUTPUT, token) + 4 * key_head * size * width
    weights = get_address(context, isa.WEIGHTS, token, key_head * size * length)
    _multiply_cache(context, isa.KEYS, isa.PREFIX_KEYS, key_head, queries, weights, size, width, length)
    for head in range(size):
        _apply_softmax(context, token, as_floats(weights + 4 * head * length), length)
    output = as_floats(outputs)
    for k in range(size * width):
        output[k] = 0
    _multiply_cache(context, isa.VALUES, isa.PREFIX_VALUES, key_head, outputs, weights, size, width, length)


@jit
def _multiply_cache(
    context: np.ndarray,
    space: int,
    prefix_space: int,
    key_head: int,
    vectors: int,
    scalars: int,
    size: int,
    width: int,
    length: int,
) -> None:
    """Set `scalars` to `vectors` · keys, or add `scalars` × values to `vectors`. Both have `size` rows."""
    prefix_length, stride = context[isa.SCALARS, isa.PREFIX_LENGTH], context[isa.TOKEN_STRIDES, prefix_space]
    prefix = get_address(context, prefix_space, 0, key_head * context[isa.HEAD_STRIDES, prefix_space])
    tiled_length = prefix_length if stride == width and width % LANES == 0 else 0
    for position in range(0, tiled_length, WEIGHT_ROWS):
        for row in range(0, size, ROWS):
            vector, tile = vectors + 4 * row * width, prefix + 4 * position * width
            cell, count = scalars + 4 * (row * length + position), tiled_length - position
            if space == isa.KEYS:
                compute_tile_dots(FLOAT32, vector, tile, cell, width, length, size - row, count)
            else:
                accumulate_tile_sums(FLOAT32, vector, tile, cell, width, length, size - row, count)
    for position in range(tiled_length, length):
        recent = get_address(context, space, position - context[isa.SCALARS, isa.POSITION], key_head * width)
        cached = as_floats(prefix + 4 * position * stride if position < prefix_length else recent)
        for row in range(size):
            _multiply_row(
                space, as_floats(vectors + 4 * row * width), cached, scalars + 4 * (row * length + position), width
            )


@jit
def _multiply_row(space: int, vector: Any, cached: Any, cell: int, width: int) -> None:
    scalar = as_floats(cell)
    if space == isa.KEYS:
        score = np.float32(0)
        for k in range(width):
            score += vector[k] * cached[k]
        scalar[0] = score
    else:
        weight = scalar[0]
        for k in range(width):
            vector[k] += weight * cached[k]


@jit
def _apply_softmax(context: np.ndarray, token: int, scores: Any, length: int) -> None:
    mask, last = context[isa.ADDRESSES, isa.MASK], context[isa.SCALARS, isa.POSITION] + token
    allowed = as_bytes(mask + token * context[isa.TOKEN_STRIDES, isa.MASK])
    largest, total = np.float32(-np.inf), 0.0
    for position in range(length):
        if position > last or (mask != 0 and allowed[position] == 0):
            scores[position] = -np.inf
        largest = max(largest, scores[position])
    for position in range(length):
        scores[position] = math.exp(scores[position] - largest)
        total += scores[position]
    scale = np.float32(1 / total)
    for position in range(length):
        scores[position] *= scale

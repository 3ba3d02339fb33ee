"""The interpreter's Triton kernels. They read every address and length from a block's context.

A CUDA graph of their launches therefore serves any prompt, position and edit.
"""

import triton
import triton.language as tl

from explorer.model.prepared import instructions as isa

# A kernel can read only constexpr globals.
_MEAN, _RECIPROCAL, _RSQRT, _SIGMOID, _TANH, _ERF, _RELU = map(
    tl.constexpr, (isa.MEAN, isa.RECIPROCAL, isa.RSQRT, isa.SIGMOID, isa.TANH, isa.ERF, isa.RELU)
)
_KEYS, _VALUES, _PREFIX_KEYS, _PREFIX_VALUES, _MASK, _WEIGHTS = map(
    tl.constexpr, (isa.KEYS, isa.VALUES, isa.PREFIX_KEYS, isa.PREFIX_VALUES, isa.MASK, isa.WEIGHTS)
)
_OUTPUT, _SOURCE, _FACTOR, _ADDEND, _INSTRUCTION_SIZE = (
    tl.constexpr(row * isa.FIELD_COUNT)
    for row in (isa.OUTPUT, isa.SOURCE, isa.FACTOR, isa.ADDEND, isa.INSTRUCTION_ROWS)
)
_TOKEN_STRIDES, _HEAD_STRIDES, _SCALARS = (
    tl.constexpr(row * isa.SPACE_COUNT) for row in (isa.TOKEN_STRIDES, isa.HEAD_STRIDES, isa.SCALARS)
)
_PREFIX_LENGTH, _POSITION = map(tl.constexpr, (isa.PREFIX_LENGTH, isa.POSITION))
_LOWEST = tl.constexpr(-1e30)  # a finite start for a running maximum


@triton.jit
def _get_space(context: tl.tensor, space: tl.tensor, token: tl.tensor) -> tl.tensor:
    base = tl.load(context + space).to(tl.pointer_type(tl.float32))
    return base + token * tl.load(context + _TOKEN_STRIDES + space)


@triton.jit
def _get_operand(context: tl.tensor, operand: tl.tensor, token: tl.tensor) -> tl.tensor:
    return _get_space(context, tl.load(operand), token) + tl.load(operand + 1)


@triton.jit
def _get_elements(
    context: tl.tensor, operand: tl.tensor, token: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor
) -> tl.tensor:
    offsets = i * tl.load(operand + 2).to(tl.int32) + j * tl.load(operand + 3).to(tl.int32)
    return _get_operand(context, operand, token) + offsets + k * tl.load(operand + 4).to(tl.int32)


@triton.jit
def _apply_function(function: tl.tensor, x: tl.tensor) -> tl.tensor:
    if function == _SIGMOID:
        x = tl.sigmoid(x)
    elif function == _RSQRT:
        x = 1 / tl.sqrt_rn(x)
    elif function == _TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    elif function == _ERF:
        x = tl.erf(x)
    elif function == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif function == _RECIPROCAL:
        x = 1 / x
    return x


@triton.jit(do_not_specialize=["count"])
def run_elementwise(instructions: tl.tensor, context: tl.tensor, count: tl.tensor, size: tl.constexpr) -> None:
    """Run `count` MAP and MEAN instructions, `size` elements at a time. The grid is the tokens."""
    token = tl.program_id(0)
    for index in range(count):
        instruction = instructions + index * _INSTRUCTION_SIZE
        middle_count, inner_count = tl.load(instruction + 3).to(tl.int32), tl.load(instruction + 4).to(tl.int32)
        row_count = tl.load(instruction + 2).to(tl.int32) * middle_count
        if tl.load(instruction) == _MEAN:
            if row_count == 1:
                _run_mean(instruction, context, token, row_count, middle_count, inner_count, 1, size)
            else:
                _run_mean(instruction, context, token, row_count, middle_count, inner_count, 32, size // 32)
        else:
            _run_map(instruction, context, token, row_count, middle_count, inner_count, size)
        tl.debug_barrier()


@triton.jit
def _run_map(
    instruction: tl.tensor,
    context: tl.tensor,
    token: tl.tensor,
    row_count: tl.tensor,
    middle_count: tl.tensor,
    inner_count: tl.tensor,
    size: tl.constexpr,
) -> None:
    for start in range(0, row_count * inner_count, size):
        index = start + tl.arange(0, size)
        row, k, is_valid = index // inner_count, index % inner_count, index < row_count * inner_count
        i, j = row // middle_count, row % middle_count
        x = tl.load(_get_elements(context, instruction + _SOURCE, token, i, j, k), is_valid, 1.0)
        factor = tl.load(_get_elements(context, instruction + _FACTOR, token, i, j, k), is_valid, 1.0)
        addend = tl.load(_get_elements(context, instruction + _ADDEND, token, i, j, k), is_valid, 1.0)
        result = _apply_function(tl.load(instruction + 1), x) * factor + addend
        tl.store(_get_elements(context, instruction + _OUTPUT, token, i, j, k), result, is_valid)


@triton.jit
def _run_mean(
    instruction: tl.tensor,
    context: tl.tensor,
    token: tl.tensor,
    row_count: tl.tensor,
    middle_count: tl.tensor,
    inner_count: tl.tensor,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    for first_row in range(0, row_count, tile_rows):
        row = first_row + tl.arange(0, tile_rows)[:, None]
        i, j, totals = row // middle_count, row % middle_count, tl.zeros((tile_rows, tile_columns), tl.float32)
        for start in range(0, inner_count, tile_columns):
            k = start + tl.arange(0, tile_columns)[None, :]
            source = _get_elements(context, instruction + _SOURCE, token, i, j, k)
            totals += tl.load(source, (row < row_count) & (k < inner_count), 0.0)
        output = _get_elements(context, instruction + _OUTPUT, token, i, j, 0)
        tl.store(output, tl.sum(totals, 1)[:, None] / inner_count, row < row_count)


@triton.jit
def run_linear(
    instruction: tl.tensor,
    context: tl.tensor,
    weight: tl.tensor,
    output_count: tl.constexpr,
    input_count: tl.constexpr,
    output_stride: tl.constexpr,
    input_stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Run LINEAR, upcasting weights in registers. The grid is tokens × tiles of outputs."""
    token, n = tl.program_id(0), tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    source = _get_operand(context, instruction + _SOURCE, token)
    totals = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, input_count, tile_columns):
        k = start + tl.arange(0, tile_columns)[None, :]
        is_valid = (n[:, None] < output_count) & (k < input_count)
        tile = tl.load(weight + n[:, None] * output_stride + k * input_stride, is_valid, 0.0)
        totals += tile.to(tl.float32) * tl.load(source + k, k < input_count, 0.0)
    bias = tl.load(_get_elements(context, instruction + _ADDEND, token, 0, 0, n), n < output_count, 0.0)
    tl.store(_get_operand(context, instruction + _OUTPUT, token) + n, tl.sum(totals, 1) + bias, n < output_count)


@triton.jit
def _load_cached_rows(
    context: tl.tensor,
    space: tl.constexpr,
    prefix_space: tl.constexpr,
    positions: tl.tensor,
    head: tl.tensor,
    k: tl.tensor,
    is_valid: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Return the keys or values of `head`, positions × features."""
    prefix = _get_space(context, prefix_space, positions) + head * tl.load(context + _HEAD_STRIDES + prefix_space)
    recent = _get_space(context, space, positions - tl.load(context + _SCALARS + _POSITION)) + head * width
    rows = tl.where(positions < tl.load(context + _SCALARS + _PREFIX_LENGTH), prefix, recent)
    return tl.load(rows[:, None] + k[None, :], is_valid[:, None] & (k[None, :] < width), 0.0)


@triton.jit
def run_attention_split(
    instruction: tl.tensor,
    context: tl.tensor,
    partials: tl.tensor,
    group_size: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Store scores in WEIGHTS, and each split's weighted values, maximum and sum in `partials`.

    The grid is tokens × heads × splits of the positions.
    """
    token, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(context + _SCALARS + _POSITION).to(tl.int32)
    length, k, mask = first + tl.num_programs(0), tl.arange(0, padded_width), tl.load(context + _MASK)
    query = tl.load(_get_operand(context, instruction + _SOURCE, token) + head * width + k, k < width, 0.0)
    weights = _get_space(context, _WEIGHTS, token) + head * length
    mask_row = mask.to(tl.pointer_type(tl.int8)) + token * tl.load(context + _TOKEN_STRIDES + _MASK)
    largest, total = tl.full((1,), _LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    output = tl.zeros((padded_width,), tl.float32)
    for start in range(split * size, length, tl.num_programs(2) * size):
        positions = start + tl.arange(0, size)
        is_allowed = tl.load(mask_row + positions, positions < tl.where(mask != 0, length, 0), 1) != 0
        is_visible = is_allowed & (positions <= first + token)
        keys = _load_cached_rows(context, _KEYS, _PREFIX_KEYS, positions, head // group_size, k, is_visible, width)
        values = _load_cached_rows(
            context, _VALUES, _PREFIX_VALUES, positions, head // group_size, k, is_visible, width
        )
        scores = tl.where(is_visible, tl.sum(keys * query[None, :], 1), float("-inf"))
        tl.store(weights + positions, scores, positions < length)
        new_largest = tl.maximum(largest, tl.max(scores, 0))
        shares, decay = tl.exp(scores - new_largest), tl.exp(largest - new_largest)
        output = output * decay + tl.sum(values * shares[:, None], 0)
        largest, total = new_largest, total * decay + tl.sum(shares, 0)
    row = partials + ((token * tl.num_programs(1) + head) * tl.num_programs(2) + split) * (padded_width + 2)
    tl.store(row + k, output)
    tl.store(row + padded_width + tl.arange(0, 1), largest)
    tl.store(row + padded_width + 1 + tl.arange(0, 1), total)


@triton.jit
def join_attention_splits(
    instruction: tl.tensor,
    context: tl.tensor,
    partials: tl.tensor,
    split_count: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Finish ATTEND, and turn the scores in WEIGHTS into weights. The grid is tokens × heads."""
    token, head, k = tl.program_id(0), tl.program_id(1), tl.arange(0, padded_width)
    rows = partials + ((token * tl.num_programs(1) + head) * split_count + tl.arange(0, split_count)) * (
        padded_width + 2
    )
    maxima = tl.load(rows + padded_width)
    largest = tl.max(maxima, 0)
    shares = tl.exp(maxima - largest)
    total = tl.sum(shares * tl.load(rows + padded_width + 1), 0)
    output = tl.sum(tl.load(rows[:, None] + k[None, :]) * shares[:, None], 0) / total
    tl.store(_get_operand(context, instruction + _OUTPUT, token) + head * width + k, output, k < width)
    length = tl.load(context + _SCALARS + _POSITION).to(tl.int32) + tl.num_programs(0)
    weights = _get_space(context, _WEIGHTS, token) + head * length
    for start in range(0, length, size):
        positions = start + tl.arange(0, size)
        scores = tl.load(weights + positions, positions < length, 0.0)
        tl.store(weights + positions, tl.exp(scores - largest) / total, positions < length)

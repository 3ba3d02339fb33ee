"""The interpreter's machine code for a CPU, which numba compiles once for all models."""

import math
from typing import Any

import numba
import numpy as np

from explorer.model.kernels import compilation, panels, tiles
from explorer.model.prepared import cpu_addressing, cpu_attention
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.cpu_addressing import as_floats, get_operand, jit


@jit
def _get_row(context: np.ndarray, instruction: np.ndarray, operand: int, token: int, i: int, j: int) -> Any:
    """Return a pointer to element (i, j, 0) of an operand."""
    offset = i * instruction[operand, 2] + j * instruction[operand, 3]
    return as_floats(get_operand(context, instruction, operand, token) + 4 * offset)


@jit
def _apply_function(function: int, x: Any) -> Any:
    one = np.float32(1)
    if function == isa.SIGMOID:
        return one / (one + math.exp(-x))
    if function == isa.RSQRT:
        return one / math.sqrt(x)
    if function == isa.TANH:
        return math.tanh(x)
    if function == isa.ERF:
        return math.erf(x)
    if function == isa.RELU:
        return np.float32(0) if x < 0 else x
    return one / x if function == isa.RECIPROCAL else x


@jit
def _multiply_add(
    output: Any, source: Any, factor: Any, addend: Any, count: int, is_scaled: bool, is_shifted: bool
) -> None:
    """Each loop has constant strides, so that it is vectorized. A flag means that its operand is a scalar."""
    scale, shift = factor[0], addend[0]
    if is_scaled and is_shifted:
        for k in range(count):
            output[k] = source[k] * scale + shift
    elif is_scaled:
        for k in range(count):
            output[k] = source[k] * scale + addend[k]
    elif is_shifted:
        for k in range(count):
            output[k] = source[k] * factor[k] + shift
    else:
        for k in range(count):
            output[k] = source[k] * factor[k] + addend[k]


@jit
def _run_elementwise(context: np.ndarray, instruction: np.ndarray, token: int) -> None:
    opcode, function, outer_count, middle_count, count = instruction[isa.HEADER]
    output_stride, source_stride, factor_stride, addend_stride = instruction[isa.OUTPUT : isa.WEIGHT, 4]
    is_dense = output_stride == source_stride == 1 and factor_stride <= 1 and addend_stride <= 1
    for row in range(outer_count * middle_count):
        i, j = divmod(row, middle_count)
        output = _get_row(context, instruction, isa.OUTPUT, token, i, j)
        source = _get_row(context, instruction, isa.SOURCE, token, i, j)
        factor = _get_row(context, instruction, isa.FACTOR, token, i, j)
        addend = _get_row(context, instruction, isa.ADDEND, token, i, j)
        if opcode == isa.MEAN:
            total = 0.0
            for k in range(count):
                total += source[k * source_stride]
            output[0] = total / count
        elif function == isa.IDENTITY and is_dense:
            _multiply_add(output, source, factor, addend, count, factor_stride == 0, addend_stride == 0)
        else:
            for k in range(count):
                x = _apply_function(function, source[k * source_stride])
                output[k * output_stride] = x * factor[k * factor_stride] + addend[k * addend_stride]


@jit
def _gather_inputs(context: np.ndarray, instruction: np.ndarray, token_count: int, address: int) -> None:
    inputs, count = as_floats(address), instruction[isa.HEADER, 4]
    for token in range(token_count):
        source = as_floats(get_operand(context, instruction, isa.SOURCE, token))
        for k in range(count):
            inputs[token * count + k] = source[k]


@jit
def _scatter_outputs(context: np.ndarray, instruction: np.ndarray, token_count: int, address: int, parts: int) -> None:
    """Add up `parts` partial products and the bias, and leave zeros at `address`."""
    count, bias_stride = instruction[isa.HEADER, 3], instruction[isa.ADDEND, 4]
    for token in range(token_count):
        output = as_floats(get_operand(context, instruction, isa.OUTPUT, token))
        bias = as_floats(get_operand(context, instruction, isa.ADDEND, token))
        for k in range(count):
            output[k] = bias[k * bias_stride]
        for part in range(parts):
            products = as_floats(address + 4 * count * (part * token_count + token))
            for k in range(count):
                output[k] += products[k]
                products[k] = 0


def _run_program(
    program: np.ndarray, context: np.ndarray, token_count: int, thread_count: int, inputs: int, products: int
) -> None:
    """`inputs` and `products` are the addresses of buffers for LINEAR. `products` must hold zeros."""
    for index in range(len(program)):
        opcode = program[index, isa.HEADER, 0]
        if opcode in (isa.MAP, isa.MEAN):
            for token in range(token_count):
                _run_elementwise(context, program[index], token)
            continue
        if opcode == isa.LINEAR:
            _gather_inputs(context, program[index], token_count, inputs)
        for thread in numba.prange(thread_count):
            _run_share(context, program[index], token_count, numba.int64(thread), thread_count, inputs, products)
        if opcode == isa.LINEAR:
            parts = thread_count if program[index, isa.WEIGHT, 2] else 1
            _scatter_outputs(context, program[index], token_count, products, parts)


@jit
def _run_share(
    context: np.ndarray,
    instruction: np.ndarray,
    tokens: int,
    thread: int,
    thread_count: int,
    inputs: int,
    products: int,
) -> None:
    opcode, _, _, output_count, input_count = instruction[isa.HEADER]
    if opcode == isa.ATTEND:
        group_count = output_count * tokens  # of the heads that share a key-value head, for each token
        for group in range(group_count * thread // thread_count, group_count * (thread + 1) // thread_count):
            cpu_attention.attend_group(context, instruction, group % tokens, tokens, group // tokens)
        return
    weight, dtype, is_transposed = instruction[isa.WEIGHT, :3]
    panels.multiply_share(
        dtype, weight, is_transposed != 0, inputs, products, tokens, output_count, input_count, thread, thread_count
    )


KERNEL = compilation.Kernel(
    _run_program,
    "void(int64[:, :, ::1], int64[:, ::1], int64, int64, int64, int64)",
    (cpu_addressing, cpu_attention, isa, panels, tiles),
)

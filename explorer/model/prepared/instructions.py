"""The instruction set of a prepared block, and the context in which it runs.

An instruction describes the work for one token, and runs for each token of a step. Its operands are strided
float32 arrays in an address *space*. The block's *context* gives each space's address and token stride, so the
same instructions serve any prompt, position and edit.
"""

from typing import NamedTuple

import numpy as np

MAX_TOKENS = 8  # per step

# Opcodes, with the meaning of `shape`.
MAP = 0  # output = function(source) × factor + addend, elementwise over `shape`
MEAN = 1  # output = the mean of source over the last axis of `shape`
LINEAR = 2  # output = weight @ source + addend; (1, outputs, inputs)
ATTEND = 3  # output = attention with the scaled queries in source; (heads, key-value heads, head width)

IDENTITY, RECIPROCAL, RSQRT, SIGMOID, TANH, ERF, RELU = range(7)  # the functions of MAP

CONSTANTS = 0
SCRATCH = 1
INPUT = 2  # the residual stream
ACTIVATIONS = 3  # every hook point's values before their edits, then after them
EDITS = 4  # their factors, then their offsets
KEYS, VALUES = 5, 6  # of the step's first token; those of the tokens since the prefix precede them in memory
PREFIX_KEYS, PREFIX_VALUES = 7, 8
MASK = 9  # booleans; an address of 0 means a causal mask
WEIGHTS = 10  # of attention, heads × all tokens
ARGUMENTS = 11  # the first of the block's other tensor arguments, such as rotary embeddings
SPACE_COUNT = 16

# A context is these rows × SPACE_COUNT columns of int64. Strides count elements.
ADDRESSES, TOKEN_STRIDES, HEAD_STRIDES, SCALARS = range(CONTEXT_ROWS := 4)
PREFIX_LENGTH, POSITION = range(2)  # the columns of SCALARS; POSITION is that of the step's first token

# An encoded instruction is these rows × FIELD_COUNT columns of int64.
HEADER, OUTPUT, SOURCE, FACTOR, ADDEND, WEIGHT = range(INSTRUCTION_ROWS := 6)
FIELD_COUNT = 5


class Operand(NamedTuple):
    space: int
    offset: int
    strides: tuple[int, ...]  # for the three axes of `shape`


class Instruction(NamedTuple):
    opcode: int
    function: int
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]  # output, source, factor and addend
    weight_index: int = -1  # among the program's weights


def encode_instructions(instructions: list[Instruction]) -> np.ndarray:
    """Return instructions × INSTRUCTION_ROWS × FIELD_COUNT. The WEIGHT row is left to the interpreter."""
    rows = [
        [(opcode, function, *shape), *((x.space, x.offset, *x.strides) for x in operands), (0,) * FIELD_COUNT]
        for opcode, function, shape, operands, _ in instructions
    ]
    return np.array(rows, np.int64)

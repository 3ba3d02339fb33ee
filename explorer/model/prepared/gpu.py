"""The interpreter for an NVIDIA GPU: Triton kernels, replayed as one CUDA graph per block."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import numpy as np
import torch
import triton
from torch import Tensor

from explorer.model.interventions import hook_dispatch
from explorer.model.prepared import gpu_kernels as kernels
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.program import Program

_ELEMENTWISE_SIZE, _ELEMENTWISE_WARPS = 4096, 32
_LINEAR_TILE, _TRANSPOSED_LINEAR_TILE = (4, 512), (32, 64)  # outputs × inputs
_SPLIT_COUNT, _SPLIT_SIZE, _JOIN_SIZE = 16, 32, 1024  # the sizes are in positions


class GpuInterpreter:
    def __init__(self, programs: list[Program]) -> None:
        self._programs, self._device, shape = programs, programs[0].constants.device, programs[0].shape
        encoded = (isa.encode_instructions(program.instructions) for program in programs)
        self._instructions = [torch.from_numpy(rows).to(self._device) for rows in encoded]
        self._contexts = self._instructions[0].new_zeros(len(programs), isa.CONTEXT_ROWS, isa.SPACE_COUNT)
        self._padded_width = triton.next_power_of_2(shape.key_shape[1])
        self._partials = programs[0].constants.new_empty(
            isa.MAX_TOKENS, shape.heads, _SPLIT_COUNT, self._padded_width + 2
        )
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}  # by layer and token count

    @staticmethod
    def is_ready() -> bool:
        return True

    def run_programs(self, contexts: np.ndarray, first_layer: int, token_count: int) -> None:
        """A step takes milliseconds, so it is not preempted, and all steps can share one copy of the contexts."""
        hook_dispatch.pause.get()()
        self._contexts.copy_(torch.from_numpy(contexts), non_blocking=True)
        with torch.cuda.device_of(self._contexts):
            for layer in range(first_layer, len(self._programs)):
                if replay := self._replays.get((layer, token_count)):
                    replay()
                else:
                    launch = partial(self._launch_kernels, layer, token_count)
                    launch()  # which also compiles them, as a capture cannot
                    self._replays[layer, token_count] = capture_graph(launch)

    def _launch_kernels(self, layer: int, token_count: int) -> None:
        program, context = self._programs[layer], self._contexts[layer]
        for first, count in _iter_launches(program):
            instruction, rows = program.instructions[first], self._instructions[layer][first:]
            if instruction.opcode == isa.LINEAR:
                _launch_linear(rows, context, program.weights[instruction.weight_index], token_count)
            elif instruction.opcode == isa.ATTEND:
                self._launch_attention(rows, context, instruction.shape, token_count)
            else:
                launch = kernels.run_elementwise[token_count,]
                launch(rows, context, count, _ELEMENTWISE_SIZE, num_warps=_ELEMENTWISE_WARPS)

    def _launch_attention(self, rows: Tensor, context: Tensor, shape: tuple[int, ...], token_count: int) -> None:
        heads, key_heads, width = shape
        tensors, widths = (rows, context, self._partials), (width, self._padded_width)
        kernels.run_attention_split[token_count, heads, _SPLIT_COUNT](
            *tensors, heads // key_heads, *widths, _SPLIT_SIZE
        )
        kernels.join_attention_splits[token_count, heads](*tensors, _SPLIT_COUNT, *widths, _JOIN_SIZE)


def capture_graph(launch: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays the kernels of `launch`, which is not executed and must allocate nothing."""
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also synchronize, and empty the allocator's cache.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay


def _iter_launches(program: Program) -> Iterator[tuple[int, int]]:
    """Yield each launch's first instruction and their count. Consecutive elementwise ones share a launch."""
    opcodes = [instruction.opcode for instruction in program.instructions]
    for _, group in groupby(range(len(opcodes)), lambda index: opcodes[index] in (isa.MAP, isa.MEAN) or -index - 1):
        first, *others = group
        yield first, 1 + len(others)


def _launch_linear(rows: Tensor, context: Tensor, weight: Tensor, token_count: int) -> None:
    tile = _LINEAR_TILE if weight.is_contiguous() else _TRANSPOSED_LINEAR_TILE
    launch = kernels.run_linear[token_count, triton.cdiv(len(weight), tile[0])]
    launch(rows, context, weight, *weight.shape, *weight.stride(), *tile)

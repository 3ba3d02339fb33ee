"""The interpreter for a CPU."""

import numpy as np

from explorer.model.interventions import hook_dispatch
from explorer.model.kernels import streaming
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.cpu_kernel import KERNEL
from explorer.model.prepared.program import Program
from explorer.model.prepared.tracer import UnsupportedBlockError


class CpuInterpreter:
    def __init__(self, programs: list[Program]) -> None:
        weights = [weight for program in programs for weight in program.weights]
        if not all(map(streaming.can_stream, weights)):
            raise UnsupportedBlockError("a weight's width is not a multiple of the vector length")
        self._max_outputs, self._max_inputs = map(max, zip(*(weight.shape for weight in weights), strict=True))
        self._programs = list(map(_encode_program, programs))

    @staticmethod
    def is_ready() -> bool:
        if not streaming.is_supported():
            raise UnsupportedBlockError("the CPU kernel needs Linux, AVX2 and OpenMP")
        return KERNEL.is_ready()

    def run_programs(self, contexts: np.ndarray, first_layer: int, token_count: int) -> None:
        threads, pause = streaming.get_thread_count(), hook_dispatch.pause.get()
        inputs = np.empty(token_count * self._max_inputs, np.float32)
        products = np.zeros(threads * token_count * self._max_outputs, np.float32)
        arguments = token_count, threads, inputs.ctypes.data, products.ctypes.data
        for program, context in zip(self._programs[first_layer:], contexts[first_layer:], strict=True):
            pause()
            KERNEL.run_on_threads(threads, program, context, *arguments)


def _encode_program(program: Program) -> np.ndarray:
    encoded = isa.encode_instructions(program.instructions)
    for row, instruction in zip(encoded, program.instructions, strict=True):
        if instruction.opcode == isa.LINEAR:
            weight = program.weights[instruction.weight_index]
            row[isa.WEIGHT, :3] = weight.data_ptr(), streaming.DTYPES[weight.dtype], not weight.is_contiguous()
    return encoded

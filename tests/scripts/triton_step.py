"""Checks of the GPU's kernels that need no GPU. Triton reads TRITON_INTERPRET when it is imported.

With TRITON_INTERPRET=1 the kernels run on the CPU. Without it they are compiled for an H100, and not run.
"""

import logging
import os
import sys
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from explorer.model.prepared import gpu, gpu_kernels, preparation
from explorer.model.prepared.program import trace_blocks
from tests.support.backends import SCORED, build_run, create_backend
from tests.support.prepared import assert_step_equals_blocks


def interpret_kernels(directory):
    with (
        patch.object(preparation, "get_interpreter_type", lambda _: gpu.GpuInterpreter),
        patch.multiple(gpu, capture_graph=lambda launch: launch, _ELEMENTWISE_SIZE=64, _SPLIT_COUNT=2, _SPLIT_SIZE=8),
        patch.multiple(gpu, _LINEAR_TILE=(64, 32), _TRANSPOSED_LINEAR_TILE=(64, 32), _JOIN_SIZE=8),
    ):
        backend = create_backend(directory)[1]
        assert_step_equals_blocks(backend, [build_run("L1.H1*3", "L1.MLP*2")], [SCORED], token_count=2)


def compile_kernels(directory):
    """Return the number of launches in the first block."""
    launches = []

    def compile_launch(kernel, *arguments, grid, warmup, **options):
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
        signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in values.items()}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        launches.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))

    programs = trace_blocks(create_backend(directory)[0].executor.prefill)
    with patch.object(JITFunction, "run", compile_launch):
        gpu.GpuInterpreter(programs)._launch_kernels(0, 1)
    assert isinstance(gpu_kernels.run_linear, JITFunction)
    assert all(launch.asm["cubin"] for launch in launches)
    return len(launches)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)  # which shows why a step was refused
    for name in sys.argv[1:]:
        print((interpret_kernels if os.environ.get("TRITON_INTERPRET") else compile_kernels)(name))

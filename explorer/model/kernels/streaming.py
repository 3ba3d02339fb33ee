"""Products that stream 16-bit weights straight from memory, on a CPU, with float32 sums.

A few rows are bound by memory bandwidth, so half the bytes take half the time.
"""

import sys
from functools import cache

import numba
import torch
from torch import Tensor

from explorer.model.kernels import compilation, tiles
from explorer.model.kernels.panels import KERNEL

DTYPES = {torch.bfloat16: tiles.BFLOAT16, torch.float16: tiles.FLOAT16, torch.float32: tiles.FLOAT32}

_MAX_ROWS = 128  # for more rows, upcasting the weights once for oneDNN is faster


def is_applicable(x: Tensor, weight: Tensor) -> bool:
    return (
        weight.dtype != torch.float32
        and (x.is_cpu, x.dtype, x.shape[-1]) == (True, torch.float32, weight.shape[1])
        and 0 < x.numel() <= _MAX_ROWS * weight.shape[1]
        and can_stream(weight)
        and is_available()
    )


def can_stream(weight: Tensor) -> bool:
    stored = weight if weight.is_contiguous() else weight.t()
    return weight.is_cpu and weight.dtype in DTYPES and stored.is_contiguous() and stored.shape[1] % tiles.LANES == 0


def compute_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`. `is_applicable` must hold, since the kernel checks no bounds."""
    x, (outputs, inputs), threads = x.contiguous(), weight.shape, get_thread_count()
    is_transposed = not weight.is_contiguous()
    result = x.new_zeros(threads, *x.shape[:-1], outputs) if is_transposed else x.new_empty(*x.shape[:-1], outputs)
    matrix = DTYPES[weight.dtype], weight.data_ptr(), is_transposed
    KERNEL.run_on_threads(
        threads, *matrix, x.data_ptr(), result.data_ptr(), x.numel() // inputs, outputs, inputs, threads
    )
    return result.sum(0) if is_transposed else result


def get_thread_count() -> int:
    return min(torch.get_num_threads(), compilation.MAX_THREADS)


@cache
def is_supported() -> bool:
    """Return whether this machine can run kernels built from `tiles`."""
    # Elsewhere numba and torch do not share one pool of OpenMP threads, and two would compete.
    if sys.platform != "linux" or not {"avx2", "fma", "f16c"} <= tiles.CPU_FEATURES:
        return False
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts numba's threads, which resets the pool's size
    torch.set_num_threads(threads)
    return numba.threading_layer() == "omp" and not numba.config.DISABLE_JIT


def is_available() -> bool:
    return is_supported() and KERNEL.is_ready()

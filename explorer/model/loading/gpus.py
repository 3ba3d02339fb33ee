"""GPU availability and free memory, queried without creating a CUDA context.

A CUDA context takes hundreds of megabytes, and on an exclusive-mode GPU it locks out other
processes. So NVML is queried first, and a context is created only on a selected GPU.
"""

import os
import warnings
from contextlib import ExitStack

import pynvml
import torch

from explorer.model import memory

_CONTEXT_BYTES = 500_000_000


class UnusableGpuError(Exception):
    """A GPU cannot be used. The message gives the reason."""


def estimate_free_bytes(device: torch.device) -> int:
    with warnings.catch_warnings():  # torch warns of a GPU that it was not built for
        warnings.simplefilter("ignore")
        try:
            torch.cuda.init()
            properties = torch.cuda.get_device_properties(device)
        except RuntimeError as error:  # such as a driver that is too old
            raise _make_unusable_error(error) from error
    if torch.cuda.memory_reserved(device):  # this process already has a context
        return measure_free_bytes(device)
    try:
        return _query_free_bytes(f"GPU-{properties.uuid}") - _CONTEXT_BYTES
    except pynvml.NVMLError:  # another vendor's GPU, or a MIG instance: this needs a context
        return properties.total_memory


def measure_free_bytes(device: torch.device) -> int:
    """Create a context on `device`, run a kernel, and return the free memory in bytes."""
    try:
        torch.ones(1, device=device).item()
        return memory.get_free_bytes(device)
    except RuntimeError as error:
        raise _make_unusable_error(error) from error


def _query_free_bytes(uuid: str) -> int:
    with ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)  # CUDA numbers them in another order
        mode = pynvml.nvmlDeviceGetComputeMode(handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            raise UnusableGpuError("computing on it is prohibited")
        if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
            process_ids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            if process_ids - {os.getpid()}:
                raise UnusableGpuError("another process has it to itself")
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)


def _make_unusable_error(error: Exception) -> UnusableGpuError:
    return UnusableGpuError(str(error).strip().partition("\n")[0].partition(". ")[0].rstrip("."))

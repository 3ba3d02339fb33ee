"""Free memory queries, allocator tuning and out-of-memory handling."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from explorer.errors import UserError
from explorer.model.memory_limits import get_tightest_limit

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory on `device`. On a GPU, this creates a context."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    limit = get_tightest_limit()
    return limit.available_bytes if limit else psutil.virtual_memory().available


def retain_freed_memory() -> None:
    """Raise glibc's trim and mmap thresholds, so that freed memory is reused.

    Otherwise each batch's tensors are returned to the system and page-faulted in again.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc retains the fragments that large tensors leave, which total gigabytes over many blocks.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in ("can't allocate memory", "out of memory")
    )


def reraise_out_of_memory(error: BaseException) -> None:
    """Raise `error` if memory ran out, which says nothing about whether a model is supported."""
    if is_out_of_memory(error):
        raise error


@contextmanager
def report_out_of_memory(activity: str, free: Callable[[], None] = lambda: None) -> Iterator[None]:
    """On an out-of-memory error, call `free` and raise a `UserError` naming `activity`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        free()
        raise UserError(
            f"Memory ran out while {activity}. Free some, shorten the prompt, or start again with --weights 16."
        ) from None

"""Parallel CPU kernels that numba compiles, and keeps in its disk cache."""

import hashlib
import inspect
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

MAX_THREADS = numba.config.NUMBA_NUM_THREADS

_COMPILER_SCRIPT = """
import os, sys
os.nice(10)
sys.path = sys.argv[1:]
from {module} import KERNEL
KERNEL.compile_function()
"""


class Kernel:
    """The module of its function must hold it as `KERNEL`, and should not import torch."""

    def __init__(self, function: Callable[..., None], signature: str, dependencies: Sequence[ModuleType]) -> None:
        """`dependencies` are the other modules whose code is compiled into `function`."""
        # numba names its cache files after the function, and does not track other modules.
        files = inspect.getfile(function), *map(inspect.getfile, dependencies)
        sources = b"".join(Path(file).read_bytes() for file in files)
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:16]}"
        self._function, self._signature = function, signature
        self._compiler: subprocess.Popen[bytes] | None = None
        self.dispatcher: Any = None

    def is_ready(self) -> bool:
        """Return whether the kernel can run. If the disk cache lacks it, another process compiles it meanwhile.

        A thread would hold the GIL, and so delay each of the main thread's torch operators. The process
        outlives a short command, so that the next one finds the kernel.
        """
        if not self.dispatcher and not self._compiler and self._needs_compiler():
            module, silent = self._function.__module__, subprocess.DEVNULL
            script = _COMPILER_SCRIPT.format(module=module)
            self._compiler = subprocess.Popen(
                [sys.executable, "-P", "-c", script, *sys.path],
                stdin=silent,
                stdout=silent,
                stderr=silent,
                start_new_session=True,
            )
        if not self.dispatcher and not (self._compiler and self._compiler.poll() is None):
            self.compile_function()
        return bool(self.dispatcher)

    def compile_function(self) -> None:
        def compile_with(cache: bool) -> Any:
            return numba.njit(self._signature, parallel=True, nogil=True, cache=cache)(self._function)

        try:
            self.dispatcher = self.dispatcher or compile_with(cache=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            # The cache has no writable directory, exceeds the disk quota, or is corrupt.
            self.dispatcher = compile_with(cache=False)

    def run_on_threads(self, thread_count: int, *arguments: Any) -> None:
        """`thread_count` should be torch's, since OpenMP would stop and start threads whenever the count changed."""
        previous = numba.get_num_threads()
        if thread_count != previous:
            numba.set_num_threads(thread_count)
        self.dispatcher(*arguments)
        if thread_count != previous:
            numba.set_num_threads(previous)

    def _needs_compiler(self) -> bool:
        """Return whether the disk cache lacks the kernel, and could receive it."""
        try:
            directory = Path(numba.njit(cache=True)(self._function).stats.cache_path)
        except RuntimeError:  # no cache directory is writable
            return False
        return not any(directory.glob(f"*.{self._function.__qualname__}-*.nbc"))

"""numba's disk cache of the streaming kernel, on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import explorer
from explorer.model.kernels import streaming

pytestmark = pytest.mark.skipif(not streaming.is_supported(), reason="needs Linux and AVX2")

SCRIPT = """
import resource, time, torch
from explorer.model.kernels import streaming
if {file_size_limit}:  # writes past it raise OSError, as they do past a disk quota
    resource.setrlimit(resource.RLIMIT_FSIZE, ({file_size_limit},) * 2)
was_ready = streaming.is_available()
while not streaming.is_available():
    time.sleep(0.1)
result = streaming.compute_product(torch.ones(1, 16), torch.ones(1, 16, dtype=torch.bfloat16))
print(int(result), int(was_ready), len(streaming.KERNEL.dispatcher.stats.cache_hits))
"""


def run_kernel(directory, file_size_limit=0):
    """Return the product of 16 ones, whether no other process compiled the kernel, and the number of cache hits."""
    process = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT.format(file_size_limit=file_size_limit)],
        cwd=directory,
        env=os.environ | {"NUMBA_CACHE_DIR": str(directory / "numba")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return tuple(map(int, process.stdout.split()))


def test_the_kernel_is_current_and_runs_whatever_the_state_of_its_cache(tmp_path):
    package = Path(explorer.__file__).parent
    shutil.copytree(package, tmp_path / "explorer", ignore=shutil.ignore_patterns("__pycache__"))
    assert run_kernel(tmp_path) == (16, 0, 1)
    assert run_kernel(tmp_path) == (16, 1, 1)

    tiles = tmp_path / "explorer/model/kernels/tiles.py"
    tiles.write_text(tiles.read_text().replace("reduce, [_FLOAT(0),", "reduce, [_FLOAT(1),"))
    assert run_kernel(tmp_path, file_size_limit=4096) == (17, 0, 0)  # only the index is written
    assert run_kernel(tmp_path) == (17, 0, 1)

    for path in (tmp_path / "numba").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_kernel(tmp_path) == (17, 1, 0)

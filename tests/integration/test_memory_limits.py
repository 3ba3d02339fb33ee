"""cgroup and Slurm memory limits, on mock `/proc` and `/sys` trees."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from explorer.model import memory, memory_limits
from tests.support.model_loading import get_load_error, load_model

GB = 10**9
RESIDENT, AVAILABLE = 1 * GB, 400 * GB
V1_UNLIMITED = 9223372036854771712
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n"
OTHER_MOUNTS = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"


@pytest.fixture
def root(tmp_path, monkeypatch):
    machine = SimpleNamespace(total=512 * GB, available=AVAILABLE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory_limits, "_get_resident_bytes", lambda: RESIDENT)
    monkeypatch.setattr(memory_limits, "_FILESYSTEM_ROOT", tmp_path)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_text(f"{content}\n")


def write_proc(root, membership, mounts):
    write_files(root / "proc/self", {"cgroup": membership, "mountinfo": mounts.strip()})


def get_free_bytes():
    return memory.get_free_bytes(torch.device("cpu"))


def test_a_slurm_jobs_v1_limit_applies_to_its_steps(root):
    membership = "5:cpu:/other\n4:memory:/slurm/uid_7/job_9/step_0\n0::/"
    write_proc(root, membership, OTHER_MOUNTS + V1_MOUNT.format("/"))
    job = root / "sys/fs/cgroup/memory/slurm/uid_7/job_9"
    write_files(job / "step_0", {"memory.limit_in_bytes": V1_UNLIMITED})
    write_files(job.with_name("job_10"), {"memory.limit_in_bytes": 2 * GB})
    statistics = f"cache {4 * GB}\ntotal_inactive_file {2 * GB}\ntotal_active_file {GB}"
    write_files(job, {"memory.limit_in_bytes": 8 * GB, "memory.usage_in_bytes": 5 * GB, "memory.stat": statistics})
    assert get_free_bytes() == 6 * GB


def test_a_v1_container_mounts_its_own_cgroup_as_the_root(root):
    write_proc(root, "4:memory:/docker/abc", V1_MOUNT.format("/docker/abc"))
    write_files(root / "sys/fs/cgroup/memory", {"memory.limit_in_bytes": 4 * GB})
    assert get_free_bytes() == 4 * GB - RESIDENT


@pytest.mark.parametrize(("parent_usage", "expected"), [(4, 5), (15, 2), (18, 0)])
def test_the_tightest_of_nested_v2_limits_applies(parent_usage, expected, root):
    write_proc(root, "0::/user.slice/job:1/task", OTHER_MOUNTS + V2_MOUNT)
    parent = root / "sys/fs/cgroup/user.slice"
    write_files(parent / "job:1/task", {"memory.max": "max", "memory.current": GB})
    write_files(parent / "job:1", {"memory.max": 8 * GB, "memory.current": 3 * GB})
    write_files(parent, {"memory.max": 16 * GB, "memory.current": parent_usage * GB})
    write_files(parent, {"memory.stat": f"anon {GB}\ninactive_file {GB}\nshmem {GB}"})
    assert get_free_bytes() == expected * GB


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": "4096"}, 2**32 - RESIDENT),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "4"}, 2**32 - RESIDENT),
        ({"MEM_PER_NODE": "0"}, AVAILABLE),
        ({"MEM_PER_NODE": "500000"}, AVAILABLE),
        ({}, AVAILABLE),
    ],
)
def test_a_slurm_allocation_applies_without_cgroups(variables, expected, root, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert get_free_bytes() == expected


def test_a_model_that_exceeds_the_limit_is_refused(root, tiny_model):
    write_proc(root, "0::/", V2_MOUNT)
    write_files(root / "sys/fs/cgroup", {"memory.max": 2 * GB, "memory.current": 2 * GB - 10**6})
    assert "cpu has 0.0 GB free under a cgroup memory limit of 2.0 GB" in get_load_error(tiny_model)
    write_files(root / "sys/fs/cgroup", {"memory.current": GB})
    assert load_model(tiny_model).info.device == "cpu"

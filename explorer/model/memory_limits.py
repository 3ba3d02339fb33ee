"""Memory limits below the machine's total: cgroups (v1 and v2) and Slurm allocations."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_FILESYSTEM_ROOT = Path("/")
_MEBIBYTE = 2**20


class MemoryLimit(NamedTuple):
    available_bytes: int
    description: str


class _Controller(NamedTuple):
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat


_CONTROLLERS = {
    "cgroup": _Controller(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _Controller("memory.max", "memory.current", ("active_file", "inactive_file")),
}


def get_tightest_limit() -> MemoryLimit | None:
    """Return the limit that leaves this process the least memory, if any is below the machine's."""
    system = psutil.virtual_memory()
    limits = [*_read_cgroup_limits(system.total), *_read_slurm_limits()]
    return min((limit for limit in limits if limit.available_bytes < system.available), default=None)


def _read_cgroup_limits(total_bytes: int) -> Iterator[MemoryLimit]:
    for directory, controller in _find_cgroups(_FILESYSTEM_ROOT):
        limit = _read_integer(directory / controller.limit_file)
        if limit is None or limit >= total_bytes:  # v1 spells "no limit" as a huge number
            continue
        usage = _read_integer(directory / controller.usage_file) or _get_resident_bytes()
        # The kernel evicts the page cache before it kills a process.
        page_cache = _sum_statistics(directory / "memory.stat", controller.page_cache_keys)
        yield _create_limit("cgroup", limit, usage - page_cache)


def _read_slurm_limits() -> Iterator[MemoryLimit]:
    """Without its cgroup plugin, Slurm polls a job's resident memory and kills it on excess."""
    per_node, per_cpu, cpu_count = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpu_count:  # --mem=0 allocates the whole node
        yield _create_limit("Slurm", mebibytes * _MEBIBYTE, _get_resident_bytes())


def _create_limit(kind: str, limit: int, usage: int) -> MemoryLimit:
    return MemoryLimit(max(0, limit - usage), f"a {kind} memory limit of {limit / 1e9:.1f} GB")


@cache
def _find_cgroups(root: Path) -> list[tuple[Path, _Controller]]:
    """Return this process's memory cgroups and their ancestors, whose limits also apply."""
    memberships = {}
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(cgroup_path)
    cgroups = []
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        mount_root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind not in memberships or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container mounts only its own subtree, which `mount_root` names.
        for path in (memberships[kind], *memberships[kind].parents):
            if path.is_relative_to(mount_root):
                directory = root / mount_point.lstrip("/") / path.relative_to(mount_root)
                cgroups.append((directory, _CONTROLLERS[kind]))
    return cgroups


def _get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _sum_statistics(path: Path, keys: tuple[str, ...]) -> int:
    return sum(int(value) for key, value in map(str.split, _read_lines(path)) if key in keys)


def _read_integer(path: Path) -> int | None:
    text = "".join(_read_lines(path))
    return int(text) if text.isdecimal() else None


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):  # not Linux, or the controller is disabled for this cgroup
        return os.fsdecode(path.read_bytes()).splitlines()
    return []

"""Finds how much more memory this process may take, and gives back what it has freed."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGE_BLOCK, _MOST_KEPT = 1 << 20, 256 << 20


def available_memory() -> int:
    """Return the machine's free bytes, or what a cgroup or SLURM leaves if that is less."""
    used = psutil.Process().memory_info().rss
    limits = [*cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")), *_slurm_limits()]
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


def cgroup_limits(membership: Path, mount: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control groups and of their ancestors."""
    for line in _text(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            if (limit := _text(mount / controllers / folder / name)).isdecimal():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    # SLURM can enforce these by polling, without a cgroup. They are in MiB, and 0 means all.
    per_node = _variable("SLURM_MEM_PER_NODE")
    if mebibytes := per_node or _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE"):
        yield mebibytes << 20


def _variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def return_freed_memory(keep: int = 0) -> None:
    """Make the C library give large blocks back to the system as soon as they are freed.

    Otherwise the weights and gradients that a sharded step frees leave holes in the heap, and a
    rank takes as much memory as without sharding. Fresh pages are slow, so the heap gets `keep`
    spare bytes: the library maps a block only if it does not fit there.
    """
    libc = ctypes.CDLL(None)
    if "MALLOC_MMAP_THRESHOLD_" in os.environ or not hasattr(libc, "gnu_get_libc_version"):
        return
    keep, block = min(keep, _MOST_KEPT), _LARGE_BLOCK // 2
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, keep + 16 * _LARGE_BLOCK)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for address in [libc.malloc(block) for _ in range(keep // block)]:
        libc.free(address)

"""Finds how much more memory this process may take, and gives back what it has freed."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_M_MMAP_THRESHOLD = -3  # from malloc.h
_LARGE_BLOCK, _SECONDS_BETWEEN_LOOKS = 1 << 20, 0.02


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


def return_freed_memory() -> None:
    """Make the C library give large blocks back to the system as soon as they are freed."""
    if (libc := _untuned_glibc()) is not None:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


@contextmanager
def bounding_freed_memory(most: int) -> Iterator[None]:
    """Give freed memory back to the system whenever about `most` bytes of it have piled up.

    The weights that a sharded step gathers and frees leave holes in the heap, so a rank would take
    as much memory as without sharding. But fresh pages are slow, so a few holes are worth keeping.
    """
    libc, process, has_ended = _untuned_glibc(), psutil.Process(), threading.Event()

    def watch() -> None:
        in_use = process.memory_info().rss
        while libc and not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if process.memory_info().rss > in_use + most:
                libc.malloc_trim(0)
                in_use = process.memory_info().rss

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _untuned_glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    is_ours = "MALLOC_MMAP_THRESHOLD_" not in os.environ and hasattr(libc, "gnu_get_libc_version")
    return libc if is_ours else None

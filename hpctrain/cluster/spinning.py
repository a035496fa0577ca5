"""Stops torch's waiting threads from spinning while other processes need their cores.

A thread of GNU OpenMP spins for milliseconds at each barrier. That is fastest on idle cores, but on
busy ones it keeps the core from the very thread that it waits for. The library reads its variables
only as it loads. It also documents that it all but stops spinning while it has more threads than
there are CPUs, so a spare team of sleeping threads serves as a switch. The threads that compute
stay the same, and so do the results.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from threading import Event, Thread
from time import monotonic

from hpctrain.base.torch_compat import native_library

_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_LOOK_SECONDS, _REST_SECONDS = 0.1, 5.0
_CROWDED = 0.2  # the share of its time that a thread has waited for a core


@contextmanager
def yielding_busy_cores(threads: int) -> Iterator[None]:
    """Watch over the `threads` that compute inside the block, unless the user has set a policy."""
    openmp = _gnu_openmp() if threads > 1 and not any(map(os.getenv, _VARIABLES)) else None
    spare = max(openmp.omp_get_num_procs() - threads, 0) + 2 if openmp else 0
    # With so many cores left over, few threads wait, and a large team might exceed a limit.
    if not openmp or spare > threads + 2:
        yield
        return
    has_ended = Event()
    start_team = partial(openmp.GOMP_parallel, openmp.omp_get_thread_num, None, spare, 0)
    watcher = Thread(
        target=_watch, args=(start_team, has_ended), name="hpctrain-cores", daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _watch(start_team: Callable[[], object], has_ended: Event) -> None:
    """Rest whenever a thread lacks a core. Waking up looks like that too, so each rest is timed."""

    def rest() -> None:
        start_team()  # It sleeps until the thread that has started it ends.
        has_ended.wait(_REST_SECONDS)

    while True:
        started, before = monotonic(), _seconds_without_core()
        if has_ended.wait(_LOOK_SECONDS):
            return
        waits = [now - before.get(task, 0) for task, now in _seconds_without_core().items()]
        if max(waits, default=0) > _CROWDED * (monotonic() - started):
            with suppress(RuntimeError):  # The user may start no more threads.
                (holder := Thread(target=rest, name="hpctrain-spare-team", daemon=True)).start()
                holder.join()


def _seconds_without_core() -> dict[str, float]:
    """Return how long each of this process's threads has waited to run, where Linux tells."""
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # The thread has ended.
            found[path.parent.name] = int(path.read_bytes().split()[1]) / 1e9
    return found


@cache
def _gnu_openmp() -> ctypes.CDLL | None:
    """Return a handle on torch's OpenMP, or None if that is not GNU's. Others imitate its names."""
    with suppress(OSError):
        library = ctypes.CDLL(native_library())
        if hasattr(library, "GOMP_parallel") and not hasattr(library, "kmp_set_blocktime"):
            return library
    return None

"""The ranks of a job, and the small messages between them. Gradients go through a backend."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar, cast

from hpctrain.base import collectives
from hpctrain.distributed.ordered_sum import exact_parts, rounded_sum

if TYPE_CHECKING:
    import numpy as np
    from mpi4py import MPI

T = TypeVar("T")


class Group:
    """The ranks of a job and their small collectives. This base class is a single rank.

    Subclasses supply the methods that start with an underscore, and `abort`.

    Attributes:
        comm: The group's own MPI communicator, if its ranks talk through MPI.
        borrowed: Whether the ranks are those of a caller's communicator.
        yields: Whether a waiting MPI frees its core.
        allows_threads: Whether a second thread may call the group's MPI.
        waits: Rises on entering and on leaving each collective, so it is odd inside one.
        waiting_in: The latest collective.
        queued: For each collective that a GPU still waits for, what tells whether it has ended.
        phase: What the job is busy with, for messages.
        stall_timeout: Seconds after which the watchdog gives up on a collective, or None.
        stall_folder: A folder that all ranks see, for the watchdog's markers.
        last_words: Called with the reason before this rank aborts the job.
        come_back: Called after that if a rank went silent, with the hosts of those that did.
    """

    rank = local_rank = 0
    size = local_size = 1
    comm: "MPI.Intracomm | None" = None
    yields, allows_threads = False, True

    def __init__(self, borrowed: bool = False) -> None:
        self.borrowed = borrowed
        self.waits, self.waiting_in, self.phase = 0, "", "start-up"
        self.queued: deque[Callable[[], bool]] = deque()
        self.stall_timeout: float | None = None
        self.stall_folder = Path()
        self.last_words: Callable[[str], None] | None = None
        self.come_back: Callable[[Sequence[str] | None], None] | None = None

    @property
    def spans_nodes(self) -> bool:
        return self.local_size < self.size

    def wait(self, name: str, collective: Callable[..., T], *arguments: object) -> T:
        """Run a collective where the watchdog can see it."""
        self.waiting_in, step = name, 1 + self.waits % 2  # It may be inside `waiting`.
        self.waits += step
        try:
            return collective(*arguments)
        finally:
            self.waits += step

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Let the watchdog see a block in which other code calls collectives of its own."""
        self.waiting_in, step = name, 1 + self.waits % 2
        self.waits += step
        try:
            yield
        finally:
            self.waits += step

    def is_waiting(self) -> bool:
        """Return whether this rank or its GPU waits in a collective. Only the watchdog asks."""
        with suppress(IndexError):
            while self.queued[0]():
                self.queued.popleft()
        return bool(self.waits % 2 or self.queued)

    def wait_to_be_ended(self) -> NoReturn:
        """Block as if in a collective that never finishes, so that the watchdog ends the job."""
        self.waits |= 1
        while True:
            time.sleep(1)

    def bcast(self, obj: T | None, root: int = 0) -> T:
        """Return the root's `obj`. The others may pass None."""
        return cast(T, self.wait("a broadcast", self._bcast, obj, root))

    def gather(self, obj: T, root: int = 0) -> list[T] | None:
        return self.wait("a gather", self._gather, obj, root)

    def allgather(self, obj: T) -> list[T]:
        return self.wait("an all-gather", self._allgather, obj)

    def allgather_on_node(self, obj: T) -> list[T]:
        return self.wait("an all-gather", self._allgather_on_node, obj)

    def exact_sums(self, columns: Sequence[Sequence[float]]) -> list[float]:
        """Return each column's sum over the ranks, with the same bits however it is divided."""
        everyone = self.allgather(list(map(exact_parts, columns)))
        return [rounded_sum(chain(*parts)) for parts in zip(*everyone, strict=True)]

    def add_up(self, values: "np.ndarray") -> None:
        """Replace a contiguous float64 array by its sum over the ranks."""
        self.wait("a sum", self._add_up, values)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Run `work` on each rank and return its result. If any rank raises, all ranks do."""
        return collectives.run_on_all(self, work)

    def run_on_root(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result or raise its error on every rank."""
        return collectives.run_on_root(self, work)

    def fellow_failures(self, mine: T, seconds: float) -> list[T] | None:
        """Return what each rank passed, or None unless all ranks call this within `seconds`."""
        return [mine]

    def departed(self) -> int | None:
        """Return a rank that has exited without joining the collective that this one waits in."""
        return None

    def abort(self, status: int) -> NoReturn:
        """End every rank now."""
        os._exit(status)

    def _bcast(self, obj: T, root: int) -> T:
        return obj

    def _gather(self, obj: T, root: int) -> list[T] | None:
        return [obj]

    def _allgather(self, obj: T) -> list[T]:
        return [obj]

    def _allgather_on_node(self, obj: T) -> list[T]:
        return [obj]

    def _add_up(self, values: "np.ndarray") -> None:
        pass

"""Ranks that talk through MPI. Importing this starts MPI, unless the host program has.

Their messages are Python objects of any size, and never block in MPI. While Horovod's thread polls,
Open MPI puts a second thread that blocks to sleep for a whole time slice. That makes a 50
microsecond collective take 4 milliseconds, so these poll too.
"""

import atexit
import os
import pickle
import time
from array import array
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NoReturn, TypeVar

from mpi4py import MPI

from hpctrain.cluster.launcher import YIELD
from hpctrain.distributed.group import Group

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")
_MOST_BYTES = 1 << 30  # MPI counts in 32 bits


class MpiGroup(Group):
    """A group on copies of `comm`, so that its messages never meet the host program's."""

    comm: MPI.Intracomm

    def __init__(self, comm: MPI.Intracomm, borrowed: bool) -> None:
        super().__init__(borrowed)
        self.yields = MPI.get_vendor()[0] == "Open MPI" and os.environ.get(YIELD) in ("1", "true")
        self.comm = comm.Dup()
        self._failures, self._farewells = comm.Dup(), comm.Dup()
        self._node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = comm.rank, comm.size
        self.local_rank, self.local_size = self._node.rank, self._node.size
        self._their_waits = array("q", [0])
        self._farewell = self._farewells.Irecv(self._their_waits, (self.rank - 1) % self.size)
        self._has_left = False
        self.allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        before_finalize(self.leave)

    def fellow_failures(self, mine: T, seconds: float) -> list[T] | None:
        return self._failures.allgather(mine) if _done(self._failures.Ibarrier(), seconds) else None

    def departed(self) -> int | None:
        if self._has_left or not self.allows_threads:  # the watchdog's thread calls this
            return None
        if self._farewell.Test() and self._their_waits[0] < self.waits:
            return (self.rank - 1) % self.size
        return None

    def leave(self) -> None:
        """Tell the next rank how far this one came, so that it never waits for more."""
        if self._has_left:
            return
        self._has_left = True
        waits = array("q", [self.waits])
        sent = self._farewells.Isend(waits, (self.rank + 1) % self.size)
        for request in (self._farewells.Ibarrier(), sent, self._farewell):
            _done(request, float("inf"))

    def abort(self, status: int) -> NoReturn:
        MPI.COMM_WORLD.Abort(status)

    def _bcast(self, obj: T, root: int) -> T:
        return _broadcast(self.comm, obj, root)

    def _gather(self, obj: T, root: int) -> list[T] | None:
        return _collect(self.comm, obj, root) or None

    def _allgather(self, obj: T) -> list[T]:
        return _collect(self.comm, obj, None)

    def _allgather_on_node(self, obj: T) -> list[T]:
        return _collect(self._node, obj, None)

    def _add_up(self, values: "np.ndarray") -> None:
        _complete(self.comm.Iallreduce(MPI.IN_PLACE, values))


def before_finalize(action: Callable[[], None]) -> None:
    """Run `action` at exit, or earlier if the host program ends MPI. The latest runs first."""
    atexit.register(lambda: None if MPI.Is_finalized() else action())
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: action()), True)


def _done(request: MPI.Request, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _broadcast(comm: MPI.Comm, obj: T, root: int) -> T:
    content = pickle.dumps(obj, -1) if comm.rank == root else b""
    size = array("q", [len(content)])
    _complete(comm.Ibcast(size, root))
    received = _broadcast_bytes(comm, content, size[0], root)
    return obj if comm.rank == root else pickle.loads(received)


def _collect(comm: MPI.Comm, obj: T, root: int | None) -> list[T]:
    content, sizes = pickle.dumps(obj, -1), array("q", bytes(8 * comm.size))
    size, wanted = array("q", [len(content)]), root in (None, comm.rank)
    _complete(comm.Iallgather(size, sizes))
    if sum(sizes) > _MOST_BYTES:
        parts = (_broadcast_bytes(comm, content, size, rank) for rank, size in enumerate(sizes))
        return [pickle.loads(part) for part in parts if wanted]
    joined = memoryview(bytearray(sum(sizes) if wanted else 0))
    into = (joined, sizes.tolist()) if wanted else None
    _complete(
        comm.Iallgatherv(content, into) if root is None else comm.Igatherv(content, into, root)
    )
    if not wanted:
        return []
    edges = accumulate(sizes, initial=0)
    return [pickle.loads(joined[start:stop]) for start, stop in pairwise(edges)]


def _broadcast_bytes(comm: MPI.Comm, content: bytes, size: int, root: int) -> memoryview:
    view = memoryview(content if comm.rank == root else bytearray(size))
    for start in range(0, size, _MOST_BYTES):
        _complete(comm.Ibcast(view[start : start + _MOST_BYTES], root))
    return view


def _complete(request: MPI.Request) -> None:
    while not request.Test():
        os.sched_yield()

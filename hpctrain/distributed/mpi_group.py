"""Ranks that talk through MPI. Importing this starts MPI, unless the host program has."""

import atexit
import os
import time
from array import array
from collections.abc import Callable
from typing import NoReturn, TypeVar

from mpi4py import MPI

from hpctrain.cluster.launcher import YIELD
from hpctrain.distributed import messages
from hpctrain.distributed.group import Group

T = TypeVar("T")


class MpiGroup(Group):
    """Works on copies of `comm`, so that its messages never meet the host program's."""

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
        # The watchdog's thread asks for departures, which a host program's MPI may forbid.
        self._allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        before_finalize(self.leave)

    def fellow_failures(self, mine: T, seconds: float) -> list[T] | None:
        return self._failures.allgather(mine) if _done(self._failures.Ibarrier(), seconds) else None

    def departed(self) -> int | None:
        if self._has_left or not self._allows_threads:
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
        return messages.bcast(self.comm, obj, root)

    def _gather(self, obj: T, root: int) -> list[T] | None:
        return messages.gather(self.comm, obj, root)

    def _allgather(self, obj: T) -> list[T]:
        return messages.allgather(self.comm, obj)

    def _allgather_on_node(self, obj: T) -> list[T]:
        return messages.allgather(self._node, obj)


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

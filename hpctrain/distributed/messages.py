"""Collectives on Python objects, as mpi4py has them, but of any size and without blocking in MPI.

While Horovod's thread polls, Open MPI puts a second thread that blocks to sleep for a whole time
slice. That makes a 50 microsecond collective take 4 milliseconds, so these poll too.
"""

import os
import pickle
from array import array
from itertools import accumulate, pairwise
from typing import TypeVar

from mpi4py import MPI

T = TypeVar("T")

_MOST_BYTES = 1 << 30  # MPI counts in 32 bits


def bcast(comm: MPI.Comm, obj: T, root: int) -> T:
    content = pickle.dumps(obj, -1) if comm.rank == root else b""
    size = array("q", [len(content)])
    _complete(comm.Ibcast(size, root))
    received = _broadcast_bytes(comm, content, size[0], root)
    return obj if comm.rank == root else pickle.loads(received)


def allgather(comm: MPI.Comm, obj: T) -> list[T]:
    return _collect(comm, obj, None)


def gather(comm: MPI.Comm, obj: T, root: int) -> list[T] | None:
    return _collect(comm, obj, root) or None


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
    edges = accumulate(sizes, initial=0) if wanted else ()
    return [pickle.loads(joined[start:stop]) for start, stop in pairwise(edges)]


def _broadcast_bytes(comm: MPI.Comm, content: bytes, size: int, root: int) -> memoryview:
    view = memoryview(content if comm.rank == root else bytearray(size))
    for start in range(0, size, _MOST_BYTES):
        _complete(comm.Ibcast(view[start : start + _MOST_BYTES], root))
    return view


def _complete(request: MPI.Request) -> None:
    while not request.Test():
        os.sched_yield()

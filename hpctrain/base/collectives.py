"""Work on several ranks that fails on all of them or on none, so that no rank is left waiting.

The reader, the gathered optimizers and the trainer share this. Nothing here imports MPI.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from hpctrain.base.errors import DataChanged, InputError, RowCountError, RunError, TooLittleData

T = TypeVar("T")

# From a rank and its error to the error that the other ranks raise, which must survive pickling.
Relay = Callable[[int, BaseException], Exception]


class PeerFailure(RunError):
    """The cause lies with another rank."""


class Communicator(Protocol):
    """The part of an mpi4py communicator that hpctrain uses."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def bcast(self, obj: Any, root: int = 0, /) -> Any: ...
    def gather(self, obj: T, root: int = 0, /) -> list[T] | None: ...
    def allgather(self, obj: T, /) -> list[T]: ...


class Team(Communicator, Protocol):
    """Ranks that can also sum an array in place."""

    def add_up(self, values: Any, /) -> None: ...


class Alone:
    """A communicator of one rank, without MPI."""

    rank, size = 0, 1

    def bcast(self, obj: T, root: int = 0) -> T:
        return obj

    def gather(self, obj: T, root: int = 0) -> list[T] | None:
        return [obj]

    def allgather(self, obj: T) -> list[T]:
        return [obj]


def _as_peer_failure(rank: int, error: BaseException) -> Exception:
    """Return the error for the other ranks to raise. Bad input keeps its type and message."""
    if isinstance(error, DataChanged | RowCountError | TooLittleData):
        return type(error)(str(error))
    if isinstance(error, InputError):
        return InputError(str(error))
    return PeerFailure(f"Rank {rank} failed: {error}")


def raise_together(
    comm: Communicator, error: BaseException | None, relay: Relay = _as_peer_failure
) -> None:
    """Raise on every rank if any has an error. The lowest such rank speaks for all. Collective."""
    relayed = None if error is None else relay(comm.rank, error)
    first = next((theirs for theirs in comm.allgather(relayed) if theirs is not None), None)
    if first is None:
        return
    if error is None or (isinstance(error, InputError) and str(error) != str(first)):
        raise first
    raise error


def run_on_all(comm: Communicator, work: Callable[[], T], relay: Relay = _as_peer_failure) -> T:
    """Do `work` on each rank and return its result. If any rank fails, all raise an error."""
    try:
        result = work()
    except (Exception, SystemExit) as error:
        raise_together(comm, error, relay)
        raise
    raise_together(comm, None)
    return result


def run_on_root(
    comm: Communicator, work: Callable[[], T], root: int = 0, relay: Relay = _as_peer_failure
) -> T:
    """Do `work` on the root, and give every rank its result or an error."""
    result = run_on_all(comm, lambda: work() if comm.rank == root else None, relay)
    return comm.bcast(result, root)

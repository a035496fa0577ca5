"""Work that the ranks of a communicator divide among them. Nothing here imports MPI."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from hpctrain.errors import InputError

T = TypeVar("T")


class Communicator(Protocol):
    """The part of an mpi4py communicator that hpctrain's reader uses."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def bcast(self, obj: Any, root: int = 0) -> Any: ...
    def allgather(self, sendobj: Any) -> list[Any]: ...


class Alone:
    """A communicator of one rank, without MPI."""

    rank, size = 0, 1

    def bcast(self, obj: T, root: int = 0) -> T:
        return obj

    def allgather(self, sendobj: T) -> list[T]:
        return [sendobj]


def on_every_rank(comm: Communicator, work: Callable[[], T]) -> list[T]:
    """Every rank's result. Bad input that one rank finds is raised on all, so none waits."""
    return [_raised(outcome) for outcome in comm.allgather(_outcome(work))]


def on_first_rank(comm: Communicator, work: Callable[[], T]) -> T:
    """Rank 0's result, or its InputError, on every rank."""
    return _raised(comm.bcast(_outcome(work) if comm.rank == 0 else None))


def _outcome(work: Callable[[], T]) -> T | InputError:
    try:
        return work()
    except InputError as error:
        return error


def _raised(outcome: T | InputError) -> T:
    if isinstance(outcome, InputError):
        raise outcome
    return outcome

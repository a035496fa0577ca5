"""Send work to the root and its result back, so that an error anywhere is raised everywhere."""

import pickle
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from hpctrain.errors import InputError

Part = TypeVar("Part")
Result = TypeVar("Result")


class Communicator(Protocol):
    """The part of an mpi4py communicator that gathered optimizers use."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, obj: Any, root: int, /) -> Any: ...
    def bcast(self, obj: Any, root: int, /) -> Any: ...


def through_root(
    comm: Communicator | None,
    root: int,
    contribute: Callable[[], Part],
    combine: Callable[[list[Part]], Result],
) -> Result:
    """Every rank contributes, the root combines, and every rank gets the result."""
    if comm is None or comm.size == 1:
        return combine([contribute()])
    part: Part | Exception
    try:
        part = contribute()
    except InputError as error:
        part = InputError(f"On rank {comm.rank}: {error}")
    except Exception as error:
        part = _portable(error)
    parts = comm.gather(part, root)
    if comm.rank != root:
        return _raised(comm.bcast(None, root))
    try:
        result = combine([_raised(part) for part in parts])
    except Exception as error:
        comm.bcast(_portable(error), root)
        raise
    comm.bcast(result, root)
    return result


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, and otherwise its words."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _raised(outcome: Result | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

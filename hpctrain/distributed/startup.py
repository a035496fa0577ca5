"""Finds the other ranks, and starts MPI if that is needed."""

import os
import sys
import time
from functools import cache
from typing import Any, NoReturn

from hpctrain.base.errors import InputError
from hpctrain.cluster.launcher import (
    UNCOUNTED,
    YIELD,
    Launcher,
    find_launcher,
    mismatch,
    offers_pmi,
)
from hpctrain.distributed import cores, failure, watchdog
from hpctrain.distributed.group import Group

# Over TCP, the handshake for a message above the eager limit queues behind the data that flows the
# other way, which halves the speed of buckets. Open MPI reads these as it starts.
_TCP_LIMITS = ("eager_limit", "rndv_eager_limit", "max_send_size")
_TUNING = {YIELD: "1"} | {f"OMPI_MCA_btl_tcp_{name}": str(5 << 20) for name in _TCP_LIMITS}


def join(comm: object = None) -> Group:
    """Return the group of an mpi4py communicator, or else of all launched ranks. Collective."""
    if comm is None:
        return _launched()
    from mpi4py import MPI

    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise InputError(f"comm must be an mpi4py communicator that holds this rank, not {comm!r}.")
    group = comm.Get_attr(_group_key())
    if not isinstance(group, Group):
        group = _over_mpi(comm, borrowed=True) if comm.size > 1 else Group(borrowed=True)
        comm.Set_attr(_group_key(), group)
    return group


@cache
def _group_key() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval()


@cache
def _launched() -> Group:
    launcher = find_launcher()
    host_has_mpi = _mpi_is_running()
    if launcher.name == "torchrun" and launcher.tasks > 1:
        from hpctrain.distributed.torch_group import TorchGroup

        return _guarded(TorchGroup())
    if not host_has_mpi:
        may_be_more = launcher.name in UNCOUNTED or (
            launcher.name == "none" and "PMIX_RANK" in os.environ
        )
        if launcher.tasks == 1 and not may_be_more:
            return Group()
        if launcher.name == "srun" and not offers_pmi():
            _refuse(launcher, mismatch(launcher, 1))  # Open MPI would crash on starting
        for name, value in _TUNING.items():
            os.environ.setdefault(name, value)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        _refuse(launcher, f"mpi4py cannot start ({reason}). Load your MPI module in the job.")
    if MPI.COMM_WORLD.size < launcher.tasks:
        _refuse(launcher, mismatch(launcher, MPI.COMM_WORLD.size))
    if MPI.COMM_WORLD.size == 1:
        return Group()
    group = _over_mpi(MPI.COMM_WORLD, borrowed=False)
    if not host_has_mpi:
        cores.bind(group)
    return group


def _mpi_is_running() -> bool:
    mpi, horovod = sys.modules.get("mpi4py.MPI"), sys.modules.get("horovod.torch")
    return bool((mpi and mpi.Is_initialized()) or (horovod and horovod.is_initialized()))


def _over_mpi(comm: Any, borrowed: bool) -> Group:
    from hpctrain.distributed.mpi_group import MpiGroup

    # The first such call on a communicator holds the interpreter lock, and so stops the watchdog.
    comm.allreduce(0)
    return _guarded(MpiGroup(comm, borrowed))


def _guarded(group: Group) -> Group:
    failure.guard_uncaught_errors(group)
    watchdog.start(group)
    return group


def _refuse(launcher: Launcher, message: str) -> NoReturn:
    """End tasks that cannot reach each other. The first prints `message`, and the others wait.

    Without a task count, task 0 may not know that there are others, so task 1 prints it too.
    """
    if launcher.task == (1 if launcher.name in UNCOUNTED and launcher.task else 0):
        raise InputError(message)
    time.sleep(2)
    raise SystemExit(2)

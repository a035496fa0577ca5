"""The exchange through `hvd.DistributedOptimizer`.

Horovod's wrapper rebuilds the optimizer that it is given, and reduces before the row count is
known. So it wraps a carrier whose one gradient is the flat buffer, and never the user's optimizer.
"""

import itertools
import os
from types import ModuleType

import torch
from torch.optim.optimizer import ParamsT

from hpctrain._torch_compat import LeanOptimizer, start_horovod_sum
from hpctrain.distributed.backends import AllReduce, Backend
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError


def import_horovod() -> ModuleType:
    try:
        import horovod.torch as hvd

        if not hvd.mpi_built():
            raise ImportError("it was built without MPI")
    except Exception as error:
        raise InputError(
            f"Horovod is installed but does not load: {str(error).splitlines()[0]}. "
            "Rebuild it with `hpctrain install-horovod`, or set backend to mpi."
        ) from None
    return hvd


class HorovodBackend(Backend):
    # Horovod serves one communicator at a time, and knows tensors by name.
    _serving: Group | None = None
    _numbers = itertools.count()
    _stays = False

    def __init__(self, name: str, group: Group) -> None:
        super().__init__(name, group)
        self._hvd = group.run_on_all(import_horovod)
        if HorovodBackend._serving is not group:
            group.wait("Horovod's start", self._start, group)
            HorovodBackend._serving, HorovodBackend._numbers = group, itertools.count()
        self.reaches_gpus = bool(self._hvd.nccl_built())

    def keep(self) -> None:
        HorovodBackend._stays = True

    def close(self) -> None:
        if HorovodBackend._serving is self.group and not HorovodBackend._stays:
            self.group.allgather(None)  # the first rank to shut it down does so for all
            self._hvd.shutdown()
            HorovodBackend._serving = None

    def _start(self, group: Group) -> None:
        from mpi4py import MPI

        from hpctrain.distributed.mpi_group import MpiGroup, before_finalize

        assert isinstance(group, MpiGroup)
        hvd = self._hvd
        if HorovodBackend._serving is not None:
            raise InputError("Horovod already serves another communicator. Use backend mpi here.")
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise InputError(
                "Horovod needs MPI started with MPI_THREAD_MULTIPLE. Do that, or use backend mpi."
            )
        HorovodBackend._stays = hvd.is_initialized()  # then it is the host program's
        if not hvd.is_initialized():
            # Horovod's thread polls. With no pause it answers at once, but it would starve the
            # computing thread unless MPI gives up the core while it waits.
            if group.yields:
                os.environ.setdefault("HOROVOD_CYCLE_TIME", "0")
            os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # the watchdog says more
            hvd.init(group.comm)
        if (hvd.rank(), hvd.size()) != (group.rank, group.size):
            raise InputError(
                f"Horovod sees {hvd.size()} ranks where MPI sees {group.size}. Run `hpctrain "
                "install-horovod` with this MPI loaded, or use backend mpi."
            )
        # A rank that shut Horovod down first would make the others fail in its place.
        before_finalize(hvd.shutdown)
        before_finalize(group.leave)

    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        hvd = self._hvd
        carried = torch.nn.Parameter(flat)
        carried.grad = flat
        name = f"hpctrain.{next(HorovodBackend._numbers)}"
        carrier = hvd.DistributedOptimizer(_Carrier([carried]), [(name, carried)], op=hvd.Sum)

        def sum_over_ranks() -> None:
            # Horovod's own wait would hold the interpreter lock, and with it the watchdog and
            # the threads that read ahead.
            handle = start_horovod_sum(carrier, carried)
            while handle is not None and not hvd.poll(handle):
                os.sched_yield()
            carrier.synchronize()

        return sum_over_ranks


class _Carrier(LeanOptimizer):
    def __init__(self, params: ParamsT) -> None:
        LeanOptimizer.__init__(self, params, {})

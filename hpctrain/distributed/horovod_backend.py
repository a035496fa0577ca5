"""The exchange through `hvd.DistributedOptimizer`.

Horovod's wrapper rebuilds the optimizer that it is given, and reduces before the row count is
known. So it wraps a carrier whose one gradient is the flat buffer, and never the user's optimizer.
"""

import itertools
import os
import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import LeanOptimizer, start_horovod_sum
from hpctrain.cluster.device import gpu_type
from hpctrain.distributed.backends import AllReduce, Backend, Channel, Start, Transfer, poll
from hpctrain.distributed.group import Group
from hpctrain.distributed.mpi_backend import mpi_channel

_CYCLE, _FUSION = "HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"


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


def horovod_reaches(device_type: str | None) -> bool:
    """Return whether Horovod sums on such GPUs directly. It does so only through NCCL or RCCL."""
    return device_type == "cuda" and bool(import_horovod().nccl_built())


class HorovodBackend(Backend):
    """Sums through Horovod, which reaches GPUs only if it was built with NCCL."""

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
        self.reaches_gpus = horovod_reaches(gpu_type())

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
            if group.yields and _FUSION not in os.environ:
                os.environ.setdefault(_CYCLE, "0")
            os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # the watchdog says more
            # Joined buckets would be summed in an order that depends on timing.
            os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")
            # With both of these set, Horovod 0.28.1 crashes when it is started a second time.
            HorovodBackend._stays = {_CYCLE, _FUSION} <= os.environ.keys()
            hvd.init(group.comm)
        if (hvd.rank(), hvd.size()) != (group.rank, group.size):
            raise InputError(
                f"Horovod sees {hvd.size()} ranks where MPI sees {group.size}. Run `hpctrain "
                "install-horovod` with this MPI loaded, or use backend mpi."
            )
        # A rank that shut Horovod down first would make the others fail in its place.
        before_finalize(partial(_shut_down, hvd, threading.get_ident()))
        before_finalize(group.leave)

    def _all_reduce(self, flat: Tensor) -> AllReduce:
        hvd, carried = self._hvd, torch.nn.Parameter(flat)
        carried.grad = flat
        carrier = hvd.DistributedOptimizer(_Carrier([carried]), [(_name(), carried)], op=hvd.Sum)

        def sum_over_ranks() -> None:
            if (handle := start_horovod_sum(carrier, carried)) is not None:
                poll(partial(hvd.poll, handle))
            carrier.synchronize()

        return sum_over_ranks

    def _channel(self, name: str, device: torch.device) -> Channel:
        channel = HorovodChannel(self.group, self._hvd)
        if device.type != "cpu":
            return channel
        return _BesideMpi(self.group, channel, mpi_channel(self.group, name))


class HorovodChannel(Channel):
    """A channel on Horovod, which matches collectives by their names, in any order."""

    def __init__(self, group: Group, hvd: ModuleType) -> None:
        super().__init__(group)
        self._hvd = hvd

    def all_reduce(self, flat: Tensor) -> Start:
        """Prepare the sum as a group of one tensor, which Horovod then fuses with no other."""
        return self._started(partial(self._hvd.grouped_allreduce_async_, [flat], op=self._hvd.Sum))

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        swap = partial(self._hvd.alltoall_async, outgoing)
        return self._started(swap, lambda received: incoming.copy_(received[0]))

    def all_gather(self, flat: Tensor) -> Start:
        return self._started(partial(self._hvd.allgather_async, self.share(flat)), flat.copy_)

    def _started(self, collective: Callable[..., int], take: Callable[[Any], object] = id) -> Start:
        hvd, name = self._hvd, _name()

        def start() -> Transfer:
            handle = collective(name=name)
            is_done = partial(hvd.poll, handle)
            # Horovod's own wait would hold the interpreter lock, and with it the watchdog and the
            # threads that read ahead.
            polled = Transfer(is_done, partial(poll, is_done))
            return polled.then(lambda: take(hvd.synchronize(handle)))

        return start


class _BesideMpi(Channel):
    """A channel for CPUs on which Horovod does the all-reduces, and MPI the other collectives.

    Horovod runs one collective at a time and negotiates each, which leaves a link idle in between.
    """

    def __init__(self, group: Group, horovod: Channel, mpi: Channel) -> None:
        super().__init__(group)
        self._horovod, self._mpi = horovod, mpi

    def all_reduce(self, flat: Tensor) -> Start:
        return self._horovod.all_reduce(flat)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        return self._mpi.all_to_all(outgoing, incoming)

    def all_gather(self, flat: Tensor) -> Start:
        return self._mpi.all_gather(flat)


def _shut_down(hvd: ModuleType, starter: int) -> None:
    """Shut Horovod down, unless the caller is Horovod's own thread.

    That thread ends MPI, and so comes here, if a script's `hvd.init()` started MPI.
    """
    if threading.get_ident() in (starter, threading.main_thread().ident):
        hvd.shutdown()


def _name() -> str:
    return f"hpctrain.{next(HorovodBackend._numbers)}"


class _Carrier(LeanOptimizer):
    def __init__(self, params: ParamsT) -> None:
        LeanOptimizer.__init__(self, params, {})

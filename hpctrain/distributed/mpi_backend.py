"""The exchange through MPI itself."""

import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hpctrain.distributed.backends import AllReduce, Backend, Channel, Start, Transfer, poll
from hpctrain.distributed.group import Group

if TYPE_CHECKING:
    from mpi4py import MPI

_SECONDS_BETWEEN_CALLS = 0.0005


class MpiBackend(Backend):
    def _all_reduce(self, flat: Tensor) -> AllReduce:
        from mpi4py import MPI

        assert self.group.comm is not None
        return partial(self.group.comm.Allreduce, MPI.IN_PLACE, flat.numpy())

    def _channel(self, name: str, device: torch.device) -> Channel:
        return mpi_channel(self.group, name)


class _MpiChannel(Channel):
    def __init__(self, group: Group) -> None:
        from mpi4py import MPI

        super().__init__(group)
        assert group.comm is not None
        self._comm, self._in_place = group.wait("a channel's start", group.comm.Dup), MPI.IN_PLACE
        self._progress = _progress()

    def all_reduce(self, flat: Tensor) -> Start:
        return self._started(self._comm.Iallreduce, self._in_place, flat.numpy())

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        return self._started(self._comm.Ialltoall, outgoing.numpy(), incoming.numpy())

    def all_gather(self, flat: Tensor) -> Start:
        return self._started(self._comm.Iallgather, self._in_place, flat.numpy())

    def _started(self, collective: Callable[..., "MPI.Request"], *buffers: object) -> Start:
        return lambda: self._progress.follow(collective(*buffers))


class _Progress:
    """A thread that keeps calling MPI, which over TCP moves messages only inside its own calls."""

    def __init__(self) -> None:
        from mpi4py import MPI

        from hpctrain.distributed.mpi_group import before_finalize

        self._requests: list[MPI.Request] = []
        self._lock, self._has_work, self._has_ended = threading.Lock(), threading.Event(), False
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:  # which a host program's MPI may not be
            threading.Thread(target=self._keep_moving, daemon=True).start()
            before_finalize(self._end)

    def follow(self, request: "MPI.Request") -> Transfer:
        with self._lock:
            self._requests = [*filter(None, self._requests), request]  # a finished one is false
            self._has_work.set()
        is_done = partial(self._test, request)
        return Transfer(lambda: not request or is_done(), partial(poll, is_done))

    def _test(self, request: "MPI.Request") -> bool:
        with self._lock:  # two threads must not test one request at once
            return request.Test()

    def _keep_moving(self) -> None:
        while self._has_work.wait():
            time.sleep(_SECONDS_BETWEEN_CALLS)
            with self._lock:
                if self._has_ended:
                    return
                if all(request.Test() for request in self._requests):
                    self._has_work.clear()

    def _end(self) -> None:
        with self._lock:
            self._has_ended = True


_progress = cache(_Progress)


@cache
def mpi_channel(group: Group, name: str) -> Channel:
    return _MpiChannel(group)

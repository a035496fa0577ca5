"""Ranks that torchrun started, which have no MPI between them."""

import atexit
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hpctrain.base.collectives import PeerFailure
from hpctrain.distributed.group import Group

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=365)  # the watchdog decides when to give up


def is_lost_connection(error: RuntimeError) -> bool:
    """Return whether Gloo's error means a lost connection, for which it has no error type."""
    signs = ("by peer", "Broken pipe", "No route to host", "Connection timed out")
    return any(sign in str(error) for sign in signs)


class TorchGroup(Group):
    def __init__(self) -> None:
        super().__init__()
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._objects = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._failures = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        hosts = self._allgather(socket.gethostname())
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.local_rank, self.local_size = self._neighbours.index(self.rank), len(self._neighbours)
        atexit.register(self._close)

    def _close(self) -> None:
        """Join Gloo's threads. One that frees a tensor while Python exits aborts the process."""
        if dist.is_initialized():
            for group in (self._objects, self._failures):
                with suppress(ValueError):  # the host program has started torch.distributed anew
                    dist.destroy_process_group(group)
        del self._objects, self._failures

    def wait(self, name: str, collective: Callable[..., T], *arguments: object) -> T:
        try:
            return super().wait(name, collective, *arguments)
        except RuntimeError as error:
            if not is_lost_connection(error):
                raise
            raise PeerFailure(
                f"another rank has died, perhaps killed or out of memory, while rank {self.rank} "
                f"waited in {name} during {self.phase}."
            ) from None

    def fellow_failures(self, mine: T, seconds: float) -> list[T] | None:
        arrival = dist.barrier(self._failures, async_op=True)
        assert arrival is not None
        deadline = time.monotonic() + seconds
        while not arrival.is_completed():
            if time.monotonic() > deadline:
                return None
            time.sleep(0.002)
        everyone: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(everyone, mine, self._failures)
        except RuntimeError:  # the barrier ended because a rank is gone
            return None
        return everyone

    def _bcast(self, obj: T, root: int) -> T:
        holder = [obj]
        dist.broadcast_object_list(holder, root, self._objects)
        return holder[0]

    def _gather(self, obj: T, root: int) -> list[T] | None:
        everyone: list[Any] | None = [None] * self.size if self.rank == root else None
        dist.gather_object(obj, everyone, root, self._objects)
        return everyone

    def _allgather(self, obj: T) -> list[T]:
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, obj, self._objects)
        return everyone

    def _allgather_on_node(self, obj: T) -> list[T]:
        everyone = self._allgather(obj)
        return [everyone[rank] for rank in self._neighbours]

    def _add_up(self, values: np.ndarray) -> None:
        dist.all_reduce(torch.from_numpy(values), group=self._objects)

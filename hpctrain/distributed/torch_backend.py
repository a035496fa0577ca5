"""The exchange through Gloo on CPUs and NCCL or XCCL on GPUs, unseen by the host program."""

import atexit
import socket
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.torch_compat import all_gather_into, has_reduce_scatter, reduce_scatter_into
from hpctrain.cluster.device import device_of, gpu_type, has_collective_library
from hpctrain.distributed.backends import AllReduce, Backend, Channel, Start, Transfer
from hpctrain.distributed.group import Group
from hpctrain.distributed.torch_group import NO_TIMEOUT, is_lost_connection


class TorchBackend(Backend):
    def __init__(self, name: str, group: Group) -> None:
        super().__init__(name, group)
        self.reaches_gpus = has_collective_library(gpu_type())

    def _all_reduce(self, flat: Tensor) -> AllReduce:
        start = self._channel("sums", flat.device).all_reduce(flat)
        return lambda: start().wait()

    def _channel(self, name: str, device: torch.device) -> Channel:
        return _TorchChannel(self.group, name, device.type)


class _TorchChannel(Channel):
    def __init__(self, group: Group, name: str, device_type: str) -> None:
        super().__init__(group)
        self._on_gpus = device_type != "cpu"
        # The threads of a process group must end before Python does, so only the cache holds it.
        self._ranks = partial(_process_group, group, "all" if self._on_gpus else name, device_type)
        self._ranks()

    def all_reduce(self, flat: Tensor) -> Start:
        return self._started(lambda: self._ranks().allreduce([flat]))

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        return self._started(lambda: self._ranks().alltoall_base(incoming, outgoing, [], []))

    def all_gather(self, flat: Tensor) -> Start:
        return self._started(lambda: all_gather_into(self._ranks(), flat, self.share(flat)))

    def reduce_scatter(self, flat: Tensor, room: Tensor | None = None) -> Start:
        if not (self._on_gpus and has_reduce_scatter(self._ranks())):  # Gloo's sums all of `flat`
            return super().reduce_scatter(flat, room)
        return self._started(lambda: reduce_scatter_into(self._ranks(), self.share(flat), flat))

    def _started(self, collective: Callable[[], Any]) -> Start:
        def start() -> Transfer:
            work = collective()
            # NCCL needs one order over all channels, so its timing must steer nothing.
            return Transfer(bool if self._on_gpus else work.is_completed, partial(self._wait, work))

        return start

    def _wait(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            # If the other's process has died, the launcher ends this one. If its node has, the
            # job must come back, and the watchdog sees to that as it does for MPI's collectives.
            if is_lost_connection(error) and self._group.comm and self._group.come_back:
                self._group.wait_to_be_ended()
            raise
        if self._on_gpus:
            # Only the GPU's stream waits now. The host blocks at its next read, wherever that is.
            self._group.queued.append(work.is_completed)


@cache
def _process_group(group: Group, name: str, device_type: str) -> Any:
    atexit.register(_process_group.cache_clear)
    atexit.register(group.queued.clear)
    device = device_of(torch.device(device_type))
    return device.process_group(new_store(group), group.rank, group.size, NO_TIMEOUT)


def new_store(group: Group) -> Any:
    """Return a store of torch's through which these ranks can meet. Collective."""
    import torch.distributed as dist

    one_node = not group.spans_nodes
    address = None
    if group.rank == 0:
        server = socket.create_server(("127.0.0.1" if one_node else "", 0))
        address = ("127.0.0.1" if one_node else socket.gethostname(), server.getsockname()[1])
    host, port = group.bcast(address)
    descriptor = server.detach() if group.rank == 0 else None
    # Before torch 2.8, a store with libuv takes no socket of ours.
    options: dict[str, Any] = {"master_listen_fd": descriptor, "use_libuv": False}
    return dist.TCPStore(host, port, group.size, group.rank == 0, **options)

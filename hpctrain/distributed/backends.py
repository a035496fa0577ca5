"""Ways to sum a flat tensor over the ranks: the base, MPI's and torch's."""

import atexit
import socket
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from hpctrain._torch_compat import nccl_options
from hpctrain.distributed.group import Group

# MPI sums a large buffer over twice as fast in pieces, whose scratch space stays in the cache.
# They grow with the ranks, as does the latency that each one pays.
_PIECE_BYTES_PER_RANK = 2 << 20

# Sums one tensor, always the same, in place.
AllReduce = Callable[[], object]


class Backend:
    """One rank has nothing to exchange. Subclasses supply `_all_reduce`."""

    reaches_gpus = False

    def __init__(self, name: str, group: Group) -> None:
        self.name, self.group = name, group

    def all_reduce(self, flat: torch.Tensor) -> AllReduce:
        """A function that sums `flat` over the ranks. Making and calling it are collective."""
        if self.group.size == 1:
            return lambda: None
        if flat.is_cpu:
            return partial(self.group.wait, "the gradient exchange", self._in_pieces(flat))
        if self.reaches_gpus:
            queue = self._all_reduce(flat)

            def sum_on_device() -> None:
                queue()  # NCCL only queues the sum, and the watchdog must see the wait for it
                torch.cuda.current_stream(flat.device).synchronize()

            return partial(self.group.wait, "the gradient exchange", sum_on_device)
        on_host = torch.empty_like(flat, device="cpu", pin_memory=True)
        sum_on_host = self.all_reduce(on_host)

        def sum_through_host() -> None:
            on_host.copy_(flat)
            sum_on_host()
            flat.copy_(on_host)

        return sum_through_host

    def keep(self) -> None:
        """Stay usable after `close`, until the program ends."""

    def close(self) -> None:
        """Stop whatever would go on running beside the caller's code. Collective."""

    def _in_pieces(self, flat: torch.Tensor) -> AllReduce:
        pieces = flat.split(_PIECE_BYTES_PER_RANK * self.group.size // flat.element_size())
        sums = [self._all_reduce(piece) for piece in pieces]
        return sums[0] if len(sums) == 1 else lambda: [sum_piece() for sum_piece in sums]

    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        raise NotImplementedError


class MpiBackend(Backend):
    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        from mpi4py import MPI

        assert self.group.comm is not None
        return partial(self.group.comm.Allreduce, MPI.IN_PLACE, flat.numpy())


class TorchBackend(Backend):
    """Gloo on CPUs and NCCL on GPUs, in process groups that the host program never sees."""

    reaches_gpus = True

    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        ranks = partial(_process_group, self.group, flat.is_cuda)
        ranks()
        return lambda: ranks().allreduce([flat]).wait()


@cache
def _process_group(group: Group, on_gpus: bool) -> Any:
    import torch.distributed as dist

    from hpctrain.distributed.torch_group import NO_TIMEOUT

    atexit.register(_process_group.cache_clear)  # its threads must end before Python does
    one_node = group.local_size == group.size
    address = None
    if group.rank == 0:
        server = socket.create_server(("127.0.0.1" if one_node else "", 0))
        address = ("127.0.0.1" if one_node else socket.gethostname(), server.getsockname()[1])
    host, port = group.bcast(address)
    descriptor = server.detach() if group.rank == 0 else None
    store = dist.TCPStore(host, port, group.size, group.rank == 0, master_listen_fd=descriptor)
    if on_gpus:
        return dist.ProcessGroupNCCL(store, group.rank, group.size, nccl_options(NO_TIMEOUT))
    return dist.ProcessGroupGloo(store, group.rank, group.size, NO_TIMEOUT)

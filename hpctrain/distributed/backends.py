"""The three ways to sum a flat tensor over the ranks."""

import atexit
import importlib.util
import socket
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, near_choices

NAMES = ("auto", "horovod", "mpi", "torch")
# MPI sums a large buffer over twice as fast in pieces, whose scratch space stays in the cache.
# They grow with the ranks, as does the latency that each one pays.
_PIECE_BYTES_PER_RANK = 2 << 20

# Sums one tensor, always the same, in place.
AllReduce = Callable[[], Any]


class Backend:
    """One rank has nothing to exchange. Subclasses supply `_summer`."""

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
        return lambda: (on_host.copy_(flat), sum_on_host(), flat.copy_(on_host))

    def keep(self) -> None:
        """Stay usable after `rest_backends`, until the program ends."""

    def _in_pieces(self, flat: torch.Tensor) -> AllReduce:
        pieces = flat.split(_PIECE_BYTES_PER_RANK * self.group.size // flat.element_size())
        all_reduces = [self._all_reduce(piece) for piece in pieces]
        return (
            all_reduces[0]
            if len(all_reduces) == 1
            else lambda: [all_reduce() for all_reduce in all_reduces]
        )

    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        raise NotImplementedError


class MpiBackend(Backend):
    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        from mpi4py import MPI

        return partial(self.group.comm.Allreduce, MPI.IN_PLACE, flat.numpy())  # type: ignore[attr-defined]


class TorchBackend(Backend):
    """Gloo on CPUs and NCCL on GPUs, in process groups that the host program never sees."""

    reaches_gpus = True

    def _all_reduce(self, flat: torch.Tensor) -> AllReduce:
        ranks = partial(_process_group, self.group, flat.is_cuda)
        ranks()
        return lambda: ranks().allreduce([flat]).wait()


def start_backend(name: str, group: Group) -> Backend:
    """Collective, and cheap after the first time."""
    if name not in NAMES:
        raise InputError(f"There is no backend {name!r}. {near_choices(name, NAMES)}")
    has_mpi = group.size == 1 or hasattr(group, "comm")
    installed = importlib.util.find_spec("horovod") is not None
    if name == "auto":
        name = "torch" if not has_mpi else "horovod" if installed and not group.borrowed else "mpi"
    if len(set(names := group.allgather(name))) > 1:
        raise InputError(
            f"The ranks differ in their backend: {' and '.join(sorted(set(names)))}. "
            "Give them one Python environment, or set backend."
        )
    if name != "torch" and not has_mpi:
        raise InputError(f"The {name} backend needs mpirun or srun. Under torchrun, use torch.")
    if name == "horovod" and not installed:
        raise InputError("Horovod is not installed. Run `hpctrain install-horovod`, or use mpi.")
    if group.size == 1:
        return Backend(name, group)
    if name == "horovod":
        from hpctrain.distributed.horovod_backend import HorovodBackend

        return HorovodBackend(name, group)
    return (MpiBackend if name == "mpi" else TorchBackend)(name, group)


def rest_backends(group: Group) -> None:
    """Stop Horovod's thread, which would otherwise poll beside the caller's code. Collective."""
    if module := sys.modules.get("hpctrain.distributed.horovod_backend"):
        module.HorovodBackend.rest(group)


def import_horovod() -> Any:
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
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = NO_TIMEOUT
        return dist.ProcessGroupNCCL(store, group.rank, group.size, options)
    return dist.ProcessGroupGloo(store, group.rank, group.size, NO_TIMEOUT)

"""The table of backends, and the choice among them."""

import importlib.util

import torch

from hpctrain.base.errors import InputError, near_choices
from hpctrain.cluster.device import CPU, device_of, has_collective_library
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.distributed.horovod_backend import HorovodBackend, horovod_reaches
from hpctrain.distributed.mpi_backend import MpiBackend
from hpctrain.distributed.torch_backend import TorchBackend

BACKENDS = {"horovod": HorovodBackend, "mpi": MpiBackend, "torch": TorchBackend}


def start_backend(name: str, group: Group, device: torch.device = CPU.torch_device) -> Backend:
    """Start the named backend, or for `auto` the best one for tensors on `device`.

    This is collective, and cheap if repeated.
    """
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"There is no backend {name!r}. {near_choices(name, ['auto', *BACKENDS])}")
    has_mpi = group.size == 1 or group.comm is not None
    installed = importlib.util.find_spec("horovod") is not None
    name = _chosen(name, group, device, installed and not group.borrowed)
    if len(set(names := group.allgather(name))) > 1:
        raise InputError(
            f"The ranks differ in their backend: {' and '.join(sorted(set(names)))}. "
            "Give them one Python environment, or set backend."
        )
    if name != "torch" and not has_mpi:
        raise InputError(f"The {name} backend needs mpirun or srun. Under torchrun, use torch.")
    if name == "horovod" and not installed:
        raise InputError("Horovod is not installed. Run `hpctrain install-horovod`, or use mpi.")
    return (BACKENDS[name] if group.size > 1 else Backend)(name, group)


def _chosen(name: str, group: Group, device: torch.device, has_horovod: bool) -> str:
    """Return `name`, or for `auto` the first of Horovod, torch and MPI to reach the device."""
    gpus = [gpu for gpu in group.allgather(device_of(device).unique_id()) if gpu]

    def choose() -> str:
        if name != "auto":
            return name
        if group.size > 1 and group.comm is None:
            return "torch"
        if group.size > 1 and device.type != "cpu":
            if len(set(gpus)) < len(gpus):  # NCCL refuses ranks that share a GPU
                return "mpi"
            if has_horovod and horovod_reaches(device.type):
                return "horovod"
            if has_collective_library(device.type):
                return "torch"
        return "horovod" if has_horovod else "mpi"

    return group.run_on_all(choose)

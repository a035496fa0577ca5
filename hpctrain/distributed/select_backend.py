"""The table of backends, and the choice among them."""

import importlib.util

from hpctrain.base.errors import InputError, near_choices
from hpctrain.cluster.device import has_amd_gpus
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.distributed.horovod_backend import HorovodBackend
from hpctrain.distributed.mpi_backend import MpiBackend
from hpctrain.distributed.torch_backend import TorchBackend

BACKENDS = {"horovod": HorovodBackend, "mpi": MpiBackend, "torch": TorchBackend}


def start_backend(name: str, group: Group) -> Backend:
    """Start the named backend, or the best one for `auto`. Collective, and cheap if repeated."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"There is no backend {name!r}. {near_choices(name, ['auto', *BACKENDS])}")
    has_mpi = group.size == 1 or group.comm is not None
    installed = importlib.util.find_spec("horovod") is not None
    # Horovod is built for NVIDIA's GPUs or for none, and torch reaches AMD's through RCCL.
    if name == "auto" and has_mpi and not has_amd_gpus():
        name = "horovod" if installed and not group.borrowed else "mpi"
    elif name == "auto":
        name = "torch"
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

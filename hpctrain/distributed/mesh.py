"""The device mesh that torch's FSDP2 needs, over the ranks of a job."""

import atexit
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.distributed.torch_backend import new_store
from hpctrain.distributed.torch_group import NO_TIMEOUT


@lru_cache(maxsize=1)
def mesh_of(group: Group, device: torch.device) -> Any:
    """Return the mesh, which lasts as long as the process. Collective.

    A mesh needs torch's default process group. The host program's own is used if it has one.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if not dist.is_initialized():
        place = {"rank": group.rank, "world_size": group.size, "timeout": NO_TIMEOUT}
        dist.init_process_group("gloo", store=new_store(group), **place)  # type: ignore[arg-type]
        atexit.register(_close)
    if (dist.get_rank(), dist.get_world_size()) != (group.rank, group.size):
        raise InputError(
            "torch.distributed has been started with other ranks than this job's. Pass the model "
            "through fully_shard yourself, with a mesh of the job's ranks."
        )
    backend = dist.get_default_backend_for_device(device)
    # The watchdog decides when to give up.
    return DeviceMesh.from_group(dist.new_group(timeout=NO_TIMEOUT, backend=backend), device.type)


def _close() -> None:
    """Join Gloo's threads. One that frees a tensor while Python exits aborts the process."""
    mesh_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()

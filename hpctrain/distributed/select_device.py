"""Gives each rank its device, and makes sure that all ranks have the same kind."""

import socket

from hpctrain.base.errors import InputError, listing
from hpctrain.cluster.device import Device, choose_device, has_caller_chosen
from hpctrain.cluster.launcher import rank_on_node
from hpctrain.distributed.group import Group


def take_device(setting: str, group: Group) -> Device:
    """Return this rank's device for the setting `device`, and make it current. Collective."""
    # Who has chosen the first GPU looks like one who has not chosen, so one rank speaks for all.
    is_chosen = any(group.allgather(has_caller_chosen()))
    device = group.run_on_all(lambda: choose_device(setting, None if is_chosen else _place(group)))
    require_one_kind(group, device.torch_device.type)
    return device


def require_one_kind(group: Group, device_type: str) -> None:
    """Refuse ranks on different types of device, whose collectives would not meet. Collective."""
    ranks_on: dict[str, list[str]] = {}
    for rank, (kind, host) in enumerate(group.allgather((device_type, socket.gethostname()))):
        ranks_on.setdefault(kind, []).append(f"rank {rank} on {host}")
    if len(ranks_on) > 1:
        found = "; ".join(f"{kind} for {listing(ranks, 3)}" for kind, ranks in ranks_on.items())
        raise InputError(
            f"The ranks differ in their device: {found}. Give every rank a GPU, or use the CPU "
            "on all."
        )


def _place(group: Group) -> int:
    """Return this rank's number on its node, where other communicators may have ranks too."""
    among_all = rank_on_node() if group.borrowed else None
    return group.local_rank if among_all is None else among_all

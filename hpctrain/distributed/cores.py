"""Each rank's share of its node's cores."""

import os
from collections import Counter

import psutil

from hpctrain.distributed.group import Group

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def bind(group: Group) -> None:
    """Give ranks that the launcher left on the same cores their own, if those divide evenly."""
    cores = _allowed()
    unbound = all(theirs == cores for theirs in group.allgather_on_node(cores))
    if unbound and len(cores) % group.local_size == 0 and hasattr(os, "sched_setaffinity"):
        each = len(cores) // group.local_size
        os.sched_setaffinity(0, cores[group.local_rank * each :][:each])


def count_threads(group: Group, asked: int | None = None) -> int:
    """How many threads this rank computes with. A user's own number wins. Collective."""
    fair = fair_share(group.allgather_on_node(_allowed()), group.local_rank)
    physical = psutil.cpu_count(logical=False) or fair
    given = (os.environ.get(name, "").split(",")[0] for name in _THREAD_VARIABLES)
    from_variable = next((int(value) for value in given if value.isdigit()), None)
    return asked or from_variable or max(1, min(fair, physical // group.local_size))


def fair_share(cores_of_ranks: list[list[int]], rank: int) -> int:
    """A core that k ranks may use counts as 1/k for each. Zero means too many ranks."""
    users = Counter(core for cores in cores_of_ranks for core in cores)
    return int(sum(1 / users[core] for core in cores_of_ranks[rank]) + 1e-9)


def is_crowded(group: Group) -> bool:
    """Whether this rank has less than a core to itself. Collective."""
    return fair_share(group.allgather_on_node(_allowed()), group.local_rank) == 0


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))

"""Each rank's share of its node's cores."""

import os
from collections import Counter
from collections.abc import Iterator

import psutil

from hpctrain.cluster import slurm
from hpctrain.cluster.launcher import find_launcher
from hpctrain.distributed.group import Group

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def bind(group: Group) -> None:
    """Give ranks that the launcher left on the same cores their own, if those divide evenly."""
    cores = _allowed()
    unbound = all(theirs == cores for theirs in group.allgather_on_node(cores))
    # Where nothing confines the job to its CPUs, it cannot know which ones other jobs use.
    is_confined = len(cores) <= (slurm.cpus_on_node() or len(cores))
    if (
        unbound
        and is_confined
        and len(cores) % group.local_size == 0
        and hasattr(os, "sched_setaffinity")
    ):
        each = len(cores) // group.local_size
        os.sched_setaffinity(0, cores[group.local_rank * each :][:each])


def count_threads(group: Group, asked: int | None, present: int) -> int:
    """Return how many threads this rank computes with. A user's own number wins. Collective.

    One rank alone keeps the `present` number, which is torch's choice or the user's.
    """
    fair = fair_share(group.allgather_on_node(_allowed()), group.local_rank)
    physical = psutil.cpu_count(logical=False) or fair
    given = (os.environ.get(name, "").split(",")[0] for name in _THREAD_VARIABLES)
    from_variable = next((int(value) for value in given if value.isdigit()), None)
    if asked or from_variable:
        return asked or (present if group.size == 1 else from_variable or present)
    usual = present if group.size == 1 else min(fair, physical // group.local_size)
    return max(1, min([usual, *_allocated(group)]))


def _allocated(group: Group) -> Iterator[int]:
    """Yield SLURM's bounds on this rank's CPUs."""
    if on_node := slurm.cpus_on_node():
        yield on_node // group.local_size
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and find_launcher().name == "srun":
        yield int(per_task)


def fair_share(cores_of_ranks: list[list[int]], rank: int) -> int:
    """Return a rank's whole cores, where a core that k ranks may use counts as 1/k for each."""
    users = Counter(core for cores in cores_of_ranks for core in cores)
    return int(sum(1 / users[core] for core in cores_of_ranks[rank]) + 1e-9)


def is_crowded(group: Group) -> bool:
    """Return whether this rank has less than a core to itself. Collective."""
    return fair_share(group.allgather_on_node(_allowed()), group.local_rank) == 0


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))

"""What the program that started this process says about the job. Nothing here starts MPI."""

import os
from collections.abc import Mapping
from typing import NamedTuple

# With these hidden, mpirun ignores the allocation around it and starts its ranks right here.
JOB_VARIABLES = ("SLURM_", "PMI_", "PMIX_")

# Makes Open MPI give up its core while it waits.
YIELD = "OMPI_MCA_mpi_yield_when_idle"

# A laptop or a login node may be busy, lack the cluster's fabric, or be a container's root.
_ON_THIS_NODE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

# One launcher may run inside another, so the innermost comes first. Each row holds a variable
# that gives the launcher away, its name, and its variables for the task count and task number.
# A batch shell has SLURM_NTASKS without any srun, which is why that one is not used.
_LAUNCHERS = (
    ("TORCHELASTIC_RUN_ID", "torchrun", "WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MPI_LOCALNRANKS", "mpirun", "PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("PMI_SIZE", "mpirun", "PMI_SIZE", "PMI_RANK"),
    ("MASTER_ADDR", "torchrun", "WORLD_SIZE", "RANK"),
)


class Launcher(NamedTuple):
    name: str
    tasks: int
    task: int


def find_launcher(env: Mapping[str, str] = os.environ) -> Launcher:
    for telltale, name, tasks, task in _LAUNCHERS:
        if telltale in env and env.get(tasks, "").isdigit():
            return Launcher(name, int(env[tasks]), int(env.get(task, 0)))
    return Launcher("none", 1, 0)


def offers_pmi() -> bool:
    """Whether srun gave MPI a way to find the other tasks."""
    return any(name.startswith(("PMI_", "PMIX_")) for name in os.environ)


def mismatch(launcher: Launcher, ranks: int) -> str:
    remedy = (
        "Pick a plugin that this MPI supports from `srun --mpi=list`, as in `srun --mpi=pmix`"
        if launcher.name == "srun"
        else "This mpirun probably belongs to another MPI than mpi4py loads: load one MPI module"
    )
    return (
        f"{launcher.name} started {launcher.tasks} tasks, but MPI sees a world of size {ranks}, "
        f"so the tasks would not train together. {remedy}."
    )


def local_environment() -> dict[str, str]:
    """The environment for an mpirun whose ranks stay on this node. The user's values win."""
    outside_job = {k: v for k, v in os.environ.items() if not k.startswith(JOB_VARIABLES)}
    return {**_ON_THIS_NODE, **outside_job}

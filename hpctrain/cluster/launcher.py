"""Finds the launcher that started this process, from its variables. Nothing here starts MPI."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

# With these hidden, mpirun ignores the allocation around it and starts its ranks right here.
# SLURM itself sets those of Hydra, which would have MPICH and Intel MPI call srun for a new job.
JOB_VARIABLES = (
    "SLURM_", "PMI_", "PMIX_", "PALS_", "ALPS_", "HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER",
    "I_MPI_HYDRA_BOOTSTRAP",
)  # fmt: skip

# Makes Open MPI give up its core while it waits.
YIELD = "OMPI_MCA_mpi_yield_when_idle"

# A laptop or a login node may be busy, lack the cluster's fabric, or be a container's root.
_ON_THIS_NODE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # the same for Open MPI 5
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
# These tell a task its number, and leave the count to MPI.
UNCOUNTED = {"PALS": "PALS_RANKID", "aprun": "ALPS_APP_PE", "mpiexec": "PMI_ID"}
# Where each launcher puts a task's number on its node.
_NODE_RANKS = {
    "torchrun": ("LOCAL_RANK",),
    "mpirun": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
    "srun": ("SLURM_LOCALID",),
    "PALS": ("PALS_LOCAL_RANKID",),
}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


class Launcher(NamedTuple):
    name: str
    tasks: int
    task: int


def find_launcher(env: Mapping[str, str] = os.environ) -> Launcher:
    """Return the innermost launcher. For one of the `UNCOUNTED`, `tasks` is a lower bound."""
    for telltale, name, tasks, task in _LAUNCHERS:
        if name == "torchrun" and task not in env:  # a script for DDP has left the others
            continue
        if telltale in env and env.get(tasks, "").isdigit():
            if name == "srun" and _is_typed_into_a_shell(env):
                return Launcher("a shell", 1, 0)
            return Launcher(name, int(env[tasks]), int(env.get(task, 0)))
    for name, task in UNCOUNTED.items():
        if env.get(task, "").isdigit():
            here = env.get("PALS_LOCAL_SIZE", "")
            least = max(int(env[task]) + 1, int(here) if here.isdigit() else 1)
            return Launcher(name, least, int(env[task]))
    return Launcher("none", 1, 0)


def rank_on_node(env: Mapping[str, str] = os.environ) -> int | None:
    """Return this task's number among all that the launcher started on its node, if it says so."""
    values = (env.get(name, "") for name in _NODE_RANKS.get(find_launcher(env).name, ()))
    return next((int(value) for value in values if value.isdigit()), None)


def _is_typed_into_a_shell(env: Mapping[str, str]) -> bool:
    """Return whether this command was typed into the shell of `srun --pty`.

    That shell keeps its step's variables, though the other tasks have ended. An srun in the shell
    passes them on, but its task is this command, or a script that runs it.
    """
    pid = env.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in env or not pid.isdigit() or int(pid) == os.getpid():
        return False
    try:
        (program, *words), ours = psutil.Process(int(pid)).cmdline(), sys.orig_argv
    except (psutil.Error, ValueError):  # from within a container
        return False
    if Path(program).name.lstrip("-") in _SHELLS:
        return all(word.startswith("-") for word in words)
    return words[-1:] != ours[-1:]


def offers_pmi() -> bool:
    """Return whether srun gave MPI a way to find the other tasks."""
    return any(name.startswith(("PMI_", "PMIX_")) for name in os.environ)


def mismatch(launcher: Launcher, ranks: int) -> str:
    """Return the message for a launcher whose tasks MPI does not see as one world."""
    count = f"at least {launcher.tasks}" if launcher.name in UNCOUNTED else launcher.tasks
    remedy = (
        "Pick a plugin that this MPI supports from `srun --mpi=list`, as in `srun --mpi=pmix`"
        if launcher.name == "srun"
        else f"This {launcher.name} may belong to another MPI than mpi4py loads: load only one"
    )
    return (
        f"{launcher.name} started {count} tasks, but MPI sees a world of size {ranks}, "
        f"so the tasks would not train together. {remedy}."
    )


def local_environment() -> dict[str, str]:
    """Return the environment for an mpirun whose ranks stay on this node. The user's values win."""
    outside_job = {k: v for k, v in os.environ.items() if not k.startswith(JOB_VARIABLES)}
    cpus = {k: v for k, v in os.environ.items() if k == "SLURM_CPUS_ON_NODE"}  # for binding
    return {**_ON_THIS_NODE, **outside_job, **cpus}

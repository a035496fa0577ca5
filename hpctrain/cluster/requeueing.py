"""Puts this job back into SLURM's queue."""

import re
import time
from collections.abc import Collection
from contextlib import suppress

from hpctrain.cluster import slurm
from hpctrain.cluster.slurm import JobFacts
from hpctrain.errors import RunError

_WORKING = ("idle", "mixed", "allocated", "completing", "planned", "idle~")  # ~ sleeps until asked


def obstacle(facts: JobFacts | None) -> str | None:
    """Why the job must not or cannot be requeued, as far as SLURM has said."""
    if facts is None:
        return None
    if facts.State != "RUNNING":  # requeueing would bring a cancelled job back
        return "SLURM is already ending it"
    if facts.BatchFlag == "0":
        return "it is interactive"
    return "it was submitted without `#SBATCH --requeue`" if facts.Requeue == "0" else None


def is_preempted_to_requeue(facts: JobFacts | None) -> bool:
    """Before SLURM 24.05, a job that exits within its grace time just ends."""
    if not (facts and facts.PreemptTime and facts.State == "RUNNING"):
        return False
    with suppress(RunError):
        return "requeue" in _preempt_mode(facts).lower()
    return False


def avoidable(facts: JobFacts | None, hosts: Collection[str]) -> list[str]:
    """The nodes of these hosts, if enough others like them work for the job to do without."""
    if not (facts and hosts) or facts.Reservation:
        return []
    with suppress(RunError, ValueError):
        shape = "--format=%N|%n|%T|%c %m %f %G"
        table = slurm.command("sinfo", "-hN", f"--partition={facts.Partition}", shape)
        nodes = [line.split("|") for line in table.splitlines()]
        names = {host.partition(".")[0] for host in hosts}
        silent = {n: kind for n, host, _, kind in nodes if names & {n, host.partition(".")[0]}}
        kinds, unwanted = set(silent.values()), {*silent, *_expanded(slurm.excluded_nodes())}
        others = {n for n, _, state, kind in nodes if state in _WORKING and kinds == {kind}}
        is_required = silent.keys() & _expanded(facts.ReqNodes)
        if len(others - unwanted) >= int(facts.NumNodes) and not is_required:
            return sorted(silent)
    return []


def requeue() -> None:
    slurm.command("scontrol", "requeue", str(slurm.own_id()))


def exclude(facts: JobFacts | None, nodes: Collection[str], in_place_of: Collection[str]) -> None:
    """For a job that has just been requeued, since only a pending one can be changed."""
    if not (facts and (nodes or in_place_of)):
        return
    for tries_left in (2, 1, 0):  # the TERM that ends the job may hit one of these commands
        try:
            excluded = ",".join(
                sorted(_expanded(slurm.excluded_nodes()) - {*in_place_of} | {*nodes})
            )
            slurm.command(
                "scontrol", "update", f"JobId={slurm.own_id()}", f"ExcNodeList={excluded}"
            )
            return
        except RunError:
            if not tries_left:
                raise
            time.sleep(0.1)


def _expanded(nodes: str) -> set[str]:
    return set(slurm.command("scontrol", "show", "hostnames", nodes).split()) if nodes else set()


def _preempt_mode(facts: JobFacts) -> str:
    if "qos" not in slurm.configured("PreemptType"):
        partition = slurm.command("scontrol", "show", "partition", facts.Partition)
        return "".join(re.findall(r"\bPreemptMode=(\S+)", partition))
    mode = slurm.command("sacctmgr", "-nP", "show", "qos", facts.QOS, "format=PreemptMode").strip()
    return slurm.configured("PreemptMode") if mode in ("", "cluster") else mode

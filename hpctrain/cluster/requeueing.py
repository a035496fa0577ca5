"""Puts this job back into SLURM's queue."""

import re
from collections.abc import Collection
from contextlib import suppress

from hpctrain.base.errors import RunError
from hpctrain.cluster import signals, slurm
from hpctrain.cluster.slurm import JobFacts

# The marks of sinfo: a ~ node sleeps until asked, a - one is planned for a later job, and on a +
# one some jobs are ending.
_WORKING = ("idle", "idle~", "mixed", "mixed-", "allocated", "allocated+", "completing", "planned")


def obstacle(facts: JobFacts | None) -> str | None:
    """Return why the job must not or cannot be requeued, if SLURM has given a reason."""
    if facts is None:
        return None
    if _is_over(facts):
        return "SLURM is already ending it"
    if facts.BatchFlag == "0":
        return "it is interactive"
    return "it was submitted without `#SBATCH --requeue`" if facts.Requeue == "0" else None


def is_ended_to_come_back() -> bool:
    """Return whether this job's TERM is for its time limit, or for a preemption that requeues.

    A job misses its limit if its node's clock is behind, since squeue counts with that clock.
    Before SLURM 24.05, a preempted job that exits within its grace time just ends.
    """
    if not (facts := slurm.facts_now()):
        return False
    if facts.State != "RUNNING":
        return slurm.has_timed_out()
    with suppress(RunError):
        preempted = (one for one in slurm.components() if one.PreemptTime)
        return any("requeue" in _preempt_mode(one).lower() for one in preempted)
    return False


def avoidable(hosts: Collection[str]) -> list[str]:
    """Return the nodes of these hosts, if enough similar nodes work to do without them."""
    if not hosts:
        return []
    found, components = set(), slurm.components()
    try:
        for partition in {one.Partition for one in components}:
            found |= _avoidable_in([one for one in components if one.Partition == partition], hosts)
    except (RunError, ValueError):
        return []
    return sorted(found)


def requeue() -> None:
    """Requeue this job, and ask again until SLURM answers.

    A request that got no answer may still have been carried out.
    """
    has_asked = False

    def request() -> None:
        nonlocal has_asked
        # A TERM since the last request may be its result, or that of scancel.
        is_ending = has_asked and signals.any_of(signals.ENDINGS)
        if is_ending and (facts := slurm.facts_now()) and _is_over(facts):
            return
        has_asked = True
        try:
            slurm.command("scontrol", "requeue", str(slurm.own_id()))
        except RunError as error:
            if "Job is pending execution" not in str(error):  # SLURM's words for a requeued job
                raise

    slurm.patiently(request)


def exclude(nodes: Collection[str], in_place_of: Collection[str]) -> None:
    """Change the nodes that a job does without. Requeue first, as the job must be pending."""
    if not (nodes or in_place_of):
        return
    for component, before in slurm.excluded_nodes().items():
        excluded = ",".join(sorted(_expanded(before) - {*in_place_of} | {*nodes}))
        slurm.ask("scontrol", "update", f"JobId={component}", f"ExcNodeList={excluded}")


def _is_over(facts: JobFacts) -> bool:
    """Return whether the job has ended for good. A requeue would revive even a cancelled job."""
    return facts.State != "RUNNING" and not slurm.has_timed_out()


def _avoidable_in(components: list[JobFacts], hosts: Collection[str]) -> set[str]:
    """Return the `avoidable` nodes for components that share one partition."""
    shape = "--format=%N|%n|%T|%c %m %f %G"
    table = slurm.ask("sinfo", "-hN", f"--partition={components[0].Partition}", shape)
    nodes = [line.split("|") for line in table.splitlines()]
    names = {host.partition(".")[0] for host in hosts}
    silent = {n: kind for n, host, _, kind in nodes if names & {n, host.partition(".")[0]}}
    if not silent or any(one.Reservation for one in components):
        return set()
    if any(silent.keys() & _expanded(one.ReqNodes) for one in components):
        return set()
    kinds = set(silent.values())
    others = {n for n, _, state, kind in nodes if state in _WORKING and kinds == {kind}}
    spare = others.difference(silent, *map(_expanded, slurm.excluded_nodes().values()))
    return set(silent) if len(spare) >= sum(int(one.NumNodes) for one in components) else set()


def _expanded(nodes: str) -> set[str]:
    return set(slurm.ask("scontrol", "show", "hostnames", nodes).split()) if nodes else set()


def _preempt_mode(facts: JobFacts) -> str:
    if "qos" not in slurm.configured("PreemptType"):
        partition = slurm.ask("scontrol", "show", "partition", facts.Partition)
        return "".join(re.findall(r"\bPreemptMode=(\S+)", partition))
    mode = slurm.ask("sacctmgr", "-nP", "show", "qos", facts.QOS, "format=PreemptMode").strip()
    return slurm.configured("PreemptMode") if mode in ("", "cluster") else mode

"""The SLURM job that this process is part of, and SLURM's commands."""

import os
import re
import subprocess
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from hpctrain.errors import RunError

_SECONDS = 60
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# A user's defaults for these commands would hide jobs and nodes, or reformat them.
_FILTERS = ("SQUEUE_", "SINFO_", "SLURM_TIME_FORMAT")
# srun would take a job's own variables for options, in any job that it submits.
_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_ACCOUNT")


class JobFacts(NamedTuple):
    """What squeue says of a job, under the names of its columns."""

    JobArrayID: str
    State: str
    TimeLeft: str
    RestartCnt: str
    PreemptTime: str
    Requeue: str
    BatchFlag: str
    Partition: str
    QOS: str
    NumNodes: str
    ReqNodes: str
    Reservation: str


def command(*words: str) -> str:
    """The output of a SLURM command. Its failure is a RunError with SLURM's own words."""
    hidden = _FILTERS + (_OF_A_JOB if "SLURM_JOB_ID" in os.environ else ())
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_OF_THE_SITE) or not name.startswith(hidden)
    }
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            env=env,
        )
    except OSError as error:
        raise RunError(f"Cannot run {words[0]}: {error.strerror}. Is SLURM on PATH?") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{words[0]} did not answer in {_SECONDS} s.") from None
    if done.returncode:
        raise RunError(f"{words[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def own_id() -> str | None:
    """What means this job alone to SLURM. One array task's plain id means the whole array."""
    job = os.environ.get("SLURM_JOB_ID")
    return _as_array_task() if job and job == os.environ.get("SLURM_ARRAY_JOB_ID") else job


def this_job() -> str | None:
    """Its name in the queue. A job inherits the array variables of the one that submitted it."""
    job, task = own_id(), _as_array_task()
    if job and task and job != task and (facts := _facts_at_the_start(job)):
        return facts.JobArrayID
    return task or job


def facts_now() -> JobFacts | None:
    """Of this job. None if there is none, or if SLURM does not say."""
    return _facts(job) if (job := own_id()) else None


def excluded_nodes() -> str:
    """Those that this job does without. Not every squeue has a long name for this column."""
    return _squeue("--states=all", f"--jobs={own_id()}", "--format=%x").strip()


def restarts() -> int:
    """How often this job has been requeued. Its variable may be inherited, so SLURM is asked."""
    facts = _facts_at_the_start(job) if (job := own_id()) else None
    count = facts.RestartCnt if facts else os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def seconds_left() -> float | None:
    """Until this job's time limit, if it has one."""
    facts = facts_now()
    if left := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", facts.TimeLeft if facts else ""):
        days, hours, minutes, seconds = (int(part or 0) for part in left.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if own_id() and end.isdecimal() else None


def cpus_on_node() -> int | None:
    """Those that the job or step has here, whether or not it is confined to them."""
    count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def configured(name: str) -> str:
    """One of the cluster's settings."""
    found = re.search(rf"^{name}\s*=\s*(\S+)", command("scontrol", "show", "config"), re.M)
    return found[1] if found else ""


def cluster_name() -> str | None:
    """Clusters that share a file system count their jobs apart."""
    return os.environ.get("SLURM_CLUSTER_NAME") or _cluster_of(os.environ.get("SLURM_CONF"))


def live_jobs() -> dict[str, str]:
    """The state of each job and array task of this user that has not ended."""
    table = _squeue("--array", f"--user={os.getuid()}", "--format=%i %T")
    states = dict(line.split() for line in table.splitlines())
    return {job: state for job, state in states.items() if state not in _ENDED}


def has_ended(job: str, is_mine: bool) -> bool:
    """True only if SLURM says so. It forgets ended jobs, but may also hide those of others."""
    try:
        states = _squeue("--states=all", f"--jobs={job}", "--format=%T").split()
    except RunError as error:
        return is_mine and "Invalid job id" in str(error)
    return bool(states) and set(states) <= _ENDED


def _squeue(*words: str) -> str:
    return command("squeue", "--noheader", "--all", *words)


def _as_array_task() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else None


def _facts(job: str) -> JobFacts | None:
    columns = ",".join(f"{name}:|" for name in JobFacts._fields)
    with suppress(RunError):
        values = _squeue("--states=all", f"--jobs={job}", f"--Format={columns}").split("|")[:-1]
        if len(values) == len(JobFacts._fields):
            return JobFacts(*("" if v in ("(null)", "N/A") else v for v in map(str.strip, values)))
    return None


_facts_at_the_start = cache(_facts)


@cache
def _cluster_of(_configuration: str | None) -> str | None:
    with suppress(RunError):
        return configured("ClusterName")
    return None

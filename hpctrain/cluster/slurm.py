"""The SLURM job that this process is part of, and SLURM's commands."""

import os
import random
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from hpctrain.base.errors import RunError

T = TypeVar("T")

_SECONDS = 60  # for one command
_PATIENCE_SECONDS = 300  # for a controller that is busy, or that its backup is taking over from
_LONGEST_PAUSE = 10.0
_RECENT_SECONDS = 60
# What SLURM says when its controller has not answered, or asks for time (slurm_errno.c).
_NO_ANSWER = re.compile(
    "Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted"
    "|Communication connection failure|Message (send|receive) failure|Unexpected missing socket"
    "|Connection (refused|reset|timed out)|Rate limit exceeded|standby mode|try again"
    "|temporarily unavailable|Unexpected message received"  # how scontrol words a time-out
)
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# A user's defaults for these commands would hide jobs and nodes, or reformat them.
_FILTERS = ("SQUEUE_", "SINFO_", "SLURM_TIME_FORMAT")
# srun would take a job's own variables for options, in any job that it submits.
_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_ACCOUNT")


class Unanswered(RunError):
    """The controller gave no answer. It may still have done what it was asked."""


class JobFacts(NamedTuple):
    """The squeue columns of a job, or of one component of a heterogeneous job."""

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


class _Answer(NamedTuple):
    components: list[JobFacts]
    when: float  # by `time.monotonic`


_latest: dict[str, _Answer] = {}


def command(*words: str) -> str:
    """Run a SLURM command once and return its output. A failure is a RunError in SLURM's words."""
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
        raise Unanswered(f"{words[0]} did not answer in {_SECONDS} s.") from None
    if done.returncode < 0:  # the signals for a job also reach the commands that it runs
        raise Unanswered(f"{words[0]} was ended by signal {-done.returncode}.")
    if done.returncode:
        failure = Unanswered if _NO_ANSWER.search(done.stderr) else RunError
        raise failure(f"{words[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def ask(*words: str) -> str:
    """Return the output of a SLURM command that is safe to repeat until SLURM answers."""
    return patiently(lambda: command(*words))


def patiently(call: Callable[[], T]) -> T:
    """Repeat a call until SLURM answers. Only a job waits, since a person can ask again."""
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.2
    while True:
        try:
            return call()
        except Unanswered:
            if not own_id() or time.monotonic() >= deadline:
                raise
        # Jobs that failed together must not retry together, and they may share their seeds.
        time.sleep(random.SystemRandom().uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def own_id() -> str | None:
    """Return the id that means this job alone. One array task's plain id means the whole array."""
    job = os.environ.get("SLURM_JOB_ID")
    return _as_array_task() if job and job == os.environ.get("SLURM_ARRAY_JOB_ID") else job


def this_job() -> str | None:
    """Return this job's id as the queue shows it.

    The array variables alone cannot tell, since a job inherits those of the job that submitted it.
    """
    job, task = own_id(), _as_array_task()
    if job and task and job != task and (facts := _lasting_facts()):
        return _whole_job(facts.JobArrayID)
    return task or job


def components(max_age: float = _RECENT_SECONDS) -> list[JobFacts]:
    """Return this job's components, the leader first. Only a heterogeneous job has several.

    The list is empty outside a job, and if SLURM does not say. An answer serves for `max_age`
    seconds, since sites limit how often a user may ask.
    """
    return _answer(max_age).components


def facts_now() -> JobFacts | None:
    """Return fresh facts of this job or its leader. None outside a job, or without an answer."""
    return next(iter(components(max_age=0)), None)


def excluded_nodes() -> dict[str, str]:
    """Return each component's excluded nodes, for which not every squeue has a long column name."""
    table = _squeue("--states=all", f"--jobs={own_id()}", "--format=%i|%x")
    return dict(line.strip().split("|") for line in table.splitlines())


def has_timed_out() -> bool:
    """Return whether SLURM is ending this job for its time limit. Its state is just COMPLETING."""
    with suppress(RunError):
        return "TimeLimit" in _squeue("--states=all", f"--jobs={own_id()}", "--format=%r").split()
    return False


def restarts() -> int:
    """Return how often this job was requeued. SLURM is asked, as the variable may be inherited."""
    facts = _lasting_facts()
    count = facts.RestartCnt if facts else os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def seconds_left() -> float | None:
    """Return the time until this job's limit, or the first limit of its running components."""
    answer = _answer(_RECENT_SECONDS)
    times = (_in_seconds(one.TimeLeft) for one in answer.components if one.State not in _ENDED)
    if limits := [seconds for seconds in times if seconds is not None]:
        return min(limits) - (time.monotonic() - answer.when)
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if own_id() and end.isdecimal() else None


def cpus_on_node() -> int | None:
    """Return how many CPUs the job or job step has on this node, confined to them or not."""
    count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def configured(name: str) -> str:
    """Return the value of a setting in the cluster's configuration."""
    found = re.search(rf"^{name}\s*=\s*(\S+)", ask("scontrol", "show", "config"), re.M)
    return found[1] if found else ""


def cluster_name() -> str | None:
    """Return the cluster's name, since clusters that share a file system reuse job ids."""
    return os.environ.get("SLURM_CLUSTER_NAME") or _cluster_of(os.environ.get("SLURM_CONF"))


def live_jobs() -> dict[str, str]:
    """Return the state of each job and array task of this user that has not ended."""
    table = _squeue("--array", f"--user={os.getuid()}", "--format=%i %T")
    states = dict(line.split() for line in table.splitlines())
    return {_whole_job(job): state for job, state in states.items() if state not in _ENDED}


def has_ended(job: str, is_mine: bool) -> bool:
    """Return whether SLURM says that a job has ended.

    An unknown id counts only for the user's own job, since SLURM may hide other users' jobs.
    """
    try:
        states = _squeue("--states=all", f"--jobs={job}", "--format=%T").split()
    except RunError as error:
        return is_mine and "Invalid job id" in str(error)
    return bool(states) and set(states) <= _ENDED


def _squeue(*words: str) -> str:
    return ask("squeue", "--noheader", "--all", *words)


def _as_array_task() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else None


def _whole_job(name: str) -> str:
    """Return the job's id without a component's number: squeue writes 7+0, 7+1 and so on."""
    return name.partition("+")[0]


def _in_seconds(text: str) -> int | None:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _lasting_facts() -> JobFacts | None:
    """Return this job's facts from an answer of any age, for columns that never change."""
    return next(iter(components(max_age=float("inf"))), None)


def _answer(max_age: float) -> _Answer:
    if not (job := own_id()):
        return _Answer([], time.monotonic())
    if job not in _latest or time.monotonic() - _latest[job].when >= max_age:
        _latest[job] = _Answer(_components_of(job), time.monotonic())
    return _latest[job]


def _components_of(job: str) -> list[JobFacts]:
    columns = ",".join(f"{name}:|" for name in JobFacts._fields)
    try:
        table = _squeue("--states=all", f"--jobs={job}", f"--Format={columns}")
    except RunError:
        return []
    rows = ([value.strip() for value in line.split("|")[:-1]] for line in table.splitlines())
    return sorted(
        JobFacts(*("" if value in ("(null)", "N/A") else value for value in row))
        for row in rows
        if len(row) == len(JobFacts._fields)
    )


@cache
def _cluster_of(_configuration: str | None) -> str | None:
    with suppress(RunError):
        return configured("ClusterName")
    return None

"""The SLURM job that this process is part of, and SLURM's commands."""

import os
import subprocess

from hpctrain.errors import RunError

_SECONDS = 60
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip


def this_job() -> str | None:
    """The name that means this job alone. One array task's plain id means the whole array."""
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def command(*words: str) -> str:
    """The output of a SLURM command. Its failure is a RunError with SLURM's own words."""
    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS
        )
    except OSError as error:
        raise RunError(f"Cannot run {words[0]}: {error.strerror}. Is SLURM on PATH?") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{words[0]} did not answer in {_SECONDS} s.") from None
    if done.returncode:
        raise RunError(f"{words[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def live_jobs() -> dict[str, str]:
    """The state of each job and array task of this user that has not ended."""
    table = command("squeue", "--noheader", "--array", f"--user={os.getuid()}", "--format=%i %T")
    states = dict(line.split() for line in table.splitlines())
    return {job: state for job, state in states.items() if state not in _ENDED}


def has_ended(job: str) -> bool:
    """True only if SLURM says so."""
    try:
        states = command("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")
    except RunError as error:
        return "Invalid job id" in str(error)
    return set(states.split()) <= _ENDED

"""A real, private, one-node SLURM that lasts for the test session."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import support

SANDBOX = Path(__file__).with_name("slurm-sandbox")
PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch", "srun")
FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}


class Slurm:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, env=None, cwd=None):
        """The output of a SLURM command, such as scancel or scontrol, which must succeed."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        process = support.start(*command, env={"PATH": path, **self.env, **(env or {})}, cwd=cwd)
        return support.finish(process).stdout

    def sbatch(self, *words, env=None, cwd=None):
        """Submit a job and return its id."""
        return int(self.run("sbatch", "--parsable", *words, env=env, cwd=cwd))

    def wait(self, job_id, timeout):
        """The job's final state. An array is COMPLETED only if every task is."""
        timeout *= support.PATIENCE
        deadline = time.monotonic() + timeout
        states = {}  # kept between polls, because SLURM forgets a task minutes after it ends
        while time.monotonic() < deadline:
            states.update(self._states(job_id))
            if set(states.values()) <= FINAL_STATES:
                return next((s for s in states.values() if s != "COMPLETED"), "COMPLETED")
            time.sleep(0.2)
        self.run("scancel", job_id)
        pytest.fail(f"job {job_id} has not ended after {timeout} s: {states}")

    def _states(self, job_id):
        table = self.run("squeue", "-ah", "--array", "--states=all", "-o", "%i %T", "-j", job_id)
        return dict(line.split() for line in table.splitlines())


@pytest.fixture(scope="session")
def slurm():
    if os.geteuid() != 0:
        support.unavailable("only root can start the SLURM sandbox")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        support.unavailable(f"no {', '.join(missing)} on PATH: apt install slurm-wlm munge")
    # Not pytest's folder: the path of a socket holds only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        try:
            _start(folder)
            yield Slurm(folder)
        finally:
            _stop(folder)


def _start(folder):
    up = subprocess.run([SANDBOX, "up", folder], capture_output=True, text=True, timeout=120)
    if up.returncode:
        logs = "\n".join(log.read_text()[-1000:] for log in folder.glob("*.log"))
        support.unavailable(f"the SLURM sandbox did not start: {up.stderr}\n{logs}")


def _stop(folder):
    daemons = []
    for pid_file in folder.glob("*.pid"):
        with suppress(psutil.NoSuchProcess):
            daemons.append(psutil.Process(int(pid_file.read_text())))
    subprocess.run([SANDBOX, "down", folder], timeout=120)
    psutil.wait_procs(daemons, timeout=10)  # they write to the folder as they end

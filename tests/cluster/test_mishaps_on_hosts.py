"""Jobs on two hosts each, to which all that can go wrong on a cluster happens, side by side."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.hosts import cluster
from tests.support import PROGRAMS, ROOT, hpctrain, wait_for
from tests.training import flags, metrics, saved_weights, summary, uneven_shards

CONFIGURATION = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=limit Nodes=n[1-2]
PartitionName=frozen Nodes=n[3-5]
PartitionName=cable Nodes=n[6-8]
PartitionName=crash Nodes=n[9-11]
PartitionName=crash0 Nodes=n[12-14]
PartitionName=preempted Nodes=n[15-16] PriorityTier=1 GraceTime=60
PartitionName=high Nodes=n[15-16] PriorityTier=2
PartitionName=overrun Nodes=n[17-18]
"""
STALL = {"stall_timeout": "25s"}  # which passes before SLURM notices a lost node
EPOCHS = 150


class Job:
    def __init__(self, hosts, folder, name, settings, *options):
        self.hosts, self.run, self.log = hosts, folder / name, folder / f"{name}.log"
        shape = ["--nodes=2", "--ntasks-per-node=1", "--export=ALL", f"--partition={name}"]
        script = [ROOT / "slurm" / "cpu.sbatch", *flags(**settings, out=self.run)]
        words = [*shape, f"--output={self.log}", *options, *script]
        self.id = hosts.sbatch(*words, env={"EVENTS": "*:train:*:linger"})

    def field(self, name):
        return self.hosts.run("squeue", "-h", "--states=all", "-j", self.id, "-O", name).strip()

    def nodes_once_saved(self):
        wait_for(lambda: any(self.run.glob("checkpoints/step-*")), 240)
        return self.hosts.run("scontrol", "show", "hostnames", self.field("NodeList:99")).split()

    def rank(self, number):
        """Its process, which this test's own cluster has started."""
        for pid in self.hosts.pids(self.nodes_once_saved()[number]):
            with suppress(psutil.Error):
                if "hpctrain.fit" in psutil.Process(pid).cmdline()[:3]:
                    return pid
        raise AssertionError("the rank is not running")


def reach_the_limit(job):
    job.nodes_once_saved()


def overrun(job):
    """The limit comes sooner than the job has reckoned, as it does on a node with a slow clock."""
    job.nodes_once_saved()
    job.hosts.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    wait_for(lambda: job.field("RestartCnt") == "1", 120)
    job.hosts.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")


def preempt(job):
    job.nodes_once_saved()
    job.hosts.sbatch("-p", "high", "-N", 2, "--exclusive", "-o", "/dev/null", "--wrap=true")


def freeze(job):
    job.lost = job.nodes_once_saved()[1]
    os.kill(job.rank(1), signal.SIGSTOP)


def losing(verb, rank):
    def lose(job):
        job.lost = job.nodes_once_saved()[rank]
        job.hosts.control(verb, job.lost)

    return lose


# What happens to each job, its settings, and its options for sbatch.
FATES = {
    "limit": (reach_the_limit, {}, ["--time=2"]),
    "overrun": (overrun, {}, []),
    "preempted": (preempt, {}, []),
    "frozen": (freeze, STALL, ["--exclude=n1"]),
    "cable": (losing("cut", 1), STALL, []),
    "crash": (losing("crash", 1), STALL | {"backend": "torch"}, []),  # Gloo is told, and MPI is not
    "crash0": (losing("crash", 0), {}, []),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    settings = {
        "train": uneven_shards(folder / "data"), "model": f"{PROGRAMS}/models.py:eventful",
        "model_args": "dropout=0.2", "batch_size": 8, "epochs": EPOCHS, "checkpoint_every": 8,
        "report": False, "print_loss": False, "backend": "mpi",
    }  # fmt: skip
    hpctrain("fit", *flags(**settings, out=folder / "whole"), ranks=2)

    def live_through(name):
        fate, more, options = FATES[name]
        fate(job := Job(hosts, folder, name, settings | more, *options))
        with suppress(AssertionError):  # the tests say what has become of it
            wait_for(lambda: summary(job.run)["status"] == "finished", 300)
        job.state = hosts.wait(job.id, 60)
        job.excluded = hosts.run("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%x").strip()
        return job

    with cluster(18, CONFIGURATION) as hosts, ThreadPoolExecutor(len(FATES)) as threads:
        jobs = {name: threads.submit(live_through, name) for name in FATES}
    return jobs, saved_weights(folder / "whole")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FATES)
def test_the_job_finishes_by_itself_with_the_weights_of_an_undisturbed_one(outcomes, name):
    job = outcomes[0][name].result()
    log, attempts = job.log.read_text(), summary(job.run)["attempts"]
    assert job.state == "COMPLETED", log
    np.testing.assert_array_equal(saved_weights(job.run), outcomes[1])
    assert [record["epoch"] for record in metrics(job.run)] == list(range(1, EPOCHS + 1))
    endings = ["lost" if name == "crash0" else "requeued", "finished"]
    assert [attempt["ended"] for attempt in attempts] == endings, log
    assert attempts[1]["from_step"] > 0
    assert ("DUE TO TIME LIMIT" in log) == (name == "overrun")
    if name in ("frozen", "crash"):
        assert re.match(
            f"rank 1 on {job.lost} stopped answering.* 1 rank waits in", attempts[0]["error"]
        )
        assert attempts[0]["avoids"] == [job.lost]
        assert job.excluded == (f"n[1,{job.lost[1:]}]" if name == "frozen" else job.lost)

"""What a job asks of SLURM's controller, also when that is slow to answer."""

import os
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpctrain.base.errors import RunError
from hpctrain.cluster import requeueing, signals
from hpctrain.cluster import slurm as client
from hpctrain.cluster.time_limit import head_start
from tests.support import ROOT, wait_for


@pytest.fixture(autouse=True)
def no_earlier_answers(monkeypatch):
    monkeypatch.setattr(client, "_latest", {})


def field(slurm, job, name):
    return slurm.run("squeue", "-h", "--states=all", "-j", job, "-O", name).strip()


@pytest.fixture
def job(slurm, monkeypatch, tmp_path):
    """A running job, in which this process seems to be. Its commands give up after a second."""
    number = slurm.sbatch("--time=10", "--output=/dev/null", "--wrap=sleep 100")
    wait_for(lambda: field(slurm, number, "State") == "RUNNING")
    impatient = tmp_path / "slurm.conf"
    impatient.write_text(f"Include {slurm.env['SLURM_CONF']}\nMessageTimeout=1\n")
    monkeypatch.setenv("SLURM_CONF", str(impatient))
    monkeypatch.setenv("SLURM_JOB_ID", str(number))
    yield number
    slurm.run("scancel", number)


@contextmanager
def silent_for_one_call(slurm, monkeypatch):
    """Stop the test's own controller until a command has given up on it."""
    pid = int(Path(slurm.env["SLURM_CONF"]).with_name("slurmctld.pid").read_text())
    command, gave_up = client.command, threading.Event()

    def waking(*words):
        try:
            return command(*words)
        except client.Unanswered:
            gave_up.set()
            os.kill(pid, signal.SIGCONT)
            raise

    os.kill(pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "command", waking)
            yield
    finally:
        os.kill(pid, signal.SIGCONT)
    assert gave_up.is_set()


def test_a_job_waits_for_a_silent_controller_and_is_requeued_once(slurm, job, monkeypatch):
    with silent_for_one_call(slurm, monkeypatch):
        assert 500 < client.seconds_left() <= 600
    with silent_for_one_call(slurm, monkeypatch):
        requeueing.requeue()
    assert field(slurm, job, "RestartCnt") == "1"


def test_a_cancelled_job_has_not_timed_out(slurm, job):
    slurm.run("scancel", job)
    assert not requeueing.is_ended_to_come_back()
    assert requeueing.obstacle(client.facts_now()) == "SLURM is already ending it"


@pytest.fixture
def replay(monkeypatch, tmp_path):
    """Put commands on PATH that give recorded answers to job 7. Returns the calls so far."""

    def install(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho {name} >>"{tmp_path}/calls"\n{script}\n')
            (tmp_path / name).chmod(0o755)
        return lambda: (tmp_path / "calls").read_text().split()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    return install


def facts(name="7", state="RUNNING"):
    return f"echo '{name}|{state}|1-02:03:04|2|N/A|1|1|main|(null)|1||(null)|'"


def test_a_job_asks_once_as_it_starts(replay):
    calls = replay(squeue=facts())
    assert (client.restarts(), client.this_job()) == (2, "7")
    assert client.seconds_left() == pytest.approx(26 * 3600 + 184, abs=60)
    assert calls() == ["squeue"]


def test_a_refusal_is_not_repeated(replay):
    calls = replay(scontrol="echo 'Access/permission denied for job 7' >&2; exit 1")
    with pytest.raises(RunError, match="permission denied"):
        requeueing.requeue()
    assert calls() == ["scontrol"]


def test_outside_a_job_nobody_waits_for_the_controller(replay, monkeypatch):
    calls = replay(squeue="echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1")
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(RunError, match="Unable to contact"):
        client.live_jobs()
    assert calls() == ["squeue"]


def test_a_job_that_is_cancelled_between_two_tries_stays_away(replay, monkeypatch):
    calls = replay(
        scontrol="echo 'Rate limit exceeded, please retry momentarily' >&2; exit 1",
        squeue=f'case "$*" in *%r) echo None;; *) {facts(state="COMPLETING")};; esac',
    )
    monkeypatch.setitem(signals.received, signal.SIGTERM, 0.0)
    requeueing.requeue()
    assert calls().count("scontrol") == 1


@pytest.mark.parametrize(
    ("state", "avoided"),
    [("mixed-", ["n2"]), ("allocated+", ["n2"]), ("idle*", []), ("drained", [])],
)
def test_a_silent_node_is_avoided_if_each_component_finds_a_working_one(replay, state, avoided):
    states = {"n1": "mixed", "n2": "mixed", "n3": state}
    replay(
        squeue=f"""case "$*" in *%x) echo '7+0|'; echo '7+1|';;
            *) {facts("7+0")}; {facts("7+1")};; esac""",
        sinfo="\n".join(f"echo '{n}|{n}|{s}|8 16000 (null) (null)'" for n, s in states.items()),
    )
    assert requeueing.avoidable(["n2.example"]) == avoided


BUSY_AT_FIRST = """
[ -e asked ] || { : >asked; echo 'srun: error: Unable to confirm allocation' >&2; exit 1; }
while [ "${1#-}" != "$1" ]; do shift; done
exec "$@"
"""


@pytest.mark.parametrize("status", [0, 1, 75])
@pytest.mark.parametrize("script", ["cpu", "gpu", "array", "apptainer"])
def test_the_scripts_repeat_srun_but_never_the_program(replay, tmp_path, script, status):
    programs = dict.fromkeys(("python", "hpctrain", "apptainer"), f"exit {status}")
    calls = replay(srun=BUSY_AT_FIRST, sleep="", **programs)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_ARRAY_TASK_ID": "0"}
    words = ["bash", ROOT / "slurm" / f"{script}.sbatch", "word"]
    assert subprocess.run(words, env=env, cwd=tmp_path, timeout=60).returncode == status
    assert calls().count("srun") == 2
    assert sum(name in programs for name in calls()) == 1


def test_jobs_that_start_together_stop_a_second_apart(monkeypatch):
    def head_starts(seconds_left):
        for number in range(81234, 81334):
            monkeypatch.setenv("SLURM_JOB_ID", str(number))
            yield head_start(seconds_left)

    assert len(set(head_starts(3600))) == 100
    assert max(head_starts(3600)) < 120
    assert max(head_starts(10**6)) < 600
    assert set(head_starts(20)) == set(head_starts(-5)) == {0}

"""Commands on two hosts of a real SLURM, and jobs that must keep out of each other's way."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from hpctrain.cli.main import main
from hpctrain.distributed.startup import join
from tests.hosts import cluster
from tests.ranks import on_ranks
from tests.support import PROGRAMS, ROOT, finish, start, wait_for
from tests.sweeping import FATED, assert_equals_lone_fit, write_sweep
from tests.training import assert_close, fit_here, flags, saved_weights, summary, uneven_shards

BACKENDS = ("horovod", "mpi", "torch")
SCRIPT = ROOT / "slurm" / "cpu.sbatch"


@pytest.fixture(scope="module")
def hosts():
    with cluster(configuration="PartitionName=secret Nodes=ALL Hidden=YES\n") as started:
        yield started


@pytest.fixture
def job(tmp_path):
    return {
        "train": uneven_shards(tmp_path / "data"), "model": f"{PROGRAMS}/models.py:eventful",
        "dtype": "float64", "batch_size": 8, "epochs": 3, "report": False, "print_loss": False,
    }  # fmt: skip


def commands(job, folder):
    statuses = []
    for backend in BACKENDS:
        run, data = folder / backend, job["train"]
        for words in (
            ["fit", *flags(**job, out=run, backend=backend, bucket_size=128)],
            ["predict", *flags(run=run, data=data, out=folder / f"{backend}.h5")],
            ["check", *flags(**job, backend=backend)],
            ["sweep", "run", str(folder / f"{backend}.yaml")],
        ):
            statuses.append(main(words))
    return statuses, join().local_size


@pytest.mark.usefixtures("project")
def test_every_backend_gives_the_result_of_one_node(hosts, job, tmp_path):
    job["valid_fraction"] = 0.2
    for backend in BACKENDS:
        sweep = job | {"train": str(job["train"]), "out": str(tmp_path / f"sweep-{backend}")}
        sweep |= {"backend": backend, "sweep": {"seed": [0, 1]}}
        (tmp_path / f"{backend}.yaml").write_text(json.dumps(sweep))
    found = on_ranks(4, commands, job, tmp_path, launcher=hosts.python(4), timeout=400)
    assert found == [([0] * 12, 2)] * 4
    for seed in (0, 1):
        fit_here(**job, seed=seed, out=tmp_path / f"alone{seed}")
    assert main(["predict", *flags(run=tmp_path / "alone0", data=job["train"], out="one.h5")]) == 0
    for backend in BACKENDS:
        trials = sorted((tmp_path / f"sweep-{backend}").glob("trial-*"))
        for run, seed in zip([tmp_path / backend, *trials], (0, 0, 1), strict=True):
            assert_close(saved_weights(run), saved_weights(tmp_path / f"alone{seed}"))
            assert (summary(run)["backend"], summary(run)["ranks"]) == (backend, 4)
        predictions = (
            h5py.File(path)["prediction"] for path in (tmp_path / f"{backend}.h5", "one.h5")
        )
        assert_close(*predictions)


def test_a_live_job_keeps_its_folder_and_once_cancelled_stays_away(hosts, job, tmp_path):
    run = tmp_path / "run"
    words = flags(**job | {"epochs": 10**6}, out=run)
    options = ["--nodelist=n1", "--ntasks-per-node=1", "-p", "secret", "-o", tmp_path / "log"]
    first = hosts.sbatch(*options, SCRIPT, *words, env={"EVENTS": "*:train:*:dawdle"})
    wait_for((run / "summary.json").exists)
    for env in ({"SQUEUE_PARTITION": "debug"}, {"SLURM_JOB_ID": str(first)}):
        second = start(*hosts.on("n2"), sys.executable, "-m", "hpctrain", "fit", *words, env=env)
        assert f"in use by SLURM job {first} on n1" in finish(second, status=2).stderr
    hosts.run("scancel", first)
    assert hosts.wait(first, 60) == "CANCELLED"
    assert [attempt["ended"] for attempt in summary(run)["attempts"]] == ["interrupted"]
    assert hosts.run("squeue", "-ah", "-t", "all", "-j", first, "-O", "RestartCnt").strip() == "0"


@pytest.mark.usefixtures("project")
def test_two_steps_of_one_job_never_share_a_trial(hosts):
    write_sweep({"model_args.width": [2]}, model=FATED)
    Path("hold-2").touch()
    step = "srun -N1 -n1 -w {} hpctrain sweep run sweep.yaml"
    script = f"{step.format('n1')} & until [ -e held-2 ]; do sleep 0.2; done; {step.format('n2')}"
    job = hosts.sbatch("-N2", "-o", "log", f"--wrap={script}; rm hold-2; wait")
    assert hosts.wait(job, 120) == "COMPLETED"
    assert "Trial 0 is in the hands of another process" in Path("log").read_text()
    assert_equals_lone_fit(Path("out/trial-0000"), model=FATED, model_args={"width": 2})


@pytest.mark.usefixtures("project")
def test_a_sweep_submitted_from_a_job_gets_none_of_its_variables(hosts):
    options = {"mem_per_cpu": 600, "partition": "secret", "export": "NONE"}
    setup = [
        f"export PYTHONPATH={ROOT} OMPI_MCA_pml=ob1",
        "touch held; until [ -e go ]; do sleep 0.2; done",
    ]
    write_sweep({"seed": [0]}, slurm=options | {"setup": setup})
    submit = "hpctrain sweep submit sweep.yaml"
    job = hosts.sbatch(
        "--mem=500", "-o", "log", f"--wrap={submit}; SQUEUE_PARTITION=debug {submit}"
    )
    assert hosts.wait(job, 120) == "COMPLETED"
    Path("go").touch()
    (array,) = re.findall(r"Submitted array (\d+)", log := Path("log").read_text())
    assert "Nothing to submit" in log
    assert hosts.wait(array, 120) == "COMPLETED"


def test_a_job_sent_from_an_array_task_requeues_itself_alone(hosts, job, tmp_path):
    words = flags(**job, out=tmp_path / "run", max_time="1s", max_requeues=1)
    child = f"sbatch --parsable --ntasks-per-node=1 -o {tmp_path}/log {SCRIPT} {' '.join(words)}"
    wait = f"until [ -e {tmp_path}/done ]; do sleep 0.2; done"
    parent = hosts.sbatch("--array=3", "-o", tmp_path / "child", f"--wrap={child}; {wait}")
    wait_for(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text())
    child = (tmp_path / "child").read_text().strip()
    assert hosts.wait(child, 120) == "FAILED"
    (tmp_path / "done").touch()
    assert hosts.wait(parent, 60) == "COMPLETED"
    attempts = summary(tmp_path / "run")["attempts"]
    assert [(one["job"], one["ended"]) for one in attempts] == [
        (child, "requeued"),
        (child, "interrupted"),
    ]
    assert "has used its 1 requeues" in attempts[1]["not_requeued"]
    assert hosts.run("squeue", "-h", "-t", "all", "-j", parent, "-O", "RestartCnt").strip() == "0"


HETEROGENEOUS = """
import json, signal
from hpctrain.cluster import requeueing, slurm
signal.signal(signal.SIGTERM, lambda *_: None)
found = [slurm.seconds_left(), requeueing.obstacle(slurm.facts_now()), slurm.live_jobs()]
requeueing.requeue()
requeueing.exclude(["n1"], [])
print(json.dumps(found), file=open("found", "w"), flush=True)
"""


def test_a_heterogeneous_job_knows_its_first_limit_and_is_requeued_whole(hosts, tmp_path):
    (tmp_path / "job.py").write_text(HETEROGENEOUS)
    (script := tmp_path / "job.sh").write_text(f"#!/bin/sh\nexec {sys.executable} job.py\n")
    components = ["-o", "log", "--time=50", ":", "--time=10"]
    job = hosts.sbatch(*components, script, env={"PYTHONPATH": str(ROOT)}, cwd=tmp_path)
    try:
        wait_for(lambda: (tmp_path / "found").exists() and (tmp_path / "found").read_text())
        table = hosts.run("squeue", "-h", "-j", job, "-O", "RestartCnt").split()
        excluded = hosts.run("squeue", "-h", "-j", job, "-o", "%x").split()
    finally:
        hosts.run("scancel", job)
    seconds_left, obstacle, live = json.loads((tmp_path / "found").read_text())
    assert 500 < seconds_left <= 600
    assert (obstacle, live[str(job)]) == (None, "RUNNING")
    assert (table, excluded) == (["1", "1"], ["n1", "n1"])


def test_a_job_that_may_not_be_requeued_says_so_and_keeps_to_its_cpus(hosts, job, tmp_path):
    words = flags(**job, out=tmp_path / "run", max_time="1s")
    options = ["--no-requeue", "--ntasks-per-node=1", "-o", tmp_path / "log"]
    assert hosts.wait(hosts.sbatch(*options, SCRIPT, *words), 120) == "FAILED"
    (attempt,) = summary(tmp_path / "run")["attempts"]
    assert attempt["ended"] == "interrupted" and "--requeue" in attempt["not_requeued"]
    assert summary(tmp_path / "run")["threads"] == 1


def test_a_job_that_stalls_again_with_no_progress_gives_up(hosts, job, tmp_path):
    """The silent host is not avoided, since the job needs both."""
    words = flags(**job, out=tmp_path / "run", stall_timeout="8s", backend="mpi")
    options = ["--nodes=2", "--ntasks-per-node=1", "-o", tmp_path / "log"]
    stalling = hosts.sbatch(*options, SCRIPT, *words, env={"EVENTS": "1:train:2:STOP"})
    assert hosts.wait(stalling, 180) in ("FAILED", "CANCELLED")
    first, second = summary(tmp_path / "run")["attempts"]
    assert (first["ended"], second["ended"], first.get("avoids")) == ("requeued", "failed", None)
    assert "not requeued: it has stopped again with no step saved" in (tmp_path / "log").read_text()


def test_a_command_in_an_interactive_shell_is_one_rank(hosts, job, tmp_path):
    fit = " ".join(["hpctrain", "fit", *flags(**job, out=tmp_path / "run")])
    terminal, its_end = os.openpty()
    os.write(terminal, f"PATH={Path(sys.executable).parent}:$PATH {fit}; exit\n".encode())
    srun = [*hosts.on("login"), "timeout", "100", "srun", "-n4", "--pty", "sh"]
    subprocess.run(srun, stdin=its_end, stdout=its_end, stderr=its_end, check=True)
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["ranks"]) == (
        "finished",
        1,
    )

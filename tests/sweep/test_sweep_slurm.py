"""Sweeps as arrays in a real SLURM."""

import re
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import support
from tests.support import wait_for
from tests.sweeping import FATED, assert_equals_lone_fit, column, results, write_sweep
from tests.training import summary

pytestmark = pytest.mark.usefixtures("project")
AWKWARD = """it's "a" $(touch ran) `touch ran` #1 50%A"""


@pytest.fixture
def sweep(command, slurm, monkeypatch):
    """`hpctrain sweep ACTION sweep.yaml`, with SLURM at hand."""
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    return lambda action, *words, **options: command(
        "sweep", action, "sweep.yaml", *words, **options
    )


def submitted(printed):
    return int(re.search(r"Submitted array (\d+)", printed)[1])


def states(sweep, out="out"):
    sweep("status")
    return column("state", out)


def job_field(slurm, job, name):
    return re.search(rf"\b{name}=(.*?)( \w+=|$)", slurm.run("scontrol", "show", "job", job), re.M)[
        1
    ]


def endings(trial):
    return [(attempt["job"], attempt["ended"]) for attempt in summary(trial)["attempts"]]


@contextmanager
def requeued(slurm, task, *options):
    """Warns a running task. Once it has requeued itself, it waits in the queue until the exit."""
    slurm.run("scontrol", "hold", task)
    slurm.run("scancel", *options, "--signal=USR1", task)
    wait_for(lambda: slurm.run("squeue", "-h", "-o", "%T", "-j", task).strip() == "PENDING")
    yield
    slurm.run("scontrol", "release", task)


def test_an_array_in_which_one_trial_fails_and_one_is_requeued(sweep, slurm):
    out, widths = Path(AWKWARD), [2, 3, 4, 5, 6, 7]
    write_sweep(
        {"model_args.width": widths}, model=FATED, model_args={"label": AWKWARD}, out=AWKWARD,
        slurm={"ntasks": 2, "time": 20, "comment": AWKWARD + "\\"},
    )  # fmt: skip
    for fate in ("raise-3", "hold-6", "hold-7"):
        Path(fate).touch()
    array = submitted(sweep("submit", "--hold"))
    assert job_field(slurm, array, "Comment").strip() == AWKWARD + "\\"
    assert states(sweep, out) == ["queued"] * 6
    assert "Nothing to submit" in sweep("submit")
    slurm.run("scontrol", "release", array)

    # The last task has the array's own id, which alone would name all of the tasks.
    wait_for(lambda: Path("held-6").exists() and Path("held-7").exists())
    assert slurm.run("squeue", "-h", "-o", "%A", "-j", f"{array}_5").split() == [str(array)]
    assert states(sweep, out)[4:] == ["running"] * 2
    with requeued(slurm, f"{array}_5"):
        assert states(sweep, out)[4:] == ["running", "queued"]
        Path("hold-7").unlink()
    Path("hold-6").unlink()
    assert slurm.wait(array, timeout=240) == "FAILED"

    assert "Trial 1: ValueError: width 3 broke down" in sweep("status")
    assert column("state", out) == ["finished", "failed", *["finished"] * 4]
    assert [job_field(slurm, f"{array}_{task}", "Restarts") for task in (4, 5)] == ["0", "1"]
    assert endings(out / "trial-0004") == [(f"{array}_4", "finished")]
    assert endings(out / "trial-0005") == [(f"{array}_5", "requeued"), (f"{array}_5", "finished")]
    log = (out / "logs" / f"{array}_5.log").read_text()
    assert log.index("Interrupted after step 6") < log.index("Resuming after step 6")

    Path("raise-3").unlink()
    again = submitted(sweep("submit"))
    assert slurm.run("squeue", "-h", "--array", "-o", "%i", "-j", again).split() == [f"{again}_1"]
    expected = [
        assert_equals_lone_fit(out / f"trial-{n:04}", model=FATED, model_args={"width": widths[n]})
        for n in (0, 2, 3, 4, 5)
    ]
    assert slurm.wait(again, timeout=120) == "COMPLETED"
    lone = assert_equals_lone_fit(out / "trial-0001", model=FATED, model_args={"width": 3})
    expected.insert(1, lone)
    assert states(sweep, out) == ["finished"] * 6
    errors = [lone["valid_rmse"] for lone in expected]
    assert [float(text) for text in column("valid_rmse", out)] == pytest.approx(errors, rel=1e-9)
    assert list(results(out)) == sorted(range(6), key=errors.__getitem__)
    assert {summary(trial)["ranks"] for trial in out.glob("trial-*")} == {2}
    assert not list(Path().rglob("ran"))


@pytest.mark.long
def test_a_task_of_several_trials_outlives_a_crash_and_warnings(sweep, slurm):
    write_sweep(
        {"model_args.width": [2, 3, 4]}, model=FATED, threads=None,
        slurm={"trials_per_task": 3, "cpus_per_task": 2, "setup": ["export OMP_NUM_THREADS=1"]},
    )  # fmt: skip
    Path("die-2").touch()
    Path("hold-3").touch()
    array = submitted(sweep("submit"))
    wait_for(Path("held-3").exists)
    assert states(sweep) == ["failed", "running", "queued"]
    assert f"Job {array}_0 died" in results()[0]["reason"]
    assert job_field_of_step(slurm, f"{array}.1", "CPUs") == "2"
    Path("die-2").unlink()
    with requeued(slurm, f"{array}_0", "--batch"):  # as --signal=B: does
        assert states(sweep) == ["failed", "queued", "queued"]
        Path("hold-3").rename("linger-3")

    # The next warning comes too late for trial 1 to act on, and too early for trial 2.
    wait_for(Path("lingering-3").exists)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_0")
    assert slurm.wait(array, timeout=180) == "FAILED"
    assert states(sweep) == ["failed", "finished", "finished"]
    assert [ended for _, ended in endings("out/trial-0001")] == ["requeued", "finished"]
    assert len(endings("out/trial-0000")) == 1
    assert job_field(slurm, array, "Restarts") == "2"
    assert summary("out/trial-0002")["threads"] == 1


def job_field_of_step(slurm, step, name):
    return re.search(rf"\b{name}=(\S+)", slurm.run("scontrol", "show", "step", step))[1]


def test_the_array_script_for_ones_own_use_and_a_cancelled_task(sweep, slurm):
    write_sweep({"model_args.width": [2, 3, 4]}, model=FATED)
    Path("hold-3").touch()
    script = support.ROOT / "slurm" / "array.sbatch"
    array = slurm.sbatch("--array=0-1", "--ntasks=1", script, "sweep.yaml")
    wait_for(Path("held-3").exists)
    slurm.run("scancel", f"{array}_1")
    assert slurm.wait(array, timeout=120) == "CANCELLED"
    assert states(sweep) == ["finished", "interrupted", "pending"]
    assert "#SBATCH --array=1-2\n" in sweep("submit", "--dry_run")


def test_more_trials_than_an_array_holds(sweep, slurm):
    write_sweep({"seed": list(range(2500))}, slurm={"time": 5, "max_running": 7})
    printed = sweep("submit", "--hold", "-t", "8", "--job-name", "two words")
    array = submitted(printed)
    try:
        assert "An array holds 1,001 tasks" in printed  # SLURM's default MaxArraySize
        found = [job_field(slurm, array, name) for name in ("ArrayTaskId", "TimeLimit", "JobName")]
        assert found == ["0-833%7", "00:08:00", "two words"]
        table = re.findall(r'\[\d+\]="(.*)"', Path("out/sweep.sbatch").read_text())
        assert " ".join(table).split() == [str(number) for number in range(2500)]
        assert set(states(sweep)) == {"queued"}
        write_sweep({"seed": list(range(2500))}, lr=0.5)
        assert "was submitted: lr was unset and is now 0.5" in sweep("submit", status=2)
    finally:
        slurm.run("scancel", array)
    assert "submitted nothing" in sweep("submit", "--dry_run")
    assert set(states(sweep)) == {"pending"}


def test_a_job_that_ends_before_its_trial_says_where_to_look(sweep, slurm):
    write_sweep({"seed": [0]}, slurm={"setup": "echo 'error: no such module' >&2; false"})
    assert "unrecognized option" in sweep("submit", "--no-such-option", status=1)
    array = submitted(sweep("submit"))
    assert slurm.wait(array, timeout=60) == "FAILED"
    assert f"See logs/{array}_0.log: error: no such module" in sweep("status")


def test_a_controller_that_does_not_answer_costs_no_trial(sweep, slurm):
    """The first srun and the first requeue go to a port on which no controller listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        config = Path(slurm.env["SLURM_CONF"]).read_text()
        config = re.sub(r"(?m)^(SlurmctldPort|MessageTimeout)=.*\n", "", config)
        port = unused.getsockname()[1]
        Path("deaf.conf").write_text(f"{config}\nSlurmctldPort={port}\nMessageTimeout=1\n")
        once = 'mkdir failed-$1 2>/dev/null && conf=$PWD/deaf.conf; SLURM_CONF=$conf command "$@"'
        setup = [f"once() {{ local conf=$SLURM_CONF; {once}; }}"]
        setup += [f'{name}() {{ once {name} "$@"; }}' for name in ("srun", "scontrol")]
        options = {"trials_per_task": 2, "setup": setup}
        write_sweep({"model_args.width": [3, 4]}, model=FATED, slurm=options)
        Path("linger-3").touch()
        array = submitted(sweep("submit"))
        wait_for(Path("lingering-3").exists)
        slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_0")
        assert slurm.wait(array, timeout=180) == "COMPLETED"
    assert states(sweep) == ["finished"] * 2
    assert Path("failed-srun").exists() and Path("failed-scontrol").exists()
    assert job_field(slurm, array, "Restarts") == "1"

"""The check before the queue."""

import re
import sys

import numpy as np
import pytest

from hpctrain.cli.main import main
from tests.support import finish, start
from tests.training import fit_here, flags, uneven_shards


def verdicts(output):
    return {
        subject: verdict for verdict, subject in re.findall(r"^(\w+) +([\w -]+):", output, re.M)
    }


def test_a_sound_job_passes_under_srun_and_leaves_nothing(tmp_path, slurm):
    words = flags(
        train=uneven_shards(tmp_path / "data"), valid_fraction=0.2, out=tmp_path / "a/run"
    )
    command = ["srun", "-n", 2, sys.executable, "-m", "hpctrain", "check", *words]
    output = finish(start(*command, env=slurm.env)).stdout
    assert list(verdicts(output)) == [
        "Launcher and MPI", "Backend", "Cores and devices", "All-reduce", "Data and model",
        "Run folder", "Model size", "Steps", "Overlap", "Memory", "Time", "Fastest flags",
    ]  # fmt: skip
    assert "srun started 2 tasks" in output and "horovod loads" in output
    assert re.search(r"--mem=\d+G(.|\n)*--time=\d\d:\d\d:00", output)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_each_fault_gets_its_own_line(tmp_path, capsys):
    data, run = uneven_shards(tmp_path / "data"), tmp_path / "run"
    fit_here(train=data, out=run, epochs=1)
    (tmp_path / "file").touch()
    holes = uneven_shards(tmp_path / "holes", y=np.full((47, 2), np.nan))
    for settings, failed in [
        ({"train": data, "out": run}, []),
        ({"train": data, "out": run, "lr": 1}, ["Run folder"]),
        (
            {"train": data, "inputs": "z", "out": tmp_path / "file/run"},
            ["Data and model", "Run folder"],
        ),
        ({"train": holes}, ["Steps"]),
        ({}, []),
    ]:
        capsys.readouterr()
        assert main(["check", *flags(**settings)]) == (2 if failed else 0)
        found = verdicts(capsys.readouterr().out)
        assert [subject for subject, verdict in found.items() if verdict == "FAIL"] == failed


FAST_IN_BFLOAT16 = """
import time
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        if output.dtype != torch.bfloat16:
            time.sleep(0.3)
        return output

def make():
    return Net(3, 2)
"""


def test_the_fastest_flags_are_those_of_the_users_model(tmp_path, capsys):
    (tmp_path / "net.py").write_text(FAST_IN_BFLOAT16)
    given = flags(train=uneven_shards(tmp_path / "data"), model=tmp_path / "net.py:make", epochs=1)
    assert main(["check", *given]) == 0
    output = capsys.readouterr().out
    fastest = re.search(r"Fastest flags: (.*?)\. Another precision gives other", output)[1]
    assert fastest == "--precision bfloat16 --compile false"
    assert "--precision none --compile false: " in output and "compile was not tried" in output
    assert main(["fit", *given, *fastest.split(), *flags(out=tmp_path / "run", report=False)]) == 0


@pytest.mark.cpu_only("only the CPU needs a C++ compiler")
def test_a_long_run_tries_compile_and_a_failed_trial_says_why(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    given = flags(train=uneven_shards(tmp_path / "data"), dtype="float64", epochs=10**8)
    assert main(["check", *given]) == 0
    output = capsys.readouterr().out
    assert "Fastest flags: --precision none --compile false\n" in output
    assert "--compile true fails: compile needs a C++ compiler" in output

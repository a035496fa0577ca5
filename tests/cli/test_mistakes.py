"""Ordinary mistakes get one message and status 2 from every command."""

import re
from pathlib import Path

import pytest

from tests.sweeping import write_sweep

pytestmark = pytest.mark.usefixtures("project")
FIT = "fit --train data.h5 --epochs 0 --report false --out run"
# Each place where a command takes a path, which stands for @.
PLACES = [
    *(f"{FIT} --{flag} @" for flag in ("valid", "init_from", "config", "optimizer_file")),
    f"{FIT} --model @.py:make",
    "fit --train @ --out run",
    "check --train data.h5 --out @",
    "predict --run @ --data data.h5 --out p.h5",
    "predict --run run --data data.h5 @ --out p.h5",
    "predict --run run --data data.h5 --out @",
    "export --format onnx --run run --out @",
    "sweep status @",
    "report @",
    "inspect @",
    "pack @ --out shards",
    "pack data.h5 --out @",
    "install-horovod --source @",
]
IMPOSSIBLE = {
    "~no_such_user/a": "no_such_user.* a user whom this machine does not know",
    "a" * 256: "too long for the name",
    "a/" * 2048 + "a": "too long for the name",
    "a\0b": r"cannot be.*",
}


@pytest.fixture
def refusal(command):
    def run(*words):
        printed = command(*words, status=2)
        assert re.fullmatch("hpctrain: error: .*\n", printed)
        return printed

    return run


@pytest.mark.parametrize("place", PLACES)
def test_a_path_that_no_file_can_have(refusal, place):
    for path, message in IMPOSSIBLE.items():
        assert re.search(message, refusal(*place.replace("@", path).split()))


def test_a_sweeps_out_that_no_folder_can_have(refusal):
    for path, message in IMPOSSIBLE.items():
        write_sweep({"lr": [0.1]}, out=path)
        assert re.search(message, refusal("sweep", "run", "sweep.yaml"))


def test_a_tilde_that_the_shell_has_left(command, monkeypatch, project):
    monkeypatch.setenv("HOME", str(project))
    Path("~kept").mkdir()
    command("fit", "--train=~/d*.h5", "--epochs=0", "--report=false", "--out=~kept/run")
    command("predict", "--run=~/~kept/run", "--data=~/data.h5", "--out=~/a.h5")
    command("predict", "--run=~kept/run", "--data=data.h5", "--out=./~b.h5")
    assert {"a.h5", "~b.h5"} <= {path.name for path in project.iterdir()}


def test_a_link_to_itself(refusal):
    Path("loop").symlink_to("loop")
    assert "Cannot use loop: Too many levels" in refusal("pack", "data.h5", "--out", "loop")


def test_a_removed_working_directory_matters_only_to_relative_paths(
    command, refusal, project, monkeypatch
):
    write_sweep({"lr": [0.1]}, out=str(project / "out"))
    (project / "gone").mkdir()
    monkeypatch.chdir("gone")
    (project / "gone").rmdir()
    for words in (FIT.split(), ["inspect", "."], ["sweep", "run", project / "sweep.yaml"]):
        assert "Cannot find the working directory" in refusal(*words)
    command("inspect", project / "data.h5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("init_from: 2025-31-01", "2025-31-01"),
        ("lr: 2025-31-01", "lr must be a valid number, not '2025-31-01'"),
        ("lr: !!int fast", "lr must be a valid number, not 'fast'"),
        ("lr: {{rate}}", "lr must be a valid number|not valid YAML"),
        ('valid: "C:\\UFFFFFFFF"', "not valid YAML"),
        ('valid: "\\ud800"', "valid: .* cannot be the name"),
        ('inputs: "x\\0"', "inputs cannot be .* NUL"),
        ("lengths: {7: a, '7': b}", "gives a key twice"),
        (f"seed: {'9' * 5000}", "seed"),
        (f"row_axis: {10**20}", "row_axis must be less than"),
        ("threads: 1000000", "threads must be less than or equal to 4096"),
        (f"memory_budget: {'9' * 400}GB", "memory_budget: .* is not a size"),
        ("checkpoint_every: ²", "checkpoint_every: '²' is not a time"),
    ],
    ids=lambda text: text[:24],
)
def test_a_value_that_cannot_be_meant(refusal, line, message):
    Path("a.yaml").write_text(line, encoding="utf-8")
    assert re.search(message, refusal(*FIT.split(), "--config", "a.yaml"))


def test_a_report_of_another_programs_summary(refusal):
    Path("summary.json").write_text('{"format": 1}')
    assert "holds no run or sweep" in refusal("report", ".")

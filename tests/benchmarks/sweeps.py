"""`sweep status` over 1,000 trials against reading their files, and the size of long reports.

One trial is trained. The others are copies of its files, with their own settings and scores.
"""

import contextlib
import io
import json
import random
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.cli.main import main
from hpctrain.runs.folder import RunFolder, read_json, write_json
from hpctrain.sweep.folder import SweepFolder, TrialFolder
from hpctrain.sweep.pruning import goes_on
from tests import support
from tests.benchmarks.measure import Ratio, interleave, seconds

TRIALS, EPOCHS, LONG_EPOCHS = 1000, 100, 100_000

# Only the two files of each trial that a ranking needs.
READ_FILES = """
import json, pathlib, sys
for trial in pathlib.Path(sys.argv[1]).glob("trial-*"):
    for name in ("trial.json", "summary.json"):
        json.loads((trial / name).read_bytes())
"""


def make_trials(folder: Path) -> Path:
    x = np.random.default_rng(0).normal(size=(100, 2))
    data = support.write_h5(folder / "data.h5", x=x, y=np.sin(x))
    space = {"lr": {"log": [1e-4, 0.1]}, "batch_size": {"log_integer": [16, 256]}}
    file, out = folder / "sweep.yaml", folder / "out"
    settings = {"train": str(data), "valid_fraction": 0.2, "epochs": EPOCHS, "threads": 1}
    space |= {"activation": ["relu", "tanh"], "samples": TRIALS // 2}
    file.write_text(json.dumps(settings | {"out": str(out), "sweep": space}))
    support.hpctrain("sweep", "run", file, "--index", 0)
    sweep, first = SweepFolder(out).read(), TrialFolder(out, 0)
    note, summary = read_json(first.note), read_json(first.summary)
    for number in range(1, TRIALS):
        trial = TrialFolder(out, number)
        shutil.copytree(first.path, trial.path, ignore=shutil.ignore_patterns("*.pt"))
        trial.note.write_text(json.dumps(note | {"settings": sweep.identity_of(number)}))
        score = {"valid_rmse": random.Random(number).random()}
        trial.summary.write_text(json.dumps(summary | score, indent=1))
    return file


def status_here(file: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["sweep", "status", str(file)]) == 0


def read_here(out: Path) -> None:
    exec(READ_FILES.replace("sys.argv[1]", repr(str(out))), {})


def decide(out: Path) -> None:
    """At the last rung, whose line lies furthest into each trial's file."""
    shutil.rmtree(TrialFolder(out, 0).path / "decisions", ignore_errors=True)
    sweep = replace(SweepFolder(out).read(), prune={"min_epochs": 3, "factor": 3})
    assert not goes_on(sweep, 0, (), {"epoch": 81, "valid_rmse": 1e9})


def page_megabytes(folder: Path) -> list[float]:
    support.hpctrain("report", folder)
    return [(folder / "report.html").stat().st_size / 1e6]


def long_run(source: Path, folder: Path) -> Path:
    """Noise, which is the worst case for a plotting library's own thinning."""
    run = RunFolder(shutil.copytree(source, folder))
    first, noise = run.read_metrics()[0], np.random.default_rng(0).lognormal(size=(LONG_EPOCHS, 3))
    run.write_metrics(
        first | {"epoch": epoch, "train_loss": a, "valid_loss": b, "lr": c}
        for epoch, (a, b, c) in enumerate(noise.tolist(), 1)
    )
    write_json(run.summary, read_json(run.summary) | {"epochs": LONG_EPOCHS})
    return folder


def run(folder: Path) -> list[Ratio]:
    file, out = make_trials(folder), folder / "out"
    contenders = {
        "status": partial(support.hpctrain, "sweep", "status", file),
        "files": partial(support.python, "-c", READ_FILES, out),
        "status here": partial(status_here, file),
        "files here": partial(read_here, out),
        "decision": partial(decide, out),
    }
    timed = {name: partial(seconds, work) for name, work in contenders.items()}
    status, files, *in_process, decision = interleave(timed, repeats=9, warm_up=True).values()
    imports = support.python("-X", "importtime", "-m", "hpctrain", "sweep", "status", file).stderr
    assert "torch" not in imports.split(), "status has imported torch"
    long_page = page_megabytes(long_run(out / "trial-0000", folder / "long"))
    name = f"Status of {TRIALS:,} trials against reading their files"
    return [
        Ratio(f"{name}: whole process", status, files, "s", at_most=3),
        Ratio(f"{name}: after start-up", *in_process, "s", at_most=3),
        Ratio(
            "A pruning decision among them, against status", decision, in_process[0], "s", at_most=1
        ),
        Ratio(f"Report of {LONG_EPOCHS:,} epochs against 5 MB", long_page, [5], "MB", at_most=1),
        Ratio(
            f"Report of {TRIALS:,} trials against 5 MB", page_megabytes(out), [5], "MB", at_most=1
        ),
    ]

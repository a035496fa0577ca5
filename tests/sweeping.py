"""A small project to sweep in, and ways to look at its results."""

import csv
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.cli.main import main
from tests import support
from tests.training import summary

# 80 training rows make 4 steps an epoch.
BASE = {
    "train": "data.h5", "valid_fraction": 0.2, "batch_size": 20, "epochs": 3, "dtype": "float64",
    "threads": 1, "out": "out",
}  # fmt: skip
FATED = f"{support.PROGRAMS / 'fated_model.py'}:Fated"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with data.h5 in it."""
    x = np.random.default_rng(0).normal(size=(100, 2))
    support.write_h5(tmp_path / "data.h5", x=x, y=np.sin(x[:, :1]) + x[:, 1:], sign=x[:, 0] > 0)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs hpctrain in this process, and gives all that it printed."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*words, status=0):
        capsys.readouterr()
        found = main([str(word) for word in words])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def write_sweep(sweep, name="sweep.yaml", **settings):
    """JSON is YAML too. A setting of None is left out."""
    content = {key: v for key, v in {**BASE, **settings, "sweep": sweep}.items() if v is not None}
    Path(name).write_text(json.dumps(content))
    return name


def results(out="out"):
    """The rows of results.csv, by trial."""
    with Path(out, "results.csv").open(newline="", encoding="utf-8") as file:
        return {int(row["trial"]): row for row in csv.DictReader(file)}


def column(name, out="out"):
    return [row[name] for _, row in sorted(results(out).items())]


def assert_equals_lone_fit(trial, **settings):
    """Gives the lone fit's summary."""
    out = f"lone-{Path(trial).name}"
    DistributedTrainer(**{**BASE, **settings, "out": out, "report": False}).fit()
    ours, theirs = (torch.load(Path(run, "model.pt"))["weights"] for run in (trial, out))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)
    return summary(out)

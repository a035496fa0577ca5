"""The page on ensembles runs as printed, and its ensemble beats a single forecast."""

import re

import pytest
import torch
import xarray as xr

from hpctrain import load_model
from tests.manual.pages import run_page, shown
from tests.support import ROOT, shared
from tests.training import fit_here, summary
from tests.weather import windows


def test_one_epoch_gives_the_scores_and_members_of_the_page(run_here, tmp_path):
    (tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    changes = {"--epochs 3": "--epochs 1", "--members 4": "--members 2"}
    printed = run_here("ensembles.md", changes=changes)
    scores, *rest = shown("ensembles.md")
    assert printed.splitlines()[-2:] == rest
    assert re.search(".*".join(re.findall(r"\w+ by lead", scores)), printed)
    crps = summary("ensemble")["valid_crps_by_lead/t2m"]
    assert len(crps) == 6 and 0 < crps[0] < crps[-1]
    assert "CRPS" in (tmp_path / "ensemble/report.html").read_text()


@pytest.mark.long
def test_the_crps_on_era5_is_below_the_mae_of_the_net_trained_on_mse(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Threads wait long for each other on busy cores.
    (era5 := tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    assert "'realization': 10, 'lead': 6" in run_page("ensembles.md", tmp_path)
    ensemble = summary(tmp_path / "ensemble")
    fit_here(
        train=era5, inputs="t2m", targets="t2m", window=[2, 1], series=True, grid_axes=[0, 1],
        residual=True, valid_fraction=0.1, lr=0.003, batch_size=16, epochs=3, threads=1,
        model=f"{ROOT}/docs/examples/noisy_forecaster.py:Net", out=tmp_path / "single",
        model_args="noise=0",  # Noise could only add to its error.
    )  # fmt: skip
    t2m = xr.concat(map(xr.load_dataset, sorted(era5.iterdir())), "time").t2m
    starts = range(len(t2m) - 7)[-ensemble["valid_rows"] :]  # of the last windows of 8 steps
    frames = torch.tensor(windows(t2m, starts, range(3))).float()
    with torch.no_grad():
        mae = (load_model(tmp_path / "single")(frames[:, :2]) - frames[:, 2:]).abs().mean()
    crps, spread, rmse = (ensemble[f"valid_{n}_by_lead/t2m"][0] for n in ("crps", "spread", "rmse"))
    assert crps < 0.9 * mae
    assert 0.5 < spread / rmse < 1.3

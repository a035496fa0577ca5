"""What is missing in the data stays missing: it is not trained on, and it is not predicted."""

import numpy as np
import onnxruntime
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer, load_model
from hpctrain.cli.main import main
from tests.ranks import on_ranks
from tests.training import fit_here, flags

LAND = np.arange(24).reshape(4, 6) < 9
SEA_MODEL = {
    "inputs": "sst",
    "targets": "sst",
    "window": [2, 1],
    "grid_axes": [0, 1],
    "nan_as_missing": True,
    "hidden": [4],
    "epochs": 1,
    "report": False,
}


def ocean(land=LAND, frames=10):
    values = 285 + np.random.default_rng(0).normal(size=(frames, *land.shape)).astype("f4")
    return np.where(land, np.nan, values)


def saved(path, west=0, **fields):
    named = {name: (("time", "y", "x")[-v.ndim :], v) for name, v in fields.items()}
    xr.Dataset(named, {"y": np.arange(4.0), "x": west + np.arange(6.0)}).to_netcdf(path)
    return path


def predicted(run, data, **options):
    out = data.with_name(f"{data.stem}-forecast.nc")
    assert main(["predict", *flags(run=run, data=data, out=out, **options)]) == 0
    return xr.load_dataset(out)


def assert_missing(values, expected):
    assert_array_equal(np.isnan(np.asarray(values)), np.broadcast_to(expected, values.shape))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sea")
    fit_here(train=saved(folder / "a.nc", sst=ocean()), out=folder / "run", **SEA_MODEL)
    return folder / "run"


def test_land_and_starts_from_an_empty_frame_are_missing_at_every_lead(run, tmp_path):
    sst = ocean()
    sst[4] = np.nan
    sst[7:, 3, 3] = np.nan  # A cloud over the sea is filled.
    forecast = predicted(run, saved(tmp_path / "a.nc", sst=sst), rollout=3).sst
    assert forecast.shape == (9, 3, 4, 6)
    assert_missing(forecast, LAND | np.isin(range(9), [3, 4])[:, None, None, None])


@pytest.mark.filterwarnings("ignore:`torch.jit.load`")
def test_models_and_exports_keep_the_land_and_find_that_of_another_grid(run, tmp_path):
    for kind in ("torchscript", "onnx", "pt2"):
        assert main(["export", *flags(run=run, format=kind, out=tmp_path / f"m.{kind}")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    of_any_grid = [load_model(run), torch.jit.load(tmp_path / "m.torchscript")]
    of_one_grid = [
        torch.export.load(tmp_path / "m.pt2").module(),
        lambda rows: torch.tensor(session.run(None, {"sst": rows.numpy()})[0]),
    ]
    larger = np.eye(5, 8, dtype=bool)
    for model in of_any_grid + of_one_grid:
        cases = [(LAND, LAND), (np.zeros_like(LAND), LAND), (LAND[::-1], LAND[::-1])]
        cases += [(np.ones_like(LAND), True)]
        if model in of_any_grid:
            cases += [(larger, larger), (LAND[1:], LAND[1:])]
        for land, expected in cases:
            rows = torch.tensor(ocean(land, 4)).unflatten(0, (2, 2))
            assert_missing(model(rows).detach(), expected)


def test_another_region_of_the_same_size_has_its_own_land(run, tmp_path):
    open_sea = ocean(np.zeros_like(LAND))
    assert_missing(predicted(run, saved(tmp_path / "a.nc", west=40, sst=open_sea)).sst, False)
    assert_missing(predicted(run, saved(tmp_path / "b.nc", sst=open_sea)).sst, LAND)


def losses_and_forecast(data):
    trainer = DistributedTrainer(**SEA_MODEL, batch_size=4, print_loss=False)
    return trainer.fit(data)["train_loss"], trainer.predict(data)


def test_ranks_agree_on_the_gaps_though_each_sees_some(tmp_path):
    sst = ocean(frames=12)
    sst[3], sst[:8, 3, 3] = np.nan, np.nan
    data = saved(tmp_path / "a.nc", sst=sst)
    loss, forecast = losses_and_forecast(data)
    assert_missing(forecast, LAND | np.isin(range(11), [2, 3])[:, None, None, None])
    for found in on_ranks(2, losses_and_forecast, data):
        assert_allclose(found[0], loss, rtol=1e-5)
        assert_allclose(found[1], forecast, rtol=1e-5)


def test_further_training_moves_the_land(run, tmp_path):
    less = np.arange(24).reshape(4, 6) < 3
    data = saved(tmp_path / "a.nc", sst=ocean(less))
    fit_here(train=data, init_from=run, out=tmp_path / "run", **SEA_MODEL)
    assert_missing(predicted(tmp_path / "run", data).sst, less)


def test_a_model_that_was_stored_without_gaps_predicts_numbers(run):
    model = load_model(run)
    model.layout = type(model.layout)(**model.layout.describe() | {"gaps": None})
    assert_missing(model(torch.tensor(ocean(frames=2))[None]).detach(), False)


def test_places_without_weight_are_missing_and_a_target_follows_other_inputs(tmp_path):
    wind, settings = ocean(np.zeros_like(LAND)), SEA_MODEL | {"inputs": "wind"}
    data = saved(tmp_path / "a.nc", wind=wind, sst=wind + 1, sea=(~LAND).astype("f4"))
    fit_here(train=data, weights="sea", constants="sea", out=tmp_path / "run", **settings)
    wind[0] = np.nan
    forecast = predicted(tmp_path / "run", saved(tmp_path / "b.nc", wind=wind)).sst
    assert_missing(forecast, LAND | (np.arange(9) == 0)[:, None, None, None])
    region = ocean(np.eye(3, 5, dtype=bool), 2)
    assert_missing(load_model(tmp_path / "run")(torch.tensor(region)[None]).detach(), np.eye(3, 5))


def test_windows_from_an_empty_frame_count_neither_in_training_nor_in_validation(tmp_path):
    sst = ocean(frames=12)
    sst[5] = np.nan
    whole = saved(tmp_path / "whole.nc", sst=sst)
    pieces = [saved(tmp_path / "1.nc", sst=sst[:5]), saved(tmp_path / "2.nc", sst=sst[6:])]
    found = []
    for data in (whole, pieces):
        trainer = DistributedTrainer(**SEA_MODEL | {"epochs": 3}, batch_size=16, print_loss=False)
        found.append([*trainer.fit(data)["train_loss"], trainer.evaluate(data)["rmse"]])
    assert_allclose(*found, rtol=1e-4)

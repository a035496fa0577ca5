"""Inputs on a coarse grid, and targets on a fine one."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from hpctrain import DistributedTrainer, load_model
from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from tests.grids.test_gaps import LAND, assert_missing, predicted
from tests.training import fit_here, flags

SETTINGS = {
    "inputs": "coarse",
    "targets": "fine",
    "grid_axes": [-2, -1],
    "nan_as_missing": True,
    "epochs": 1,
    "report": False,
    "print_loss": False,
}
WITH_TERRAIN = {"inputs": ["coarse", "terrain"], "constants": "terrain"}
NET = f"{__name__}:Doubler"


class Doubler(nn.Module):
    def __init__(self, channels=2):
        super().__init__()
        self.up, self.local = nn.ConvTranspose2d(channels, 1, 2, stride=2), nn.Conv2d(1, 1, 1)

    def forward(self, coarse, fine=None):
        return self.up(coarse) if fine is None else self.up(coarse) + self.local(fine)


def pairs():
    draw = np.random.default_rng(0).normal
    fields = {
        "coarse": (("time", "level", "lat", "lon"), draw(280, 5, (12, 2, 2, 3))),
        "fine": (("time", "y", "x"), np.where(LAND, np.nan, draw(10, 2, (12, 4, 6)))),
        "terrain": (("y", "x"), draw(500, 100, (4, 6))),
        "area": ("y", [1.0, 2, 3, 4]),
    }
    coordinates = {
        "time": pd.date_range("2020", periods=12, freq="6h"),
        "level": [850, 500],
        "lat": ("lat", [50.5, 52.5], {"units": "degrees_north"}),
        "lon": ("lon", [0.5, 2.5, 4.5], {"units": "degrees_east"}),
        "y": ("y", 50 + np.arange(4.0), {"units": "degrees_north"}),
        "x": ("x", np.arange(6.0), {"units": "degrees_east"}),
    }
    data = xr.Dataset(fields, coordinates)
    data["crs"] = (), 0, {"grid_mapping_name": "latitude_longitude", "earth_radius": 6371229.0}
    data.fine.attrs["grid_mapping"] = data.terrain.attrs["grid_mapping"] = "crs"
    data.coarse[3, 0, 1, 1] = np.nan
    return data


def saved(data, path):
    data.to_netcdf(path)
    return path


def standardized(values, axes):
    mean, deviation = (f(values, axes, keepdims=True) for f in (np.nanmean, unbiased_deviation))
    return torch.tensor(np.nan_to_num((values - mean) / deviation)), mean, deviation


def unbiased_deviation(values, axes, keepdims):
    return np.nanstd(values, axes, ddof=1, keepdims=keepdims)


@pytest.mark.parametrize("is_turned", [False, True])
def test_training_and_prediction_equal_plain_pytorch(tmp_path, is_turned):
    data, ours, plain = pairs(), Doubler().double(), Doubler().double()
    plain.load_state_dict(ours.state_dict())
    settings = SETTINGS | WITH_TERRAIN | {"weights": "area", "constants": ["terrain", "area"]}
    settings |= {"optimizer": "sgd", "lr": 0.1, "epochs": 3, "batch_size": 12, "dtype": "float64"}
    trainer = DistributedTrainer(ours, **settings)
    stored = data.isel(lat=[1, 0]).transpose(..., "lon", "lat") if is_turned else data
    trainer.fit(path := saved(stored, tmp_path / "pairs.nc"))

    coarse, _, _ = standardized(data.coarse.values, (0, 2, 3))
    terrain, _, _ = standardized(np.tile(data.terrain.values, (12, 1, 1, 1)), (0, 2, 3))
    weights = np.broadcast_to(data.area.values[:, None] * ~LAND, data.fine.shape)
    fine, mean, deviation = standardized(data.fine.values, (0, 1, 2))
    weights, optimizer = torch.tensor(weights), torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        errors = (plain(coarse, terrain)[:, 0] - fine).square()
        ((errors * weights).sum() / weights.sum()).backward()
        optimizer.step()
    expected = plain(coarse, terrain)[:, 0].detach().numpy() * deviation + mean
    assert_allclose(trainer.predict(path), np.where(LAND, np.nan, expected), rtol=1e-9)


@pytest.fixture(scope="module", params=[{}, WITH_TERRAIN], ids=["coarse", "with terrain"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("downscaler")
    settings = SETTINGS | request.param | {"valid_fraction": 0.25, "report": not request.param}
    fit_here(train=saved(pairs(), folder / "a.nc"), out=folder / "run", model=NET, **settings)
    return folder / "run", bool(request.param)


def test_predictions_have_the_coordinates_and_the_land_of_the_fine_grid(run, tmp_path):
    data = pairs().drop_vars("fine")
    given = data if run[1] else data.drop_dims(["y", "x"]).drop_vars("crs")
    written = predicted(run[0], saved(given, tmp_path / "a.nc"))
    first = written.fine
    assert written[first.grid_mapping].earth_radius == 6371229
    assert first.dims == ("time", "y", "x") and "lat" not in first.coords
    assert_array_equal(first.y, data.y)
    assert_array_equal(first.x, data.x)
    assert_missing(first, LAND)
    turned = given.isel(lat=[1, 0]).transpose(..., "lon", "lat")
    assert predicted(run[0], saved(turned, tmp_path / "b.nc")).fine.equals(first)


def test_another_region_has_coordinates_only_from_an_input_on_the_fine_grid(run, tmp_path, capsys):
    region = pairs().drop_vars("fine").isel(lon=[1, 2], x=slice(2, 6))
    fine = predicted(run[0], saved(region, tmp_path / "a.nc")).fine
    assert fine.shape == (12, 4, 4)
    elsewhere = saved(pairs().assign_coords(lon=[20.5, 22.5, 24.5]), tmp_path / "b.nc")
    if run[1]:
        assert_array_equal(fine.x, region.x)
        assert_missing(fine, LAND[:, 2:])
        assert main(["predict", *flags(run=run[0], data=elsewhere, out=tmp_path / "c.nc")])
        assert "Give both for one region" in capsys.readouterr().err
    else:
        for one in (fine, predicted(run[0], elsewhere).fine):
            assert set(one.coords) == {"time"}
            assert_missing(one, False)
        assert "no input lies on the grid of the targets" in capsys.readouterr().err


def test_exports_give_the_fine_grid(run, tmp_path):
    data = pairs()
    inputs = [data.coarse.values, np.tile(data.terrain.values, (12, 1, 1))][: 1 + run[1]]
    inputs = [torch.tensor(values, dtype=torch.float32) for values in inputs]
    expected = predicted(run[0], saved(data, tmp_path / "a.nc")).fine.values
    for name in ("torchscript", "onnx"):
        assert main(["export", *flags(run=run[0], format=name, out=tmp_path / name)]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "onnx")
    feed = {port.name: v.numpy() for port, v in zip(session.get_inputs(), inputs, strict=True)}
    assert_allclose(session.run(None, feed)[0], expected, rtol=1e-5)
    for model in (load_model(run[0]), torch.jit.load(tmp_path / "torchscript")):
        assert_allclose(model(*inputs).detach(), expected, rtol=1e-5)


def test_two_files_may_call_their_axes_alike(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    data = pairs()
    saved(data[["coarse"]], folder / "coarse.nc")
    saved(data[["fine", "crs"]].rename(y="lat", x="lon"), folder / "fine.nc")
    assert main(["inspect", str(folder)]) == 0
    assert (
        "--inputs coarse --targets fine --grid_axes -2 -1, and a --model that maps 2 channel(s) on "
        "a grid of 2 x 3 to 1 channel(s) on a grid of 4 x 6."
    ) in " ".join(capsys.readouterr().out.split())
    fit_here(train=folder, out=tmp_path / "run", model=NET, **SETTINGS)
    fine = predicted(tmp_path / "run", saved(data[["coarse"]], tmp_path / "new.nc")).fine
    assert fine.dims == ("time", "lat", "lon")
    assert_array_equal(fine.lat, data.y)


def test_a_fine_field_is_rolled_out_under_a_coarse_forcing(tmp_path):
    net, data = Doubler(), pairs()
    settings = SETTINGS | {"inputs": ["coarse", "fine"], "window": [1, 1], "residual": True}
    trainer = DistributedTrainer(net, rollout=2, **settings)
    trainer.fit(path := saved(data, tmp_path / "a.nc"))
    for parameter in net.parameters():
        parameter.detach().zero_()
    persistence = data.fine.values[:10, None].repeat(3, 1)
    assert_allclose(trainer.predict(path, rollout=3), persistence, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        (None, {}, r"'coarse' has the grid \[2, 3\] .* needs one grid"),
        (nn.Conv2d(2, 1, 1), {}, r"\[rows, 1, 4, 6\], and it gives \[rows, 1, 2, 3\]"),
        (
            nn.Conv2d(2, 1, 1),
            WITH_TERRAIN,
            r"does not take 2 input.* \[rows, 2, 2, 3\], float32 \[rows, 1, 4, 6\]",
        ),
        (Doubler(), {"crop": 2}, "crop takes one patch"),
        (Doubler(), {"window": [1, 1], "residual": True}, "among the inputs"),
        (Doubler(), {"window": [1, 1], "rollout": 2}, "among the inputs"),
        (Doubler(), {"weights": "lat", "constants": "lat"}, "neither a map on the grid"),
    ],
)
def test_what_cannot_span_two_grids_is_refused(tmp_path, model, changes, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(model, **SETTINGS | changes).fit(saved(pairs(), tmp_path / "a.nc"))

"""Random forms of one data set give the same results, and data that means another thing is refused.

Expected values come from xarray and plain PyTorch, on the data as it was before it was written.
"""

import re
from random import Random

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.grids.forms import STEPS, Form, dates, in_original_form, original, write_archive
from tests.training import fit_here, flags, metrics, saved_weights
from tests.weather import everything, save, windows

DATA = original()
CHANNELS_IN, CHANNELS_OUT, POINTS = 17, 6, 12
RATE = 0.5
TRAINING = {
    "inputs": ["t", "gas", "time:day", "terrain"], "targets": ["t", "gas"], "constants": "terrain",
    "window": [2, 1], "series": True, "grid_axes": [-2, -1], "standardize": False,
    "model": f"{__name__}:Placed", "dtype": "float64", "optimizer": "sgd", "lr": RATE, "epochs": 1,
    "batch_size": STEPS, "period": ["2021-01-10T06", "2021-01-11T12"],
}  # fmt: skip
STARTS_IN_PERIOD, ALL_STARTS = range(1, 5), range(STEPS - 2)


def seeds(quick, total):
    """Run a test with `total` seeds, of which --quick keeps the first `quick`."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


class Placed(torch.nn.Module):
    """A linear map of the channels, with weights of its own for each grid point.

    The weights start at zero, so the function that is learned does not depend on the data's order.
    Once trained, the model gives other values if a level, label or point comes at another place.
    """

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(CHANNELS_OUT, CHANNELS_IN, POINTS).double())

    def forward(self, x):
        return torch.einsum("ocp,bcp->bop", self.weight, x.flatten(2)).unflatten(2, x.shape[2:])


def frames(starts, steps):
    return [torch.tensor(windows(DATA[name], starts, steps)) for name in ("t", "gas")]


def next_frames(model, t, gas, starts):
    """Apply the model in plain PyTorch to two steps of each field."""
    angles = 2 * np.pi * windows(DATA.time.dt.hour / 24, starts, range(2))
    clock = torch.tensor(np.stack([np.sin(angles), np.cos(angles)], -1))[..., None, None]
    terrain = torch.tensor(DATA.terrain.values)[None, None, None]
    parts = [part.flatten(1, 2).expand(len(t), -1, 3, 4) for part in (t, gas, clock, terrain)]
    return model(torch.cat(parts, 1))[:, None].chunk(2, 2)


def plain_loss(model, starts):
    outputs = next_frames(model, *frames(starts, range(2)), starts)
    return sum(map(torch.nn.functional.mse_loss, outputs, frames(starts, [2]))) / 2


def plain_model(updates):
    model = Placed()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(updates):
        optimizer.zero_grad()
        plain_loss(model, STARTS_IN_PERIOD).backward()
        optimizer.step()
    return model.requires_grad_(False)


def assert_forecast(run, data, model, out, **settings):
    """Compare two leads from three starts with those of the plain model, by their coordinates."""
    starts, period = np.arange(2, 5), ["2021-01-10T18", "2021-01-11T06"]
    settings |= {"run": run, "data": data, "rollout": 2, "period": period, "out": out}
    assert main(["predict", *flags(**settings)]) == 0
    given = frames(starts, range(2))
    first = next_frames(model, *given, starts)
    fed_back = [torch.cat([old[:, 1:], new], 1) for old, new in zip(given, first, strict=True)]
    second = next_frames(model, *fed_back, starts + 1)
    written, day_and_hour = xr.load_dataset(out, decode_timedelta=False), "%Y-%m-%d %H"
    for name, *leads in zip(("t", "gas"), first, second, strict=True):
        found = in_original_form(written[name])
        assert_allclose(found, torch.cat(leads, 1), rtol=1e-9, atol=1e-12)
        wanted = DATA.time[starts + 1].dt.strftime(day_and_hour)
        assert_array_equal(found.time.dt.strftime(day_and_hour), wanted)


def archive(folder, seed, data=DATA, **options):
    """Write the data in a random form, which a failing test shows."""
    print(*write_archive(data, folder, f"{folder.name} {seed}", **options).items(), sep="\n")
    return folder


@pytest.fixture(scope="module")
def run(scratch):
    """A run of one update on the data in its original form."""
    folder = scratch()
    fit_here(**TRAINING, train=save(DATA, folder / "original.nc"), out=folder / "run")
    return folder / "run"


@seeds(1, 8)
def test_every_form_gives_the_same_batches(seed, tmp_path):
    forms = write_archive(DATA, tmp_path, seed).values()
    fields = [Field(name, steps=range(3)) for name in ("t", "gas")]
    data = ShardedDataset(tmp_path, [*fields, Field("terrain", constant=True)], series=True)
    found = everything(data)

    def is_in_order(name, form, grid):
        places = form.places | {axis: grid.places[axis] for axis in ("lat", "lon")}
        field = DATA[name].isel(places, missing_dims="ignore")
        values = field.transpose(*form.axes, missing_dims="ignore").values
        if name == "terrain":
            return np.array_equal(found[name], [values] * len(ALL_STARTS))
        return np.array_equal(found[name], windows(values, ALL_STARTS, range(3)))

    # Each field comes in the order of one of the files, and all with their points in one order.
    assert any(
        all(any(is_in_order(name, form, grid) for form in forms) for name in DATA) for grid in forms
    ), forms


@seeds(1, 4)
def test_every_form_gives_the_same_forecast(seed, run, tmp_path):
    out = tmp_path / Random(seed).choice(["forecast.nc", "forecast.zarr"])
    assert_forecast(run, archive(tmp_path / "new", seed), plain_model(1), out)


@seeds(0, 1)
def test_time_as_the_last_axis_is_refused_until_it_is_named(seed, run, tmp_path, capfd):
    """Time as the last axis is the one form that is refused. No other test accepts a refusal."""
    new, out = archive(tmp_path / "last", seed, time_last=True), tmp_path / "forecast.nc"
    assert main(["predict", *flags(run=run, data=new, out=out)]) == 2
    assert "Set row_axis to 3" in capfd.readouterr().err
    assert_forecast(run, new, plain_model(1), out, row_axis=3)


@seeds(0, 3)
def test_every_form_trains_and_validates_alike(seed, tmp_path):
    train, valid = (
        archive(tmp_path / "train", seed, grid_last=True),
        archive(tmp_path / "valid", seed),
    )
    fit_here(**TRAINING, train=train, valid=valid, out=tmp_path / "run")
    model = plain_model(1)
    assert_allclose(metrics(tmp_path / "run")[-1]["valid_loss"], plain_loss(model, ALL_STARTS))
    assert_forecast(tmp_path / "run", valid, model, tmp_path / "forecast.nc")


@seeds(0, 2)
def test_every_form_trains_on_alike_with_init_from(seed, run, tmp_path):
    more = archive(tmp_path / "more", seed)
    fit_here(**TRAINING, train=more, init_from=run, out=tmp_path / "run")
    assert_forecast(tmp_path / "run", more, plain_model(2), tmp_path / "forecast.nc")


@pytest.mark.parametrize("turns_validation", [False, True])
def test_a_square_map_of_weights_is_placed_by_the_names_of_its_axes(turns_validation, tmp_path):
    square = DATA.isel(level=0, lon=slice(3), drop=True)
    square["area"] = abs(square.terrain).T
    valid = (
        square.assign(t=square.t.transpose("time", "lon", "lat")) if turns_validation else square
    )
    fit_here(
        train=save(square, tmp_path / "train.nc"), valid=save(valid, tmp_path / "valid.nc"),
        inputs="t", targets="t", weights="area", constants="area", window=[1, 1],
        grid_axes=[0, 1], epochs=1, standardize=False, dtype="float64", out=tmp_path / "run",
        model="torch.nn:Conv2d", model_args=["in_channels=1", "out_channels=1", "kernel_size=1"],
    )  # fmt: skip
    factor, offset = saved_weights(tmp_path / "run")
    errors = (factor * square.t.shift(time=1) + offset - square.t) ** 2
    assert_allclose(
        metrics(tmp_path / "run")[-1]["valid_loss"], errors.weighted(square.area).mean()
    )


# Data that means another thing, and patterns for its side and the original's in the refusal.
CHANGES = {
    "levels": (
        DATA.assign_coords(level=DATA.level.copy(data=[850.0, 700, 250])),
        r"\b700",
        r"\b500",
    ),
    "labels": (DATA.assign_coords(species=["ozone", "so2", "methane"]), "so2", "co2"),
    "units": (DATA.assign(t=DATA.t.assign_attrs(units="degC")), "'degC'", "'K'"),
    "time step": (DATA.assign_coords(time=dates(step="3h")), "3 hours", "6 hours"),
}


@pytest.mark.parametrize("change", CHANGES)
@seeds(0, 1)
def test_another_meaning_is_refused_in_every_form(seed, change, run, tmp_path, capfd):
    data, *sides = CHANGES[change]
    other, out = archive(tmp_path / "other", f"{change} {seed}", data), tmp_path / "out"
    original_file = run.parent / "original.nc"
    one_file = Form(f"{change} {seed}", ["standard"]).write(data, tmp_path / "one")
    for command in (
        ["predict", *flags(run=run, data=other, out=out)],
        ["fit", *flags(**TRAINING, train=original_file, valid=other, out=out)],
        ["fit", *flags(**TRAINING | {"series": False}, train=[original_file, one_file], out=out)],
    ):
        capfd.readouterr()
        assert main(command) == 2
        message = capfd.readouterr().err
        assert all(re.search(side, message) for side in sides), message


def test_variables_on_other_regions_are_refused_under_any_name_but_may_be_staggered(tmp_path):
    def with_gas_moved(degrees):
        gas = DATA[["gas"]].assign_coords(lat=DATA.lat.copy(data=DATA.lat.values / 4 + degrees))
        save(gas.rename(lat="y"), tmp_path / "gas.nc")
        return ShardedDataset(tmp_path, ["t", "gas"])

    save(DATA[["t"]].assign_coords(lat=DATA.lat.copy(data=DATA.lat.values / 4)), tmp_path / "t.nc")
    assert_array_equal(everything(with_gas_moved(5))["gas"], DATA.gas)
    with pytest.raises(InputError, match=r"(?=.*\b60\.025)(?=.*\b10\.025).*same coordinates"):
        with_gas_moved(50)

"""A model keeps the coordinates and the time step of training, and other data is held to them."""

import json

import numpy as np
import pytest
import torch
import xarray as xr

from hpctrain import DistributedTrainer, InputError, load_model
from tests.support import ROOT
from tests.training import assert_close, flat
from tests.weather import save, weather

SMALL = {"epochs": 1, "report": False, "print_loss": False, "dtype": "float64", "window": [1, 1]}
DATA = weather(8, 3, 4)
UPSIDE_DOWN = DATA.isel(level=[1, 0]).rename(level="pressure_level")


@pytest.fixture
def saved(tmp_path):
    names = (tmp_path / f"{number}.nc" for number in range(99))
    return lambda data: save(data, next(names))


def trained(data, valid=None, field="z", **settings):
    given = SMALL | {"grid_axes": [-2, -1], "hidden": [3]} | settings
    trainer = DistributedTrainer(inputs=field, targets=field, **given)
    return trainer, trainer.fit(data, valid)


@pytest.mark.parametrize("field", ["z", "z[:, 0]"])
def test_levels_are_those_of_training(saved, tmp_path, field):
    path, other = saved(DATA), saved(UPSIDE_DOWN)
    _, history = trained(path, other, field, out=tmp_path / "run")
    trainer = DistributedTrainer.restore(tmp_path / "run")
    assert_close(history["valid_loss"][-1], trainer.evaluate(path)["loss"])
    expected = trainer.predict(path)
    assert_close(trainer.predict(other), expected[:, :, ::-1] if field == "z" else expected)
    with pytest.raises(InputError, match=r"has the level 700.*trained on has the level 850"):
        trainer.predict(saved(DATA.assign_coords(level=[700, 500])))


def test_validation_data_may_have_its_axes_in_another_order(saved):
    path = saved(DATA)
    turned = saved(DATA.transpose("time", "lon", "lat", "level"))
    trainer, history = trained(path, turned, grid_axes=[])
    assert_close(history["valid_loss"][-1], trainer.evaluate(path)["loss"])


@pytest.mark.parametrize("field", ["z", "z[:, 0]"])
def test_init_from_keeps_the_levels_apart_and_may_learn_others(saved, tmp_path, field):
    first = tmp_path / "first"
    trained(saved(DATA), field=field, out=first)
    expected, _ = trained(saved(DATA), field=field, init_from=first)
    in_other_units = UPSIDE_DOWN.assign(z=UPSIDE_DOWN.z.assign_attrs(units="km"))
    for same in (in_other_units, DATA.assign_coords(level=[300, 200])):
        found, _ = trained(saved(same), field=field, init_from=first)
        assert_close(flat(found.model), flat(expected.model))
    if field == "z":
        with pytest.raises(InputError, match="must at least keep their places"):
            trained(saved(DATA.assign_coords(level=[500, 200])), init_from=first)


def test_the_time_step_is_that_of_training(saved):
    hourly = weather(48, 3, 4, freq="h")
    sixth, path = saved(hourly.isel(time=slice(None, None, 6))), saved(hourly)
    trainer, _ = trained(sixth)
    for use in (trainer.predict, lambda data: trained(sixth, data)):
        with pytest.raises(InputError, match=r"step of 1 hour, .* 6 hours.*dilation 6 times"):
            use(path)
    dilated, _ = trained(path, dilation=6)
    with pytest.raises(InputError, match=r"step of 36 hours, .* 6 hours"):
        dilated.predict(sixth)
    monthly, _ = trained(saved(weather(8, 3, 4, freq="MS")))
    february = saved(weather(2, 3, 4, start="2021-02-01", freq="MS"))
    assert len(monthly.predict(february)) == 2


class KnowsItsPlaces(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.place = torch.nn.Parameter(torch.rand(shape, dtype=torch.float64))

    def forward(self, x):
        return x[:, :1] * self.place + x[:, 1:]


@pytest.mark.parametrize("sides", [{"cell": 7}, {"j": 3, "i": 4}])
def test_points_are_found_by_their_auxiliary_coordinates(saved, sides):
    random, axes, shape = np.random.default_rng(0), tuple(sides), tuple(sides.values())
    mesh = xr.Dataset(
        {"u": (("time", *axes), random.random((4, *shape))), "bed": (axes, random.random(shape))},
        {"time": DATA.time[:4]}
        | {name: (axes, 80 * random.random(shape)) for name in ("lat", "lon")},
    )
    moved = mesh.isel({axis: np.roll(range(side), 2) for axis, side in sides.items()})
    moved = moved.assign_coords({axis: range(side) for axis, side in sides.items()})
    moved.bed.encoding["coordinates"] = None
    fields = {"inputs": ["u", "bed"], "targets": "u", "constants": "bed"}
    trainer = DistributedTrainer(
        KnowsItsPlaces(*shape), grid_axes=list(range(len(shape))), **fields, **SMALL
    )
    trainer.fit(path := saved(mesh))
    expected = np.roll(trainer.predict(path), 2, tuple(range(2, 2 + len(shape))))
    assert_close(trainer.predict(saved(moved)), expected)
    numbered = mesh.assign_coords({axis: range(side) for axis, side in sides.items()})
    mlp, _ = trained(path := saved(numbered), field="u", grid_axes=[])
    assert_close(mlp.evaluate(saved(moved))["loss"], mlp.evaluate(path)["loss"])


def test_any_grid_axis_may_have_another_resolution(saved):
    def on_radii(width):
        data = weather(4, 3, width).rename(lon="radius")
        return saved(data.assign_coords(radius=np.linspace(0, 1, width)))

    assert trained(on_radii(3))[0].predict(on_radii(5)).shape[-1] == 5


def test_an_mlp_of_whole_frames_takes_no_other_region(saved):
    trainer, _ = trained(path := saved(DATA), grid_axes=[])
    order, elsewhere = [2, 0, 1, 3], saved(DATA.assign_coords(lon=DATA.lon + 1))
    assert_close(trainer.predict(saved(DATA.isel(lon=order))), trainer.predict(path)[..., order])
    with pytest.raises(InputError, match=r"has the lon 1, 3\.5.*has the lon 0, 2\.5"):
        trainer.predict(elsewhere)
    own = DistributedTrainer(torch.nn.Conv2d(1, 1, 1).double(), inputs="t", targets="t", **SMALL)
    own.fit(path)
    assert_close(own.predict(elsewhere), own.predict(path))


def test_an_ensemble_takes_runs_of_one_form(saved, tmp_path):
    forms = {"a": DATA, "b": DATA.assign_coords(lat=DATA.lat.astype("f4")), "c": UPSIDE_DOWN}
    for name, data in (forms | {"d": weather(8, 3, 4, freq="h")}).items():
        trained(saved(data), out=tmp_path / name)
    load_model([tmp_path / "a", tmp_path / "b"])
    for name, words in {"c": "in another order", "d": "time step of 1 hour"}.items():
        with pytest.raises(InputError, match=f"do not fit together.*{words}"):
            load_model([tmp_path / "a", tmp_path / name])


def test_a_model_that_knows_no_coordinates_predicts_as_it_did(saved):
    """expected.json holds the forecast that the release made, which also trained the model."""
    folder = ROOT / "tests/formats/forecast"
    expected = json.loads((folder / "expected.json").read_text())
    data = xr.load_dataset(folder / "weather.cdf")
    trainer = DistributedTrainer.restore(folder / "run")
    unknown = data.assign_coords(level=[700, 300], time=xr.date_range("2021", periods=8, freq="h"))
    for path in (folder / "weather.cdf", saved(unknown), saved(data.isel(lat=[2, 1, 0]))):
        for found, values in zip(trainer.predict(path, rollout=2), expected, strict=True):
            assert_close(found, values)

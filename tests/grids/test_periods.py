"""The settings period and valid_period and the computed fields, against xarray and formulas."""

import datetime
import warnings

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from hpctrain.settings.checking import make_settings
from hpctrain.settings.yaml_file import parse
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import flags, saved_weights
from tests.weather import everything, save, save_pieces, weather, windows

FORECAST = {
    "inputs": ["t", "sun", "time:day"], "targets": ["t"], "window": [2, 1], "series": True,
    "grid_axes": [0, 1], "residual": True, "epochs": 1, "hidden": [4], "report": False,
    "dtype": "float64",
}  # fmt: skip
CALENDARS = ["standard", "noleap", "360_day", "julian"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_calendar(calendar, start="2020-02-26", **options):
    return weather(height=2, width=2, start=start, calendar=calendar, use_cftime=True, **options)


def phases(times):
    """The fields time:day and time:year, from each date's own parts."""
    day = (times.dt.hour + times.dt.minute / 60) / 24
    year = (times.dt.dayofyear - 1 + day) / times.dt.days_in_year
    angles = {"time:day": 2 * np.pi * day.values, "time:year": 2 * np.pi * year.values}
    return {name: np.stack([np.sin(a), np.cos(a)], -1) for name, a in angles.items()}


@pytest.mark.parametrize("calendar", CALENDARS)
def test_a_period_takes_what_xarray_selects(calendar, tmp_path):
    data = in_calendar(calendar, steps=40, freq="5h")
    floats = {"time": {"units": "days since 1850-01-01", "dtype": "float64"}}
    pieces = save_pieces(data, tmp_path / "pieces", [9, 25])
    store = save(data, tmp_path / "all.zarr", floats)
    for period in [
        ("2020", "2020"), ("1999", "2020-02"), ("2020-03", "9999"), ("2020-02-27", "2020-03-02"),
        ("2020-02-26T05", "2020-02-27T06"), ("2020-02-26 05:01", "2020-02-28 01:59:59"),
        ("20200227", "20200228"),
    ]:  # fmt: skip
        wanted = data.t.sel(time=slice(*period)).values
        assert_array_equal(everything(ShardedDataset(store, "t", period=period))["t"], wanted)
        field = Field("t", steps=range(2))
        found = ShardedDataset(pieces, field, series=True, stride=3, period=period)
        starts = range(0, len(wanted) - 1, 3)
        assert_array_equal(everything(found)["t"], windows(wanted, starts, range(2)))


def test_dates_are_taken_as_people_type_them():
    def period(value):
        return make_settings({"period": value}).period

    assert period(parse("period: [0850, 2020-01-02]", "")["period"]) == ["0850", "2020-01-02"]
    with_times = ["2020-01-01 06:00", "2020-01-02 12:00:00"]
    for text in ("period: {} {}", "period: [{}, {}]"):
        assert period(parse(text.format(*with_times), "")["period"]) == with_times
    assert period(" ".join(with_times).split()) == with_times
    assert period((850, datetime.date(2020, 1, 2))) == ["0850", "2020-01-02"]
    for value, words in [
        ("2020", "period: takes two dates"), ("2020 01/02/2021", "period: takes ISO dates"),
        ("2020 2020-13", "ISO dates"), ("2021 2020-12", "before it starts"),
    ]:  # fmt: skip
        with pytest.raises(InputError, match=words):
            period(value)


def test_a_period_that_cannot_be_taken_is_refused(tmp_path):
    data = in_calendar("360_day")
    save(data, tmp_path / "a.nc")
    save(data.isel(time=[0, 9, 1]), tmp_path / "mixed.nc")
    write_h5(tmp_path / "plain.h5", t=data.t.values)
    for path, end, words in [
        ("a.nc", "2020-01", "no time in period 2020 2020-01. Its times run from 2020-02-26T00"),
        ("a.nc", "2020-12-31", "calendar, 360_day, does not have"),
        ("mixed.nc", "2020-02-26", "not in order"),
        ("plain.h5", "2020", "period needs dates"),
    ]:
        with pytest.raises(InputError, match=words):
            ShardedDataset(path, "t", period=("2020", end))
    with pytest.raises(InputError, match="period applies to files"):
        DistributedTrainer(period="2020 2020").fit((np.ones((4, 1)), np.ones((4, 1))))
    with pytest.raises(InputError, match="leaves nothing to train on"):
        DistributedTrainer(**FORECAST, valid_period="2020 2020").fit("a.nc")
    with pytest.raises(InputError, match="valid_period 2020-02-26T00 2020-02-26T06: A window of 3"):
        DistributedTrainer(**FORECAST, valid_period="2020-02-26T00 2020-02-26T06").fit("a.nc")


@pytest.mark.parametrize(
    "changes", [{"valid_rollout": 2}, {"window": None, "series": False, "residual": False}]
)
def test_training_on_periods_equals_training_on_files_of_them(changes, tmp_path):
    data, settings = in_calendar("noleap", steps=40), FORECAST | changes
    pieces = save_pieces(data, tmp_path / "pieces", [9, 25])
    period, held = ("2020-02-27", "2020-03-05"), ("2020-03-01", "2020-03-02T06")
    train, valid = (data.sel(time=slice(*dates)) for dates in (period, held))
    rest = save(train.drop_sel(time=valid.time), tmp_path / "rest.nc")
    train, valid = save(train, tmp_path / "train.nc"), save(valid, tmp_path / "valid.nc")

    def losses(*data, **given):
        with warnings.catch_warnings(action="ignore"):  # Time jumps in rest.nc.
            history = DistributedTrainer(**settings, **given).fit(*data)
        return history["train_loss"] + history["valid_loss"]

    periods = {"period": period, "valid_period": held}
    for same_files in ([pieces], [pieces, pieces]):
        assert_allclose(losses(*same_files, **periods), losses(rest, valid), rtol=1e-9)
    other = save(data, tmp_path / "other.nc")
    assert_allclose(losses(pieces, other, **periods), losses(train, valid), rtol=1e-9)


def test_flags_choose_the_times_of_training_and_the_starts_of_forecasts(tmp_path, capsys):
    data = in_calendar("standard", steps=40)
    pieces = save_pieces(data, tmp_path / "pieces", [12, 25])
    given = FORECAST | {"train": pieces, "valid": pieces, "period": [2019, "2020-02"]}
    given |= {"valid_period": ["2020-03-04", 2021], "dilation": 2}
    assert main(["check", *flags(**given)]) == main(["fit", *flags(**given, out="run")]) == 0
    assert "trained on too" not in capsys.readouterr().err
    weights = saved_weights(tmp_path / "run")
    assert main(["fit", "--config", "run/config.yaml", "--out", "again"]) == 0
    assert_array_equal(saved_weights(tmp_path / "again"), weights)

    def forecast(*words):
        line = ["predict", "--run", "run", "--data", str(pieces), "--rollout", "3", "--out", "f.nc"]
        assert main([*line, *words]) == 0
        return xr.load_dataset("f.nc").t

    whole, period = forecast(), ("2020-02-29", "2020-03-03T06")
    wanted = whole.sel(time=slice(*period))
    assert (len(whole), len(wanted)) == (34, 14)
    xr.testing.assert_allclose(forecast("--period", *period, "--stride", "4"), wanted[::4])
    in_python = DistributedTrainer.restore("run").predict(pieces, 3, period=period)
    assert_allclose(in_python, wanted)


def fit_and_forecast(folder):
    periods = {"period": "2020-02-27 2020-03-05", "valid_period": "2020-03-01 2020-03-02"}
    trainer = DistributedTrainer(**FORECAST, **periods, rollout=2)
    trainer.fit(folder)
    return trainer.predict(folder, 2, period=("2020-03", "2020-03"))


def test_periods_give_one_result_on_two_ranks_and_from_one_file_for_each_variable(tmp_path):
    data = in_calendar("standard", steps=40)
    wanted = fit_and_forecast(save(data, tmp_path / "all.nc"))
    save_pieces(data[["t"]], tmp_path / "apart", [9, 25])
    save(data[["sun"]], tmp_path / "apart" / "sun.nc")
    for found in on_ranks(2, fit_and_forecast, tmp_path / "apart"):
        assert_allclose(found, wanted, rtol=1e-9)


def test_a_period_goes_with_trajectories_and_with_a_split_by_a_field(tmp_path):
    members = xr.concat([weather(seed=seed) for seed in range(4)], "member", data_vars="all")
    save(members.assign(kind=("member", [0, 0, 1, 1])), tmp_path / "a.nc")
    settings = FORECAST | {"series": False, "trajectory_axis": 0, "period": "2020-01-02 2020-01-05"}
    split = {"split_by": "kind", "constants": ["kind"], "valid_fraction": 0.5}
    assert DistributedTrainer(**settings, **split).fit("a.nc")["rows"] == [2 * 14]
    held = {"valid_period": "2020-01-03 2020-01-03"}
    assert DistributedTrainer(**settings, **held).fit("a.nc")["rows"] == [4 * (2 + 6)]


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(("freq", "ending"), [("450min", ".nc"), ("MS", ".zarr")])
def test_computed_fields_follow_the_calendar_past_the_end(calendar, freq, ending, tmp_path):
    data = in_calendar(calendar, "2019-12-28", steps=24, freq=freq)
    wanted = phases(data.time)
    pieces = save_pieces(data.isel(time=slice(16)), tmp_path / "pieces", [7], ending)
    ahead = [Field("t", steps=range(2)), *(Field(name, steps=range(10)) for name in wanted)]
    within = [*(Field(name, steps=range(2)) for name in wanted), ahead[0]]
    for fields, frames, budget in ((ahead, 10, 2**20), (ahead, 10, 300), (within, 2, 300)):
        with warnings.catch_warnings(action="ignore"):  # of the small budget
            found = everything(ShardedDataset(pieces, fields, series=True, memory_budget=budget))
        for name, values in wanted.items():
            assert_allclose(found[name], windows(values, range(15), range(frames)), atol=1e-9)


@pytest.mark.parametrize(("frames_in", "grid_axes"), [(2, [0, 1]), (1, [1])])
def test_a_forecast_from_the_newest_analysis_gets_the_times_ahead(frames_in, grid_axes, tmp_path):
    data = in_calendar("noleap", "2020-12-28").rename(time="valid_time")
    save(data, tmp_path / "all.nc")
    save(data.isel(valid_time=slice(12, 12 + frames_in)), tmp_path / "now.nc")
    settings = {"inputs": ["time:year", "t", "time:day"], "window": [frames_in, 1], "rollout": 2}
    trainer = DistributedTrainer(**FORECAST | settings | {"grid_axes": grid_axes, "crop": 1})
    trainer.fit("all.nc")
    clocks, now = phases(data.valid_time), torch.tensor(data.t.values[None, 12 : 12 + frames_in])
    for start, found in enumerate(trainer.predict("now.nc", 6)[0], 12):
        day, year = (torch.tensor(one[None, start : start + frames_in]) for one in clocks.values())
        now = torch.cat([now[:, 1:], trainer.model(year, now, day).detach()], 1)
        assert_allclose(found, now[0, -1], rtol=1e-9)


def test_a_stored_member_wins_over_a_computed_field_and_times_are_required(tmp_path):
    table = np.array([(3, 0.5), (4, 1.5)], [("day", "i4"), ("hour", "f4")])
    with h5py.File("a.h5", "w") as file:
        file["time"], file["t"] = table, np.ones(2)
    assert everything(ShardedDataset("a.h5", ["time:day", "t"]))["time:day"].tolist() == [3, 4]
    with pytest.raises(InputError, match="'time:year' needs dates"):
        ShardedDataset("a.h5", ["time:year", "t"])

"""From a folder of fields to a forecast, by flags alone."""

import json
import re
import shlex

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

from hpctrain import load_model
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.support import PROGRAMS, ROOT, hpctrain, python, shared, write_h5
from tests.training import fit_here, flags, metrics, summary
from tests.weather import everything, save, save_pieces, weather, windows

NET = f"{ROOT}/docs/examples/forecaster.py:net"
# From the README of the ERA5 files.
PERSISTENCE = [0.52937, 0.99898, 1.42977, 1.81874, 2.16654, 2.47255]


def era5():
    files = sorted(shared("data/fields/era5").iterdir())
    return {
        "train": files[:3], "valid": files[3:], "inputs": "t2m", "targets": "t2m", "window": [2, 1],
        "series": True, "grid_axes": [0, 1], "residual": True, "valid_rollout": 6, "batch_size": 16,
        "threads": 1,
    }  # fmt: skip


def suggested(capsys, *paths):
    assert main(["inspect", *map(str, paths)]) == 0
    output = capsys.readouterr().out
    line = re.search(r"^  hpctrain fit (.*) --out run", output, re.M)
    return line and shlex.split(line[1]), output


def test_zeros_give_the_errors_of_persistence(tmp_path):
    fit_here(**era5(), model=f"{PROGRAMS}/models.py:Zeros", epochs=1, out=tmp_path)
    assert (summary(tmp_path)["train_rows"], summary(tmp_path)["valid_rows"]) == (502, 233)
    for key in ("valid_rmse_by_lead/t2m", "valid_persistence_by_lead/t2m"):
        assert_allclose(metrics(tmp_path)[0][key], PERSISTENCE, atol=1e-4)
    scale = torch.load(tmp_path / "model.pt")["input_scales"][0]
    assert_allclose(
        [scale["mean"].item(), scale["deviation"].item()], [280.6096, 2.3194], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.long
def test_the_small_net_is_as_good_as_in_plain_pytorch_and_xarray_finds_its_errors(tmp_path):
    settings, run, out = era5(), tmp_path / "run", tmp_path / "forecast.nc"
    fit_here(**settings | {"valid": "none"}, model=NET, lr=0.003, epochs=20, out=tmp_path / "first")
    fit_here(**settings, model=NET, init_from=tmp_path / "first", lr=0, epochs=1, out=run)
    errors = summary(run)["valid_rmse_by_lead/t2m"]
    assert errors[0] <= 0.357
    hpctrain("predict", *flags(run=run, data=settings["valid"], rollout=6, out=out), ranks=3)
    truth = xr.concat(map(xr.load_dataset, settings["valid"]), "time").t2m
    forecast = xr.load_dataset(out)
    assert forecast.t2m.dims == ("time", "lead", "latitude", "longitude")
    assert forecast.t2m.units == "K" and forecast.prediction.equals(forecast.t2m)
    known = forecast.t2m[forecast.valid_time.values[:, -1] <= truth.time.values[-1]]
    gaps = known - truth.rename(time="when").sel(when=known.valid_time)
    assert gaps.shape == (233, 6, 33, 49)
    assert_allclose(np.sqrt((gaps**2).mean(["time", "latitude", "longitude"])), errors, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "folder", "flagged"),
    [
        (
            "well",
            "data/train",
            "--constants scalars/diffusivity t0_fields/decay t0_fields/source --trajectory_axis 0",
        ),
        ("pdebench", ".", "--inputs */data --targets */data --window 2 1 --grid_axes 0 1"),
    ],
)
@pytest.mark.long
def test_a_stock_operator_beats_persistence_from_the_line_of_inspect(
    tmp_path, capsys, layout, folder, flagged
):
    python(shared("tools/make-fields"), layout, data := tmp_path / "data")
    words, output = suggested(capsys, data / folder)
    assert flagged in " ".join(words)
    taken, given = re.search(r"gets (\d+) channel.* gives (\d+)", output).groups()
    sizes = [
        "n_modes=[12,12]",
        "hidden_channels=16",
        "n_layers=2",
        f"in_channels={taken}",
        f"out_channels={given}",
    ]
    run, out = tmp_path / "run", tmp_path / "forecast.nc"
    words += flags(model="neuralop.models:FNO", model_args=sizes, batch_size=8, lr=0.005, out=run)
    for epochs in (2, 6):
        assert main(["fit", *words, *flags(epochs=epochs, report=False, threads=1)]) == 0
    assert [attempt["from_step"] > 0 for attempt in summary(run)["attempts"]] == [False, True]
    errors = {key: value for key, value in summary(run).items() if "rmse_by_lead" in key}
    assert len(errors) == (3 if layout == "well" else 1)
    for key, of_model in errors.items():
        assert np.less(of_model, summary(run)[key.replace("rmse", "persistence")]).all()
    assert (
        main(["predict", *flags(run=run, data=data / folder, rollout=3, stride=20, out=out)]) == 0
    )
    forecast = xr.load_dataset(out)
    assert forecast.trajectory.values.tolist() == list(range(12 if layout == "well" else 20))
    if layout == "well":
        assert forecast.velocity.dims[:4] == ("start", "lead", "x", "y")
    else:
        truth = np.array([group["data"][:5] for group in h5py.File(next(data.iterdir())).values()])
        guesses = (forecast["data"].values, truth[:, 1:2])
        ours, persistence = (
            np.square(guess - truth[:, 2:]).mean((0, 1, 2, 3)) for guess in guesses
        )
        assert (ours < persistence).all()


@pytest.mark.parametrize("ending", [".nc", ".cdf", ".zarr"])
def test_inspect_reads_the_dimensions_and_never_learns_a_coordinate(tmp_path, capsys, ending):
    whole = weather(100)
    whole["t"] = whole.t.where(whole.terrain < 1500)
    words, output = suggested(capsys, save_pieces(whole, tmp_path / "data", [40], ending))
    assert " ".join(words[2:]) == (
        "--inputs sun t z hour terrain --targets sun t z --constants terrain --window 2 1 --series "
        "true --grid_axes -2 -1 --residual true --nan_as_missing true --valid_fraction 0.1 "
        "--valid_rollout 4"
    )
    assert "gets 11 channel(s) on a grid of 6 x 8, and gives 4" in output
    assert main(["fit", *words, *flags(epochs=1, report=False, out=tmp_path / "run")]) == 0


def test_inspect_asks_where_the_files_do_not_say(tmp_path, capsys):
    words, output = suggested(capsys, shared("data/fields/netcdf3_erainterim_uvz.nc"))
    assert not words and "none is time. Give fit --inputs and --targets" in output
    unknown = weather()[["t"]].drop_vars(["lat", "lon"]).rename(lat="a", lon="b")
    words, output = suggested(capsys, save(unknown, tmp_path / "a.nc"))
    assert not words and "--grid_axes the places of those among a, b" in output
    for member in range(2):
        save(weather(seed=member), tmp_path / "members" / f"{member}.nc")
    assert "--series" not in suggested(capsys, tmp_path / "members")[0]
    axes = {f"{name}-coordinate": np.arange(n) for name, n in (("t", 7), ("x", 5))}
    words, _ = suggested(capsys, write_h5(tmp_path / "b.h5", tensor=np.ones((3, 6, 5)), **axes))
    assert "--targets tensor --trajectory_axis 0 --window 2 1 --grid_axes 0" in " ".join(words)


def test_pack_keeps_trajectories_apart_and_whole(tmp_path):
    values = np.arange(3 * 10 * 2.0).reshape(3, 10, 2)
    source = write_h5(tmp_path / "runs.h5", **{f"{n}/data": run for n, run in enumerate(values)})
    words = flags(inputs="*/data", shard_rows=4, out=tmp_path / "shards")
    assert main(["pack", str(source), *words]) == 0
    data = ShardedDataset(tmp_path / "shards", Field("x", steps=range(6)))
    expected = [windows(run, range(5), range(6)) for run in values]
    assert_allclose(everything(data)["x"], np.concatenate(expected))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    fit_here(
        train=save(weather(40), folder / "a.nc"),
        inputs=["t", "z", "hour"],
        targets=["t", "z"],
        window=[2, 1],
        series=True,
        grid_axes=[-2, -1],
        residual=True,
        rollout=2,
        valid_fraction=0.25,
        model=NET,
        model_args=["channels_in=8", "channels_out=3"],
        epochs=2,
        report=True,
        out=folder / "run",
    )
    return folder / "run"


def test_the_report_shows_each_field_and_its_error_by_lead(run):
    page = (run / "report.html").read_text()
    assert re.findall(r'class="maps">\s*<h2>(\S+) .*?2 steps ahead', page) == ["t", "z[0]", "z[1]"]
    assert page.count('class="by-lead"') == page.count(">Persistence</text>") == 2
    shown = summary(run).keys() & {"valid_rmse/t", "valid_rmse/z"}
    assert len(shown) == 2
    true = json.loads((run / "comparison.json").read_text())["maps"]["z[1]"]["true"]
    assert_allclose(true, weather(40).z[33, 1], rtol=1e-6)
    assert page.count(">lat (degrees_north)</text>") == 3 and page.count(">Error (K)</text>") == 1
    assert 'id="leads"' not in page


def test_losses_over_different_leads_are_pointed_out(tmp_path, capsys):
    data = save(weather(20), tmp_path / "a.nc")
    fields = {"inputs": "t", "targets": "t", "window": [1, 1], "grid_axes": [0, 1]}
    fit_here(
        train=data, valid=data, **fields, valid_rollout=3, epochs=1, report=True, out=tmp_path / "r"
    )
    sentence = "over lead 1 and the validation loss over leads 1 to 3"
    assert sentence in capsys.readouterr().out
    assert sentence in (tmp_path / "r" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torchscript", "onnx", "pt2"])
def test_exports_take_and_give_fields_for_one_step(run, kind, capsys):
    assert main(["export", *flags(run=run, format=kind, out=run.parent / kind)]) == 0
    assert "prediction_2: float32 [rows, 1, 2, 6, 8]" in capsys.readouterr().out


def test_an_hdf5_forecast_has_each_output_under_its_target(run):
    out, whole = run.parent / "out.h5", weather(40)
    assert main(["predict", *flags(run=run, data=run.parent / "a.nc", out=out)]) == 0
    fields = [
        torch.tensor(windows(whole[name], range(39), [0, 1])).float() for name in ("t", "z", "hour")
    ]
    with h5py.File(out) as file, torch.no_grad():
        assert file["z"] == file["prediction_2"]
        assert_allclose(file["t"], load_model(run)(*fields)[0], rtol=1e-6)

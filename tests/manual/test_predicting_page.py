"""The commands of the page on predicting, on tiny runs."""

from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import torch
import xarray as xr

from hpctrain import load_model
from tests.manual.pages import shown
from tests.support import write_h5
from tests.training import assert_close, fit_here, regression
from tests.weather import save, weather

PAGE = "predicting.md"
X, Y = (values.astype("float32") for values in regression(1500))


def trained(out, seed=0):
    """Gives the run's predictions for X."""
    data = write_h5(Path("train.h5"), x=X[:40], y=Y[:40])
    fit_here(train=data, hidden=8, epochs=1, seed=seed, out=out)
    return load_model(out)(torch.tensor(X)).detach().numpy()


def test_predict_takes_the_files_of_a_pattern_in_order(run_here):
    expected = trained("run")
    write_h5(Path("new/2.h5"), x=X[:1000])
    write_h5(Path("new/10.h5"), x=X[1000:])
    assert run_here(PAGE, r"new/\*").splitlines() == shown(PAGE, r"new/\*")
    with h5py.File("prediction.h5") as file:
        assert_close(file["prediction"], expected, 1e-5)


def test_a_model_that_draws_gives_twenty_forecasts(run_here):
    fit_here(
        train=save(weather()[["t"]], Path("train.nc")), inputs="t", targets="t", window=[2, 1],
        series=True, grid_axes=[0, 1], model="docs/examples/noisy_forecaster.py:Net", members=2,
        loss="crps", epochs=1, out="run",
    )  # fmt: skip
    save(weather(steps=4, seed=1)[["t"]], Path("new.nc"))
    run_here(PAGE, "--members 20")
    forecast = xr.load_dataset("forecast.nc")
    assert forecast.t_members.shape == (3, 20, 12, 6, 8)
    assert_close(forecast.t, forecast.t_members.mean("realization"), 1e-5)
    assert (forecast.t_deviation > 0).all()


def test_five_of_six_trials_make_an_ensemble(run_here):
    members = np.stack([trained(f"runs/sweep/trial-000{seed}", seed) for seed in range(6)], 1)
    write_h5(Path("new.h5"), x=X)
    run_here(PAGE, "trial-000")
    with h5py.File("prediction.h5") as file:
        assert_close(file["prediction"], members[:, :5].mean(1), 1e-5)
        assert_close(file["deviation"], members[:, :5].std(1, ddof=1), 1e-5)


def test_the_exports_give_the_runs_predictions(run_here):
    expected = trained("run")
    printed = run_here(PAGE, "hpctrain export").splitlines()
    assert set(shown(PAGE, "onnx")) <= set(printed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # It would pin threads to cores that are not ours.
    (found,) = onnxruntime.InferenceSession("model.onnx", options).run(["prediction"], {"x": X})
    assert_close(found, expected, 1e-5)
    as_in_moose = torch.jit.load("model.pt")(torch.tensor(X[:1]).double())
    assert as_in_moose.dtype == torch.float64
    assert_close(as_in_moose.detach(), expected[:1], 1e-5)

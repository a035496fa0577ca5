"""Several runs as one."""

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

from hpctrain import DistributedTrainer, InputError, load_model
from tests.support import hpctrain, write_h5
from tests.training import fit_here, flags, regression, small_net
from tests.weather import save, weather

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
X, Y = regression(30)
X[:, 2] += 1e5  # so that a scale needs float64


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble")
    data = write_h5(folder / "data.h5", x=X, y=Y, z=Y[:, :1], other=X[:, :2])
    own = {"hidden": 7, "activation": "tanh"}
    for fold, more in enumerate(({}, {"seed": 1}, own)):
        fit_here(train=data, folds=3, fold=fold, epochs=2, out=folder / str(fold), **more)
    runs = [folder / str(fold) for fold in range(3)]
    return data, runs, np.array([DistributedTrainer.restore(run).predict(X) for run in runs])


@pytest.mark.parametrize("ranks", [None, 2])
def test_predict_gives_numpys_mean_and_deviation(table, tmp_path, command, ranks):
    data, runs, each = table
    words = "predict", *flags(run=runs, data=data, out=tmp_path / "out.h5")
    hpctrain(*words, ranks=ranks) if ranks else command(*words)
    with h5py.File(tmp_path / "out.h5") as file:
        assert sorted(file) == ["deviation", "prediction", "y", "y_deviation"]
        assert_allclose(file["prediction"], each.mean(0), atol=1e-6)
        assert_allclose(file["deviation"], each.std(0, ddof=1), atol=1e-6)
        assert file["y_deviation"] == file["deviation"]


def test_load_model_gives_the_mean(table, tmp_path):
    assert_allclose(load_model(table[1])(torch.tensor(X)).detach(), table[2].mean(0), atol=1e-6)
    models, x = [small_net(seed=seed) for seed in range(2)], torch.tensor(regression()[0])
    for number, model in enumerate(models):
        DistributedTrainer(model, epochs=1, out=tmp_path / str(number), report=False).fit(
            regression()
        )
    both = load_model([tmp_path / "0", tmp_path / "1"], small_net())
    torch.testing.assert_close(both(x), (models[0](x) + models[1](x)) / 2)


@pytest.mark.parametrize(
    "kind",
    [
        "torchscript",
        pytest.param("pt2", marks=pytest.mark.slow),
        pytest.param("onnx", marks=pytest.mark.slow),
    ],
)
def test_an_export_gives_the_mean(table, tmp_path, command, kind):
    out = tmp_path / "model"
    said = command(
        "export",
        *flags(
            run=table[1], format=kind, dtype="float64" if kind != "onnx" else "float32", out=out
        ),
    )
    assert "matches the trained model" in said
    if kind == "torchscript":
        assert_allclose(torch.jit.load(out)(torch.tensor(X)).detach(), table[2].mean(0), atol=1e-5)


def test_each_member_is_rolled_out_by_itself(tmp_path, command):
    data = save(weather(20), tmp_path / "a.nc")
    settings = {"inputs": ["t", "hour"], "targets": "t", "window": [2, 1], "grid_axes": [-2, -1]}
    runs, each = [tmp_path / name for name in "ab"], []
    for seed, run in enumerate(runs):
        fit_here(train=data, out=run, seed=seed, epochs=1, residual=True, **settings)
        each.append(DistributedTrainer.restore(run).predict(data, rollout=3))
    command("predict", *flags(run=runs, data=data, rollout=3, out=tmp_path / "out.nc"))
    with xr.open_dataset(tmp_path / "out.nc") as forecast:
        assert_allclose(forecast["t"], np.mean(each, 0), rtol=1e-6)
        assert_allclose(forecast["t_deviation"], np.std(each, 0, ddof=1), atol=1e-4)
        assert forecast["t_deviation"].dims == forecast["t"].dims


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"targets": "z"}, "targets is ..y.. in .*0, and ..z.. in .*other"),
        ({"inputs": "other"}, "inputs is ..x.. in"),
        ({"dtype": "float64"}, "dtype is float32 in"),
    ],
)
def test_runs_that_do_not_fit_together_are_refused(table, tmp_path, settings, words):
    data, runs, _ = table
    fit_here(train=data, epochs=1, out=tmp_path / "other", **settings)
    with pytest.raises(InputError, match=f"The runs do not fit together. {words}"):
        load_model([runs[0], tmp_path / "other"])
    with pytest.raises(InputError, match="named twice"):
        load_model([runs[0], runs[1], runs[0]])

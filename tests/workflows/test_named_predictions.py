"""Predictions of models with named outputs, an objective or a constraint."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer, load_model
from tests.support import write_h5
from tests.training import fit_here, flags, regression
from tests.weather import save
from tests.workflows.test_cf_outputs import cf_errors, predict, regional
from tests.workflows.test_members import read

X, Y = regression(12)
CODE = """import torch

class Table(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        out = super().forward(x)
        return {"ids": x[:, 0], "b": out[:, 1], "cost": out.sum(), "a": out[:, 0]}

class Forecast(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)

    def forward(self, x):
        out = super().forward(x)
        return {"peak": out.amax((1, 2, 3)), "pr": out[:, 1:], "tas": out[:, :1]}

def terms(model, batch):
    return (model(batch["tas"], batch["pr"])["tas"] - batch["tas (next)"]).abs()
"""


def trained(folder, net, data, **settings):
    (folder / "own.py").write_text(CODE)
    fit_here(train=data, model=f"{folder}/own.py:{net}", out=folder / "run", epochs=1, **settings)
    return folder / "run"


def test_a_mapping_names_the_outputs_of_a_table(tmp_path, command):
    columns = {"results/a": Y[:, 0] + 100, "results/b": Y[:, 1] - 100}
    data = write_h5(tmp_path / "data.h5", x=X, ids=np.arange(12), **columns)
    run = trained(tmp_path, "Table", data, targets=list(columns), standardize=True)
    said = command("predict", *flags(run=run, data=data, out=tmp_path / "out.h5"))
    written, given = read(tmp_path / "out.h5"), DistributedTrainer.restore(run).predict(X)
    expected = load_model(run)(torch.tensor(X).float())
    assert list(given) == ["a", "b", "ids"]
    assert given["a"].min() > 90 and given["b"].max() < -90
    for name, stored in {"a": "a", "b": "b", "ids": "prediction_3_ids"}.items():
        assert_allclose(given[name], expected[name].detach(), atol=1e-4)
        assert_array_equal(written[stored], given[name])
    assert_array_equal(written["prediction"], written["a"])
    assert_array_equal(written["ids"], range(12))
    assert "'ids' is not free" in said and "prediction_3_ids" in said


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_a_run_with_an_objective_is_rolled_out_with_its_names(tmp_path, name):
    source, fields = regional(), ["tas", "pr"]
    data = save(source, tmp_path / "data.nc")
    settings = {"inputs": fields, "targets": fields, "window": [1, 1], "grid_axes": [-2, -1]}
    run = trained(tmp_path, "Forecast", data, objective=f"{tmp_path}/own.py:terms", **settings)
    model, steps = load_model(run), [{n: torch.tensor(source[n].values[:, None]) for n in fields}]
    with torch.no_grad():
        for _ in range(3):
            steps.append(model(steps[-1]["tas"], steps[-1]["pr"]))
    with xr.open_dataset(predict(run, data, tmp_path / name, rollout=3)) as forecast:
        for field in fields:
            assert_allclose(forecast[field], torch.cat([s[field] for s in steps[1:]], 1), rtol=1e-5)
            assert forecast[field].units == source[field].units
        peaks = torch.stack([step["peak"] for step in steps[1:]], 1)
        assert_allclose(forecast["peak"], peaks, atol=1e-4)
        assert forecast["peak"].dims == ("time", "lead") and "units" not in forecast["peak"].attrs
    assert name == "out.zarr" or not cf_errors(tmp_path / name)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_constraint_that_was_an_object_is_named_by_its_flag(tmp_path, command):
    data, run = write_h5(tmp_path / "data.h5", x=X, y=Y), tmp_path / "run"
    trainer = DistributedTrainer(
        constraint=lambda outputs, inputs: {"y": outputs["y"].relu()},
        out=run,
        report=False,
        epochs=1,
    )
    trainer.fit(data)
    expected = trainer.predict(X)
    assert expected.min() == 0 < expected.max()
    (tmp_path / "own.py").write_text("def positive(out, _):\n    return {'y': out['y'].relu()}\n")
    named = flags(constraint=f"{tmp_path}/own.py:positive")
    for words in (
        ("predict", *flags(run=run, data=data, out=tmp_path / "out.h5")),
        ("export", *flags(run=run, format="torchscript", out=tmp_path / "out.pt")),
    ):
        assert "--constraint" in command(*words, status=2)
        command(*words, *named)
    assert_array_equal(read(tmp_path / "out.h5")["prediction"], expected)
    exported = torch.jit.load(tmp_path / "out.pt")(torch.tensor(X).float())
    assert_allclose(exported.detach(), expected, atol=1e-6)

"""A run knows every value of its data, and outlives a touch of its files."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from hpctrain import DistributedTrainer, InputError
from hpctrain.distributed.startup import join
from tests.ranks import caught, on_ranks
from tests.support import write_h5
from tests.training import assert_close, regression, saved_weights, summary

QUIET = {"print_loss": False, "report": False, "hidden": [4], "batch_size": 100}
STREAMING = QUIET | {"memory_budget": "8KiB", "dtype": "float64", "epochs": 3}
FORMS = {
    "columns first": lambda x, y: (np.asfortranarray(x), np.asfortranarray(y)),
    "bfloat16": lambda x, y: (torch.tensor(x).bfloat16(), torch.tensor(y).bfloat16()),
    "pairs": lambda x, y: list(zip(x, y, strict=True)),
    "subset": lambda x, y: Subset(TensorDataset(torch.tensor(x), torch.tensor(y)), range(300)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_changed_value_in_memory_is_another_run(form, tmp_path):
    def fit():
        DistributedTrainer(epochs=1, out=tmp_path, **QUIET).fit(form(x, y))

    x, y = regression(400)
    fit()
    x, y = x.copy(), y.copy()
    fit()
    y[101, 1] = -999
    with pytest.raises(InputError, match="another run: the training data has changed"):
        fit()


def set_target(path, value):
    with h5py.File(path, "r+") as file:
        file["y"][101, 1] = value
    os.utime(path, (1, 1))


def disturbed_runs(folder):
    def fit(name, disturb):
        def after(epoch, *_):
            if epoch == 1:
                disturb(folder / f"{name}.h5")

        settings = STREAMING | {"out": folder / name, "valid_fraction": 0.1}
        DistributedTrainer(epoch_callbacks=after, **settings).fit(folder / f"{name}.h5")

    fit("touched", lambda path: os.utime(path, (0, 0)))
    join().allgather(None)
    return caught(lambda: fit("edited", lambda path: set_target(path, -999)))


def test_a_touch_costs_nothing_and_a_change_no_step_on_two_ranks(tmp_path):
    def fit(name):
        settings = STREAMING | {"out": tmp_path / name, "valid_fraction": 0.1}
        DistributedTrainer(epoch_callbacks=lambda *_: None, **settings).fit(tmp_path / f"{name}.h5")
        return saved_weights(tmp_path / name)

    x, y = regression(400)
    for name in ("alone", "touched", "edited"):
        write_h5(tmp_path / f"{name}.h5", x=x, y=y)
    for error in on_ranks(2, disturbed_runs, tmp_path):
        assert error.startswith("DataChanged") and "edited.h5 changed while" in error
    assert_close(saved_weights(tmp_path / "touched"), expected := fit("alone"))
    assert Path(tmp_path, "edited/checkpoints/step-000000004.pt").exists()
    with pytest.raises(InputError, match=r"another run: the training data.* has changed"):
        fit("edited")
    set_target(tmp_path / "edited.h5", y[101, 1])
    assert_close(fit("edited"), expected)
    assert summary(tmp_path / "edited")["attempts"][-1]["from_step"] == 4

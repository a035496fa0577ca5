"""Places of a target that are missing in all training rows, in models without `grid_axes`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from hpctrain import DistributedTrainer, load_model

X = np.random.default_rng(0).normal(size=(24, 3)).astype("f4")
SETTINGS = {"nan_as_missing": True, "epochs": 1, "report": False}


def without(*columns):
    y = X.copy()
    y[:, list(columns)] = np.nan
    y[::2, 0] = np.nan
    return y


def missing(values):
    assert_array_equal(np.isnan(values).all(0), np.isnan(values).any(0))
    return np.flatnonzero(np.isnan(values).all(0)).tolist()


def test_a_column_without_any_value_is_missing_in_predictions(tmp_path):
    trainer = DistributedTrainer(out=tmp_path, **SETTINGS)
    history = trainer.fit((X, without(1)), (X[::-1] + 1, without(1)))
    assert np.isfinite(history["valid_loss"]).all()
    assert missing(trainer.predict(X)) == [1]
    assert missing(load_model(tmp_path)(torch.tensor(X)).detach().numpy()) == [1]


@pytest.mark.parametrize("is_same_trainer", [False, True])
def test_further_training_fills_the_columns_that_it_has(tmp_path, is_same_trainer):
    trainer = DistributedTrainer(out=None if is_same_trainer else tmp_path, **SETTINGS)
    trainer.fit((X, without(1, 2)))
    if not is_same_trainer:
        trainer = DistributedTrainer(init_from=tmp_path, dtype="float64", **SETTINGS)
    trainer.fit((X, without(0, 2)))
    assert missing(trainer.predict(X)) == [2]

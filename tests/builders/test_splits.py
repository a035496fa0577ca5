"""`split_by`, `folds` and `fold`, as the model sees them."""

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, InputError
from tests.support import numbered_shards, shared, write_h5


def sides(data, **settings):
    """The first number of each row's input, in training and in validation."""
    seen = {True: [], False: []}

    def objective(model, batch):
        rows = batch[settings.get("inputs", "x")]
        seen[model.training] += rows.reshape(len(rows), -1)[:, 0].tolist()
        return model(torch.ones(len(rows), 1, device=rows.device).double()).square()

    model = torch.nn.Linear(1, 1).double()
    DistributedTrainer(model, objective=objective, targets=[], epochs=1, **settings).fit(data)
    return seen[True], seen[False]


def test_no_molecule_is_on_both_sides_and_folds_cover_each_row_once(tmp_path):
    path = shared("data/hdf5/spice_ions.hdf5")
    with h5py.File(path) as file:  # the copy has a number for each row
        molecule_of = [name for name, group in file.items() for _ in group["conformations"]]
        copied = tmp_path / "ions.h5"
        with h5py.File(copied, "w") as numbered:
            for name in file:
                file.copy(name, numbered)
                numbered[name]["row"] = np.flatnonzero(np.array(molecule_of) == name) * 1.0
    every_row, held_out = list(range(len(molecule_of))), []
    for split in [{"valid_fraction": 0.2}, *({"folds": 5, "fold": fold} for fold in range(5))]:
        train, valid = sides(copied, inputs="*/row", split_by="group", **split)
        assert sorted(train + valid) == every_row
        assert 0.1 < len(valid) / len(every_row) < 0.3
        assert {molecule_of[int(n)] for n in train}.isdisjoint(molecule_of[int(n)] for n in valid)
        held_out += valid * ("folds" in split)
    assert sorted(held_out) == every_row


@pytest.mark.parametrize("form", ["files", "arrays"])
@pytest.mark.parametrize("split_by", [None, "name"])
def test_folds_cover_each_row_once(tmp_path, form, split_by):
    x = np.arange(50.0)
    names = np.array([f"kind {row % 7}" for row in range(50)])
    data = {"x": x, "name": names}
    if form == "files":
        for number, rows in enumerate((slice(20), slice(20, None))):
            write_h5(tmp_path / f"{number}.h5", x=x[rows], name=names[rows].astype("S"))
        data = tmp_path
    parts = [sides(data, folds=3, fold=fold, split_by=split_by, seed=fold) for fold in range(3)]
    assert sorted(row for _, valid in parts for row in valid) == list(x)
    for train, valid in parts:
        assert sorted(train + valid) == list(x) and 10 < len(valid) < 23
        assert {row % 7 for row in train}.isdisjoint(row % 7 for row in valid) == bool(split_by)


def test_whole_files_are_held_out(tmp_path):
    _, valid = sides(numbered_shards(tmp_path, [10] * 8), valid_fraction=0.25, split_by="file")
    assert len(valid) == 20 and len({row // 10 for row in valid}) == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"folds": 3, "fold": 3}, "fold counts from 0"),
        ({"folds": 3, "valid_fraction": 0.1}, "not both"),
        ({"folds": 3, "split_by": "file"}, "2 "),
        ({"folds": 3, "split_by": "nmae"}, "nmae"),
    ],
)
def test_splits_that_cannot_be(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        sides(numbered_shards(tmp_path, [10, 10]), **settings)

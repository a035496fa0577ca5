"""Runs of earlier releases on Zarr stores whose zeros those releases took for missing."""

import numpy as np
import pytest
import torch
import zarr

from tests.training import fit_here


@pytest.mark.parametrize("has_zero", [False, True])
def test_a_run_that_masked_zeros_does_not_resume_in_silence(tmp_path, capsys, has_zero):
    store, run = tmp_path / "a.zarr", tmp_path / "run"
    group = zarr.open_group(store, mode="w", zarr_format=2)
    for name in "xy":
        array = group.create_array(name, shape=(12,), chunks=(5,), dtype="f4", fill_value=0)
        array[:] = np.arange(12) - (11 if has_zero and name == "y" else 20)
        array.attrs["_ARRAY_DIMENSIONS"] = ["row"]
    fit_here(train=store, out=run, epochs=1)
    for path in (run / "checkpoints").glob("*.pt"):
        saved = torch.load(path, weights_only=True)
        saved["code_digest"] = None  # which the releases did not record
        torch.save(saved, path)
    fit_here(train=store, out=run, epochs=2, status=2 if has_zero else 0)
    assert ("the zeros of 'y'" in capsys.readouterr().err) == has_zero

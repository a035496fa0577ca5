"""The page on large models runs as printed, and all its ways to open the model agree."""

import h5py
import pytest
import torch

from hpctrain import load_model
from tests.manual.pages import blocks, run_page
from tests.support import ROOT
from tests.training import assert_close


def test_the_page_shows_the_model_as_it_is():
    assert blocks("large-models.md", "py") == [(ROOT / "docs/examples/large_net.py").read_text()]


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_meta_model_is_sharded_trained_further_and_opened(is_whole, run_here, tmp_path):
    if is_whole:
        printed = run_page("large-models.md", tmp_path)
    else:
        changes = {"--epochs 5": "--epochs 1", "fit $job": "fit $job --report false"}
        printed = run_here("large-models.md", changes=changes)
    assert printed.count("the model is sharded in 3 unit(s)") == 2
    with h5py.File(tmp_path / "data.h5") as data, h5py.File(tmp_path / "prediction.h5") as found:
        x, y, predicted = torch.tensor(data["x"][:]), data["y"][:], found["prediction"][:]
    assert ((predicted - y) ** 2).mean() < (0.1 if is_whole else 1) * y.var()
    for model in (load_model(tmp_path / "second"), torch.jit.load(tmp_path / "net.pt")):
        assert_close(model(x).detach(), predicted, 1e-4)

"""The page on large models runs as printed, and all its ways to open the model agree."""

import h5py
import pytest
import torch

from hpctrain import load_model
from tests.manual.test_docs import blocks, run_page
from tests.support import ROOT
from tests.training import assert_close


@pytest.mark.long
def test_a_meta_model_is_sharded_trained_further_and_opened(tmp_path):
    (shown,) = blocks(ROOT / "docs/large-models.md", "py")
    assert shown == (ROOT / "docs/examples/large_net.py").read_text()
    assert run_page("large-models.md", tmp_path).count("the model is sharded in 3 unit(s)") == 2
    with h5py.File(tmp_path / "data.h5") as data, h5py.File(tmp_path / "prediction.h5") as found:
        x, y, predicted = torch.tensor(data["x"][:]), data["y"][:], found["prediction"][:]
    assert ((predicted - y) ** 2).mean() < 0.1 * y.var()
    for model in (load_model(tmp_path / "second"), torch.jit.load(tmp_path / "net.pt")):
        assert_close(model(x).detach(), predicted, 1e-4)

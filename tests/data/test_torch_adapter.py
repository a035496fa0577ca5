"""TorchDataset in a stock DataLoader."""

import sys

import h5py
import numpy as np
import pytest
from torch.utils.data import DataLoader

from hpctrain.data import ShardedDataset
from hpctrain.data.torch import TorchDataset
from tests.support import PROGRAMS, numbered_shards, python, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_rows_are_tuples_of_the_fields(tmp_path):
    ids = np.array(["a", "b", "c"], h5py.string_dtype())
    write_h5(tmp_path / "a.h5", X=np.eye(3), y=[4, 5, 6], w=[1.0, 0.0, 1.0], ids=ids)
    dataset = TorchDataset(ShardedDataset(tmp_path, ["X", "y", "w", "ids"]), epochs=2)
    ((x, y, w, names),) = DataLoader(dataset, batch_size=6)
    assert len(dataset) == 6 and x.shape == (6, 3)
    assert (y.tolist(), w.tolist(), list(names)) == ([4, 5, 6] * 2, [1, 0, 1] * 2, list("abcabc"))


@pytest.mark.parametrize("budget", [9000, "1MiB"])
@pytest.mark.parametrize(("workers", "context"), [(0, None), (3, "fork")])
def test_workers_neither_repeat_nor_lose_rows(tmp_path, budget, workers, context):
    data = ShardedDataset(numbered_shards(tmp_path, [601]), memory_budget=budget)
    options = {"num_workers": workers, "multiprocessing_context": context, "timeout": 30 * workers}
    by_row = DataLoader(TorchDataset(data, deterministic=False), batch_size=50, **options)
    assert sorted(-y for _, ys in by_row for y in ys.tolist()) == list(range(601))

    sliced = TorchDataset(data, batch_size=100, epochs=2, deterministic=False, seed=3)
    expected = [b["y"].tolist() for epoch in (0, 1) for b in data.batches(100, epoch, seed=3)]
    assert [y.tolist() for _, y in DataLoader(sliced, batch_size=None, **options)] == expected
    assert len(sliced) == 14


def test_set_epoch_reaches_persistent_workers(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [30]))
    dataset = TorchDataset(data, batch_size=30, deterministic=False)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, timeout=60)
    for epoch in (0, 5):
        dataset.set_epoch(epoch)
        assert [y.tolist() for _, y in loader] == [next(data.batches(30, epoch))["y"].tolist()]


def test_under_mpi_with_forked_workers(tmp_path):
    folder = numbered_shards(tmp_path, [263])
    python("-m", "mpi4py", PROGRAMS / "load_on_ranks.py", folder, "mpi", "fork", ranks=2)


def test_under_torch_distributed_with_spawned_workers(tmp_path):
    folder = numbered_shards(tmp_path, [263])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [sys.executable, PROGRAMS / "load_on_ranks.py", folder, "torch", "spawn"]
    python(*torchrun, "--nproc-per-node=2", "--no-python", *program)

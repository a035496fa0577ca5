"""Two ranks with two DataLoader workers each read one shard of 263 rows."""

import sys

import torch.distributed as dist
from torch.utils.data import DataLoader

from hpctrain.data import ShardedDataset
from hpctrain.data.torch import TorchDataset


def gather_with_torch(rows):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, rows)
    return gathered


if __name__ == "__main__":
    folder, library, context = sys.argv[1:]
    if library == "mpi":
        from mpi4py import MPI

        comm, gather = MPI.COMM_WORLD, MPI.COMM_WORLD.allgather
    else:
        dist.init_process_group("gloo")
        comm, gather = None, gather_with_torch
    dataset = TorchDataset(ShardedDataset(folder, comm=comm), deterministic=False)
    loader = DataLoader(dataset, 16, num_workers=2, multiprocessing_context=context, timeout=60)
    rows = [-y for _, ys in loader for y in ys.tolist()]
    assert len(rows) == len(dataset)
    first, second = gather(rows)
    assert (len(first), len(second)) == (132, 131)
    assert sorted(first + second) == list(range(263))
    if dist.is_initialized():
        dist.destroy_process_group()

"""Reading whole data sets the long way round, for comparing with h5py."""

import numpy as np

from hpctrain.data import ShardedDataset


def read(paths, fields, budget=2000, **options):
    """Every field in row order, put together from the shuffled batches of two ranks."""
    data = ShardedDataset(paths, fields, memory_budget=budget, **options)
    batches = [batch for rank in range(2) for batch in data.batches(7, rank=rank, size=2)]
    order = np.argsort(np.concatenate([batch.index for batch in batches]))
    assert len(order) == len(data)
    return {name: np.concatenate([batch[name] for batch in batches])[order] for name in data.shapes}


def read_one(paths, field, **options):
    return next(iter(read(paths, [field], **options).values()))

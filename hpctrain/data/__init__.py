"""HDF5 files as rows, for any number of ranks. Importing this loads neither torch nor MPI."""

from hpctrain.data.batch import Batch
from hpctrain.data.dataset import Shard, ShardedDataset
from hpctrain.data.fields import Field
from hpctrain.data.sizing import compute_batch_size, compute_local_batch_size
from hpctrain.data.writer import ShardWriter

__all__ = [
    "Batch",
    "Field",
    "Shard",
    "ShardWriter",
    "ShardedDataset",
    "compute_batch_size",
    "compute_local_batch_size",
]

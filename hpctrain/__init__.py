"""Train PyTorch models on HDF5 files with Horovod, MPI and SLURM."""

from typing import TYPE_CHECKING

from hpctrain.errors import InputError, Interrupted, RunError
from hpctrain.lazy import exporting

if TYPE_CHECKING:
    from hpctrain.loaders.own_batches import TestDataBase, TrainDataBase
    from hpctrain.trainer import DistributedTrainer, load_model

__version__ = "0.1.0"
__all__ = [
    "DistributedTrainer",
    "InputError",
    "Interrupted",
    "RunError",
    "TestDataBase",
    "TrainDataBase",
    "load_model",
]
__getattr__ = exporting(
    __name__,
    {
        "DistributedTrainer": "hpctrain.trainer",
        "TestDataBase": "hpctrain.loaders.own_batches",
        "TrainDataBase": "hpctrain.loaders.own_batches",
        "load_model": "hpctrain.trainer",
    },
)

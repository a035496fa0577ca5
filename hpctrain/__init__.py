"""Train PyTorch models on HDF5 files with Horovod, MPI and SLURM."""

from hpctrain.errors import InputError

__version__ = "0.1.0"
__all__ = ["InputError"]

"""Train PyTorch models on HDF5 files with Horovod, MPI and SLURM."""

from typing import TYPE_CHECKING

from hpctrain.base.errors import InputError, Interrupted, RunError
from hpctrain.base.version import __version__ as __version__

if TYPE_CHECKING:
    from hpctrain.atoms.graph import neighbour_graph
    from hpctrain.atoms.objective import energy_and_forces
    from hpctrain.loaders.own_batches import TestDataBase, TrainDataBase
    from hpctrain.tasks.objective_terms import Compare
    from hpctrain.trainer import DistributedTrainer, load_model

__all__ = [
    "Compare",
    "DistributedTrainer",
    "InputError",
    "Interrupted",
    "RunError",
    "TestDataBase",
    "TrainDataBase",
    "energy_and_forces",
    "load_model",
    "neighbour_graph",
]


def __getattr__(name: str) -> object:
    """Import a public name's module on first use, so that torch loads only when needed."""
    if name in ("DistributedTrainer", "load_model"):
        from hpctrain import trainer

        return getattr(trainer, name)
    if name in ("TestDataBase", "TrainDataBase"):
        from hpctrain.loaders import own_batches

        return getattr(own_batches, name)
    if name == "Compare":
        from hpctrain.tasks.objective_terms import Compare

        return Compare
    if name == "energy_and_forces":
        from hpctrain.atoms.objective import energy_and_forces

        return energy_and_forces
    if name == "neighbour_graph":
        from hpctrain.atoms.graph import neighbour_graph

        return neighbour_graph
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

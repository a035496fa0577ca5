"""What a model may offer beyond `forward`. It derives from nothing, and only needs the members.

Members are looked up with `getattr` and not `isinstance`, which would miss a module's buffers and
whatever a wrapper such as `torch.compile` passes on.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor


class AdaptsToData(Protocol):
    """A model that sets its own scaling or offsets from the training data before a new run."""

    def measure_data(self, batch: Mapping[str, Tensor]) -> Any:
        """Measure one batch, a `NamedBatch` on the CPU.

        Each training row is in one batch on one rank. The results are added up with `+`.
        """

    def adapt_to_data(self, total: Any, /) -> None:
        """Take the sum of all measurements, which is the same on every rank."""


class ReadaptsToData(AdaptsToData, Protocol):
    """A model that also follows the data of a later run, as one with `init_from`."""

    def readapt_to_data(self, total: Any, /) -> None:
        """Take the sum of all measurements, and go on giving the same outputs as before."""


class KnowsTrainingRange(Protocol):
    """A model that can tell when it extrapolates."""

    outside_training_range: Tensor | None
    """One boolean for each row of the last call, or None if that call did not check."""


class SharesOnNode(Protocol):
    """A model whose copies on one node have something in common, such as a cache."""

    def share_on_node(self, allgather: Callable[[Any], list[Any]], /) -> None:
        """Called on all ranks before training. `allgather` reaches the ranks of this node."""


def shares_on_node(model: object) -> TypeGuard[SharesOnNode]:
    return hasattr(model, "share_on_node")


def adapts_to_data(model: object) -> TypeGuard[AdaptsToData]:
    return hasattr(model, "measure_data")


def readapts_to_data(model: object) -> TypeGuard[ReadaptsToData]:
    return adapts_to_data(model) and hasattr(model, "readapt_to_data")


def _knows_training_range(model: object) -> TypeGuard[KnowsTrainingRange]:
    return hasattr(model, "outside_training_range")


def rows_outside_training_range(model: object) -> list[int]:
    """Return the rows of the model's last call that it says lie outside its training data."""
    if not _knows_training_range(model) or model.outside_training_range is None:
        return []
    return torch.atleast_1d(torch.as_tensor(model.outside_training_range)).nonzero()[:, 0].tolist()

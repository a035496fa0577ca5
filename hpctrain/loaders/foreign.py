"""The type that another library's data set has once it is open."""

from abc import ABC, abstractmethod

import numpy as np

from hpctrain.loaders.batching import Batching
from hpctrain.loaders.loader import Loader


class ForeignData(ABC):
    """An open data set of another library, which brings its own loader."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""

    @abstractmethod
    def loader(self, batching: Batching, chosen: np.ndarray | None) -> Loader:
        """Return a loader of the rows with the rising numbers `chosen`, or of all rows."""

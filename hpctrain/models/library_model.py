"""Another library's model object, as the trainer sees it."""

from abc import ABC, abstractmethod

import numpy as np


class LibraryModel(ABC):
    """A wrapper of a model that brings its own module, loss and way of predicting.

    A preset puts the wrapped module into the setting `model`, and the wrapper into `objective`.
    """

    @abstractmethod
    def predict(self, data: object) -> np.ndarray | tuple[np.ndarray, ...]:
        """Return what the library itself predicts for one of its data sets."""

    @abstractmethod
    def count_steps(self, steps: int, since_start: bool) -> None:
        """Tell the library of a fit's updates, which are all so far if `since_start`."""

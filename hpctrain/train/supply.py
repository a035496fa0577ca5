"""The data of each pass."""

from collections.abc import Callable

from hpctrain.loaders.loader import Loader
from hpctrain.train.progress import Progress

# Calls the model on some rows without a trace, and raises an InputError if they would stop the run,
# or Interrupted if a signal comes first. Collective.
Trial = Callable[[Loader], None]


class Supply:
    """Holds the loaders of the pass under way. Here they never change, and a subclass's may grow.

    Rows are only ever added, between two passes and on all ranks at once, and no row changes from
    training to validation or back. The `Progress` alone says which data a checkpoint had.

    Attributes:
        first: The training data that the run began with, which its scaling and its probe rest on.
        may_grow: Whether epochs may differ in their data.
    """

    may_grow = False

    def __init__(self, train: Loader, valid: Loader | None) -> None:
        self.first, self.train, self.valid = train, train, valid

    def catch_up(self, progress: Progress) -> None:
        """Take in the data that the run had at its checkpoint. Collective."""

    def begin_pass(self, progress: Progress, trial: Trial) -> None:
        """Take in what belongs to the pass that is about to begin. Collective."""

"""The rule by which the stored frames of files become the rows of a loader."""

from collections.abc import Callable, Sequence

from hpctrain.base.collectives import Communicator
from hpctrain.data import ShardedDataset
from hpctrain.data.grids import Crop
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import FieldRoles


class Framing:
    """The plain rule: each stored row is one row. Subclasses make windows and patches instead.

    Attributes:
        has_free_sizes: Whether other data may have rows of other sizes than the training data.
    """

    has_free_sizes = False

    def roles(
        self, inputs: Sequence[str], targets: Sequence[str], weights: Sequence[str]
    ) -> FieldRoles:
        """Return the names in a batch of the fields that the settings list."""
        return FieldRoles(tuple(inputs), tuple(targets), tuple(weights))

    def frames(self, roles: FieldRoles, *extra: str) -> dict[str, range | None]:
        """Return the frames of a row that each field gives, or None where it gives no frames."""
        return dict.fromkeys((*roles.inputs, *extra, *roles.targets, *roles.weights))

    def open(self, open_files: Callable[[], ShardedDataset]) -> ShardedDataset:
        """Call `open_files`, and refuse files that this rule cannot use together. Collective."""
        return open_files()

    def require_usable(self, data: ShardedDataset, comm: Communicator) -> None:
        """Refuse fields that this rule cannot use together, in any open data. Collective."""

    def for_validation(self) -> "Framing":
        """Return the rule for the rows of validation data."""
        return self

    def training_rows(self, data: ShardedDataset, comm: Communicator) -> ShardedDataset:
        """Return the same rows in the form that training needs. Collective."""
        return data

    def validation_rows(self, data: ShardedDataset, roles: FieldRoles) -> ShardedDataset | None:
        """Return the training files as rows for validation, or None if those are the same rows."""
        return None

    def crop(self, data: ShardedDataset, roles: FieldRoles) -> Crop | None:
        """Return the patch that each row is cut to in training, if there is one."""
        return None

    def one_application(self, loader: Loader) -> Loader:
        """Return a loader whose rows hold only what one call of the model takes and gives."""
        return loader

"""Holds data to what is known of the training data, and keeps validation rows apart."""

from hpctrain.base.collectives import Communicator, run_on_root
from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.data.reader.holdings import holds_any
from hpctrain.data.sources.paths import Paths, files_without
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.matching import still_true
from hpctrain.loaders.schema import StoredMetadata
from hpctrain.models.scaled import State
from hpctrain.settings.definitions import Settings

TRAINING = "the training data"
EARLIER = "the data that the model was trained on"


def metadata_of(loader: Loader) -> dict[str, State]:
    """Return what files or data frames state about each input and target, by its place."""
    return loader.schema.stored_metadata() if loader.declares_fields else {}


def matched_to_train_on(known: StoredMetadata, loader: Loader, comm: Communicator) -> Loader:
    """Return the loader in the form that a trained model knows, as far as it holds the same.

    A model that trains on may well learn another quantity or grid, so a difference is no error
    unless it would mix up levels or columns. Collective.
    """
    if not (known and loader.declares_fields):
        return loader
    try:
        return loader.matched_to(still_true(loader.schema, known, EARLIER, True), EARLIER, comm)
    except InputError:  # The files may lack the levels that the slices took.
        return loader.matched_to(still_true(loader.schema, known, EARLIER, False), EARLIER, comm)


def without_validation_files(
    train: Paths, valid: Paths, settings: Settings, comm: Communicator
) -> Paths:
    """Return the training files without any validation files in their folders. Collective.

    A file that holds only constants serves both.
    """
    with_rows = {*settings.inputs, *settings.targets} - {*settings.constants}

    def is_static(path: str) -> bool:
        return holds_any(path, settings.constants) and not holds_any(path, with_rows)

    def divided() -> tuple[list[str], list[str]]:
        rest, shared = files_without(train, valid)
        static = list(filter(is_static, shared)) if rest and settings.constants else []
        return rest + static, [path for path in shared if path not in static]

    rest, shared = run_on_root(comm, divided)
    if not (rest and shared):
        return train
    if comm.rank == 0:
        logger.warning(f"Left out of training, as validation data: {listing(shared, most=3)}.")
    return rest


def warn_of_shared_rows(train: Loader, valid: Loader, comm: Communicator) -> None:
    """Warn if some validation rows are training rows too."""
    if comm.rank == 0 and (shared := valid.files_shared_with(train)):
        logger.warning(
            f"The validation rows in {listing(shared, most=3)} are trained on too, so their loss "
            "says nothing about new data. Give other files, or use valid_fraction."
        )

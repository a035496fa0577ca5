"""Keeps data in line with the training data: the same columns and units, and other rows."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from hpctrain.base.collectives import Communicator, run_on_root
from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.data.comparing import matched, meanings_of, misfits, shared_files
from hpctrain.data.sources.field_metadata import Agreement, FieldMetadata
from hpctrain.data.sources.paths import Paths, files_without
from hpctrain.loaders.indexed import ArrayLoader
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import FieldRoles
from hpctrain.loaders.schema import place_of
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.scaled import State

TRAINING = "the training data"
EARLIER = "the data that the model was trained on"


def meanings_by_place(loader: Loader) -> dict[str, State]:
    """What files or data frames say of each input and target."""
    if isinstance(loader, ArrayLoader):
        return {place: {"columns": list(names)} for place, names in loader.columns.items()}
    if not isinstance(loader, ShardLoader):
        return {}
    meanings = meanings_of(loader.data)
    places = _places(loader.batching.roles)
    return {place: meanings[name] for place, name in places.items() if name in meanings}


def matched_to(
    loader: Loader, known: Mapping[str, State], origin: str, comm: Communicator
) -> Loader:
    """The loader with its columns in the `known` order, unless its files disagree. Collective."""
    if isinstance(loader, ArrayLoader):
        return _with_frames_matched(loader, known, origin, comm.rank)
    if not (known and isinstance(loader, ShardLoader)):
        return loader
    roles, own = loader.batching.roles, meanings_of(loader.data)
    expected = _by_name(known, roles)
    for weights, target in zip(roles.weights, roles.targets, strict=False):
        if target in expected and weights in own and own[weights] == own.get(target):
            expected[weights] = expected[target]  # A weight stays with its target.
    data = matched(loader.data, expected, origin, comm)
    return loader if data is loader.data else ShardLoader(data, loader.batching)


def still_true(known: Mapping[str, State], loader: Loader, comm: Communicator) -> dict[str, State]:
    """What holds of `known` for a model that trains on. It may well learn another quantity."""
    contrasts = {}
    if isinstance(loader, ShardLoader):
        roles = loader.batching.roles
        by_name = misfits(loader.data, _by_name(known, roles), EARLIER)
        contrasts = {place: by_name.get(name) for place, name in _places(roles).items()}
    elif isinstance(loader, ArrayLoader):
        for place, agreement, theirs in _agreements(loader, known, EARLIER):
            with suppress(InputError):
                agreement.match(theirs, f"The data frame of {place}")
            contrasts[place] = agreement.contrast
    for contrast in () if comm.rank else filter(None, contrasts.values()):
        logger.warning(f"{contrast} The model's weights and scaling start from the latter.")
    return {place: meaning for place, meaning in known.items() if not contrasts.get(place)}


def without_validation_files(train: Paths, valid: Paths, comm: Communicator) -> Paths:
    """A folder to train on may hold the validation files too. Collective."""
    rest, shared = run_on_root(comm, lambda: files_without(train, valid))
    if not (rest and shared):
        return train
    if comm.rank == 0:
        logger.warning(f"Left out of training, as validation data: {listing(shared, most=3)}.")
    return rest


def warn_of_shared_rows(train: Loader, valid: Loader, comm: Communicator) -> None:
    if comm.rank or not (isinstance(train, ShardLoader) and isinstance(valid, ShardLoader)):
        return
    if shared := shared_files(valid.data, train.data):
        logger.warning(
            f"The validation rows in {listing(shared, most=3)} are trained on too, so their loss "
            "says nothing about new data. Give other files, or use valid_fraction."
        )


def _with_frames_matched(
    loader: ArrayLoader, known: Mapping[str, State], origin: str, rank: int
) -> ArrayLoader:
    for place, agreement, theirs in _agreements(loader, known, origin):
        if order := agreement.match(theirs, f"The data frame of {place}"):
            loader = loader.reordered(place, order)
        if agreement.doubt and rank == 0:
            logger.warning(agreement.doubt)
    return loader


def _agreements(
    loader: ArrayLoader, known: Mapping[str, State], origin: str
) -> Iterator[tuple[str, Agreement, FieldMetadata]]:
    """For each data frame: its place, what is known of that, and what the frame says."""
    for place, names in loader.columns.items():
        ours = FieldMetadata(columns=tuple(known.get(place, {}).get("columns", ())))
        yield place, Agreement(ours, origin), FieldMetadata(columns=names)


def _places(roles: FieldRoles) -> dict[str, str]:
    kinds = {"input": roles.inputs, "target": roles.targets}
    return {place_of(k, n): name for k, names in kinds.items() for n, name in enumerate(names)}


def _by_name(known: Mapping[str, State], roles: FieldRoles) -> dict[str, State]:
    return {name: known[place] for place, name in _places(roles).items() if place in known}

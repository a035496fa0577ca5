"""Keeps data in line with the training data: the same columns and units, and other rows."""

from collections.abc import Mapping

from hpctrain._comm import Communicator, run_on_root
from hpctrain.data.comparing import matched, meanings_of, misfits, shared_files
from hpctrain.data.sources.paths import Paths, files_without
from hpctrain.errors import listing
from hpctrain.loaders.loader import Loader, ShardLoader
from hpctrain.loaders.micro_batch import FieldRoles
from hpctrain.log import logger
from hpctrain.models.scaled import State

TRAINING = "the training data"
EARLIER = "the data that the model was trained on"


def meanings_by_place(loader: Loader) -> dict[str, State]:
    """What the files say of "input 1", "target 1" and so on, which other files may name anew."""
    if not isinstance(loader, ShardLoader):
        return {}
    meanings = meanings_of(loader.data)
    places = _places(loader.batching.roles)
    return {place: meanings[name] for place, name in places.items() if name in meanings}


def matched_to(
    loader: Loader, known: Mapping[str, State], origin: str, comm: Communicator
) -> Loader:
    """The loader with its columns in the `known` order, unless its files disagree. Collective."""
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
    if not isinstance(loader, ShardLoader):
        return dict(known)
    roles = loader.batching.roles
    others, places = misfits(loader.data, _by_name(known, roles), EARLIER), _places(roles)
    if comm.rank == 0:
        for contrast in others.values():
            logger.warning(f"{contrast} The model's weights and scaling start from the latter.")
    return {place: meaning for place, meaning in known.items() if places.get(place) not in others}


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


def _places(roles: FieldRoles) -> dict[str, str]:
    kinds = {"input": roles.inputs, "target": roles.targets}
    return {f"{k} {n}": name for k, names in kinds.items() for n, name in enumerate(names, 1)}


def _by_name(known: Mapping[str, State], roles: FieldRoles) -> dict[str, State]:
    return {name: known[place] for place, name in _places(roles).items() if place in known}

"""The one table through which the engine reaches grids, atoms, filters and other libraries.

Each function answers one question of the engine with an object of a declared type. A subject is
imported only when a run needs it, and importing this module loads neither torch nor pydantic.

The sections come in the order in which a run is built:

    The engine asks for         And gets                            From
    1. models and presets       settings, a model's class           atoms, integrations
    2. rows of data             Framing, ForeignData                grids, integrations
    3. layouts and tasks        FieldLayout, ScaleFinder,           grids, integrations
                                Stepping, Task
    4. gathered optimizers      Optimizer, Update                   kalman
    5. outputs                  OutputDescription, orders, labels,  grids, atoms
                                N2P2Export
"""

import sys
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from hpctrain.atoms.n2p2.exporting import N2P2Export
    from hpctrain.base.collectives import Communicator
    from hpctrain.base.description import OutputDescription
    from hpctrain.data import ShardedDataset
    from hpctrain.distributed.group import Group
    from hpctrain.loaders.foreign import ForeignData
    from hpctrain.loaders.framing import Framing
    from hpctrain.loaders.loader import Loader
    from hpctrain.loaders.micro_batch import FieldRoles
    from hpctrain.loaders.schema import Schema
    from hpctrain.models.field_layout import FieldLayout
    from hpctrain.models.scaled import ScaledModel
    from hpctrain.optim.assigned import Assigned
    from hpctrain.settings.definitions import Settings
    from hpctrain.settings.run_spec import RunSpec
    from hpctrain.tasks.forward import Forward
    from hpctrain.tasks.losses import Loss
    from hpctrain.tasks.stepping import Stepping
    from hpctrain.tasks.task import Task
    from hpctrain.train.gradients import Backpropagation
    from hpctrain.train.scaling import ScaleFinder
    from hpctrain.train.update import Update


# 1. Models and presets


class SubjectModel(NamedTuple):
    """A model that the setting `model` can name, and that is made from `model_args` alone.

    Attributes:
        load: Imports the model's class.
        preset: Returns the settings that the model brings along, given those of the user.
        description_key: The key of `model_args` that names the file which describes the model.
    """

    load: Callable[[], Callable[..., "nn.Module"]]
    preset: Callable[["Settings"], Mapping[str, object]]
    description_key: str


def _hdnnp() -> Callable[..., "nn.Module"]:
    from hpctrain.atoms.hdnnp.potential import HDNNP

    return HDNNP


def _hdnnp_preset(settings: "Settings") -> Mapping[str, object]:
    from hpctrain.atoms.presets import hdnnp_preset

    return hdnnp_preset(settings)


MODELS = {"hdnnp": SubjectModel(_hdnnp, _hdnnp_preset, description_key="input_nn")}


def model_factory(name: str) -> Callable[..., "nn.Module"] | None:
    """Return the class of a subject's model, or None for any other name."""
    return MODELS[name].load() if name in MODELS else None


def description_key(model: object) -> str | None:
    """Return the key of `model_args` that names a subject's model's file, or else None."""
    return MODELS[str(model)].description_key if str(model) in MODELS else None


def computes_on_cpu(settings: "Settings") -> bool:
    """Return whether a GPU would mostly wait: for hdnnp's descriptors, or for a gathered optimizer.

    The user's own model or objective may be worth a GPU all the same, or rely on one.
    """
    from hpctrain.base.errors import InputError
    from hpctrain.models.builtins import BUILTINS
    from hpctrain.optim.spec_parser import is_gathered, parse_optimizers

    has_own_objective = settings.objective not in (None, "hpctrain:energy_and_forces")  # hdnnp's
    if has_own_objective or settings.model not in (*BUILTINS, "hdnnp"):
        return False
    try:
        return settings.model == "hdnnp" or any(
            map(is_gathered, parse_optimizers(settings.optimizer))
        )
    except InputError:  # an object, or a type that the user's code has yet to register
        return False


def with_presets(given: Mapping[str, object]) -> Mapping[str, object]:
    """Add the settings that the given model brings along, and refuse an unknown model's name."""
    from hpctrain.base.checker import checked
    from hpctrain.settings.checking import parse_settings
    from hpctrain.settings.run_spec import with_objects_described

    if (given := _with_start(given)).get("model") is None:
        return given
    if _is_of_deepchem(given["model"], "TorchModel"):
        from hpctrain.integrations.deepchem.presets import with_deepchem_model

        given = with_deepchem_model(given)
    described = with_objects_described(given)
    name = checked("model", _known_models(), described["model"])
    if name in MODELS:
        return {**given, **MODELS[name].preset(parse_settings(described))}
    return given


def _with_start(given: Mapping[str, object]) -> Mapping[str, object]:
    """Add the settings that `init_from` brings along, if it names another program's files."""
    if not given.get("init_from"):
        return given
    from hpctrain.atoms.n2p2.starting import with_potential

    return with_potential(given)


def require_trained_units(settings: "Settings", scaled: "ScaledModel", train: "Loader") -> None:
    """Refuse other units for a trained model whose definition holds lengths and energies."""
    if settings.model == "hdnnp":
        from hpctrain.atoms import units
        from hpctrain.builders import column_matching

        units.require_trained_units(column_matching.metadata_of(train), settings, scaled)


def foreign_start(settings: "Settings") -> Callable[["nn.Module", bool], None] | None:
    """Return what loads `init_from` into the new model, if it names another program's files.

    That function takes the model, and whether to give warnings.
    """
    from hpctrain.atoms.n2p2.files import holds_potential

    if not holds_potential(settings.init_from):
        return None
    from hpctrain.atoms.n2p2.reading import start_from

    return partial(start_from, settings)


@cache  # A sweep asks for each of its trials.
def _known_models() -> object:
    from hpctrain.models.builtins import BUILTINS
    from hpctrain.settings.values import one_of

    return Annotated[str, one_of(*BUILTINS, *MODELS, or_code=True)]


def warn_of_unused_keys(given: Mapping[str, object]) -> None:
    """Name the keys that nothing reads in a model's or an optimizer's input.nn."""
    given = _with_start(given)
    if given.get("optimizer_file") or description_key(given.get("model")):
        from hpctrain.atoms import presets

        presets.warn_of_unused_keys(given)


def warn_of_unused_weights(settings: "Settings", train: "Loader") -> None:
    """Warn if the files of a potential's structures have weights that the run does not apply."""
    from hpctrain.loaders.shards import ShardLoader

    is_unweighted = settings.objective == "hpctrain:energy_and_forces" and not settings.weights
    if is_unweighted and isinstance(train, ShardLoader):
        from hpctrain.atoms import advice

        advice.warn_of_unused_weights(file.path for file in train.data.reader.table.catalog.files)


def suggested_flags(fields: Set[str]) -> tuple[dict[str, list[str]], str] | None:
    """Return the flags and the note with which `inspect` answers fields that a subject knows."""
    from hpctrain.atoms.advice import advice_for_structures

    return advice_for_structures(fields)


# 2. Rows of data


def marked_sets(
    data: "ShardedDataset", comm: "Communicator"
) -> "tuple[np.ndarray, np.ndarray] | None":
    """Return which rows their files mark for training and for testing, if any. Collective."""
    if not {"numbers", "positions"} <= {field.path for field in data.fields.values()}:
        return None
    from hpctrain.atoms.marked_sets import marked_sets
    from hpctrain.base.collectives import run_on_root

    train, test = run_on_root(comm, lambda: marked_sets(data))
    return (train, test) if train.any() or test.any() else None


def framing(settings: "Settings") -> "Framing":
    """Return the rule by which the frames in files become rows."""
    if settings.window or settings.grid_axes or settings.crop:
        from hpctrain.grids.framing import GridFraming

        return GridFraming(settings, settings.rollout)
    from hpctrain.loaders.framing import Framing

    return Framing()


def weight_axes(
    data: "ShardedDataset", roles: "FieldRoles", settings: "Settings"
) -> Mapping[int, Sequence[int | None]]:
    """Return `Batching.weight_axes` for these files."""
    if not roles.weights:
        return {}
    from hpctrain.grids import weights

    return weights.weight_axes(data, roles, settings.grid_axes)


def open_foreign(
    data: object, spec: "RunSpec", objective: object, group: "Group"
) -> "ForeignData | None":
    """Open another library's data set, or return None for any other data. Collective.

    `objective` is the one that will get the batches, or None.
    """
    if not _is_of_deepchem(data, "Dataset"):
        return None
    from hpctrain.integrations.deepchem.loader import open_dataset

    return open_dataset(data, spec, objective, group)


def streams_from_disk(data: object) -> bool:
    """Return whether another library's data set is read within `memory_budget`, in `lanes`."""
    return _is_of_deepchem(data, "DiskDataset")


def _is_of_deepchem(thing: object, class_name: str) -> bool:
    if "deepchem" not in sys.modules:
        return False
    from hpctrain.integrations.deepchem.model import is_of_deepchem

    return is_of_deepchem(thing, class_name)


# 3. Layouts and tasks


def new_layout(
    settings: "Settings", loss: "Loss", describe: Callable[[], "Schema"]
) -> "FieldLayout | None":
    """Return the layout that the settings ask for, if any. `describe` gives the data's schema."""
    if not (settings.grid_axes or settings.residual):
        return None
    from hpctrain.grids.building import layout_for

    return layout_for(settings, loss, describe)


def grid_axes_of_targets(layout: "FieldLayout") -> list[list[int]]:
    """Return the axes of each target's batches that run along the grid, if there is one."""
    from hpctrain.grids.layout import Layout

    return [target.grid_axes for target in layout.targets] if isinstance(layout, Layout) else []


def stored_layout(description: Mapping[str, Any]) -> "FieldLayout":
    """Make a layout again from what its `describe` gave."""
    from hpctrain.grids.layout import Layout

    return Layout(**description)


def scale_finder(
    settings: "Settings",
    layout: "FieldLayout | None",
    loader: "Loader",
    group: "Group",
    schema: "Schema",
) -> "ScaleFinder":
    """Return what measures the scales: of fields on a grid, of windows, or of plain rows."""
    from hpctrain.train.scaling import ScaleFinder

    if not (layout or settings.window):
        return ScaleFinder(settings, loader, group, schema)
    from hpctrain.grids.layout import Layout
    from hpctrain.grids.scaling import GridScaleFinder, WindowScaleFinder

    if isinstance(layout, Layout) and layout.packs_fields:
        return GridScaleFinder(layout, settings, loader, group, schema)
    return WindowScaleFinder(settings, loader, group, schema)


def stepping(settings: "Settings") -> "Stepping | None":
    """Return the rollout of a run that trains or validates a forecast."""
    forecasts = settings.grid_axes or settings.residual or settings.valid_rollout
    if not (settings.window and (forecasts or settings.rollout > 1)):
        return None
    from hpctrain.grids.rollout import Rollout

    return Rollout.of(settings)


def library_task(objective: Any, forward: "Forward", loss: "Loss") -> "Task":
    """Return the task of an objective that is a `LibraryModel`."""
    from hpctrain.integrations.deepchem.task import DeepChemTask

    return DeepChemTask(forward, loss, objective)


# 4. Gathered optimizers, such as the Kalman filter


def gathered_optimizers(
    choices: Mapping[int, object],
    parameters: Mapping[int, Mapping[str, "Tensor"]],
    settings: "Settings",
    group: "Group",
    updates_per_epoch: int | None,
) -> dict[int, "Optimizer"]:
    """Make the gathered optimizers among a run's choices, by their numbers. Collective."""
    from hpctrain.optim.spec_parser import is_gathered

    if not any(map(is_gathered, choices.values())):
        return {}
    from hpctrain.kalman.optimizers import build_gathered

    return build_gathered(choices, parameters, settings, group, updates_per_epoch)


def couple_filters(assigned: list["Assigned"], updates_per_epoch: int | None) -> list["Assigned"]:
    """Replace several Kalman filters by one optimizer that couples them. Collective."""
    from hpctrain.kalman import optimizers

    return optimizers.couple_filters(assigned, updates_per_epoch)


def gathered_update(
    optimizers: Sequence["Optimizer"], backpropagation: "Backpropagation", settings: "Settings"
) -> "Update":
    """Return the update of a run in which any optimizer is a gathered one."""
    from hpctrain.kalman.update import GatheredUpdate

    return GatheredUpdate(optimizers, backpropagation, settings)


def optimizer_state_for_other_ranks(saved: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's saved state without the parts that only rank 0 needs."""
    if "gathered" not in saved:
        return saved
    from hpctrain.kalman.adapter import without_covariance

    return {**saved, "gathered": without_covariance(saved["gathered"])}


# 5. Outputs


def n2p2_export() -> type["N2P2Export"]:
    """Return the class that writes a potential as n2p2's files."""
    from hpctrain.atoms.n2p2.exporting import N2P2Export

    return N2P2Export


def cf_description(
    data: "ShardedDataset", settings: "Settings", scaled: "ScaledModel"
) -> "OutputDescription":
    """Return the description of predictions for netCDF and Zarr."""
    from hpctrain.grids.cf_description import CFDescription

    return CFDescription(data, settings, scaled)


def placed_for(
    data: "ShardedDataset", settings: "Settings", scaled: "ScaledModel"
) -> "ScaledModel":
    """Return the model for the region on which this data lies."""
    from hpctrain.grids import target_places

    return target_places.placed_for(data, settings, scaled)


def to_file_order(
    data: "ShardedDataset", settings: "Settings", scaled: "ScaledModel"
) -> list[Callable[["np.ndarray"], "np.ndarray"]]:
    """Return for each target what puts its predictions in the order of the data's first file."""
    from hpctrain.grids.target_places import target_places

    return [place.in_file_order for place in target_places(data, settings, scaled)]


def labelled_map(shown: dict[str, Any], loader: "Loader", settings: "Settings") -> dict[str, Any]:
    """Add the units and axes to one of the report's maps."""
    from hpctrain.grids.map_labels import labelled

    return labelled(shown, loader, settings.grid_axes)

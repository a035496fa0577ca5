"""From data in any form to loaders."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError
from hpctrain.base.units import parse_size
from hpctrain.builders import column_matching
from hpctrain.builders.fields import (
    check_file_settings,
    fitted_roles,
    open_shards,
    require_weighted_gaps,
    roles_of,
    steps_by_name,
    trained_shapes,
)
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.splits import hold_out
from hpctrain.data import ShardedDataset, compute_batch_size
from hpctrain.data.comparing import in_order
from hpctrain.data.forecasting import croppable, with_longer_windows
from hpctrain.data.order import ORDER_VERSION
from hpctrain.data.splits import split_off
from hpctrain.grids.building import crop_of, one_application, weight_axes
from hpctrain.integrations.deepchem.loader import DeepChemLoader, DeepChemShards
from hpctrain.integrations.deepchem.model import DeepChemModel, is_of_deepchem
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.indexed import ArrayLoader, Arrays, DatasetLoader, whole_arrays
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import Conversion, FieldRoles, Unsplit
from hpctrain.loaders.own_batches import OwnBatchLoader, TestDataBase
from hpctrain.loaders.ragged import RaggedRows
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.base import Shape
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.settings.checking import DEFAULT_BATCH_SIZE
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.losses import Loss

_MOST_ARRAYS = 16

# Data once it is open: a ShardedDataset, a TestDataBase, whole arrays, a map-style Dataset or
# DeepChem's shards.
Source = Any


class LoaderBuilder:
    """Makes loaders for one model, with targets as `loss` wants them. All of it is collective."""

    def __init__(
        self,
        spec: RunSpec,
        runtime: Runtime,
        dtype: torch.dtype,
        loss: Loss | None = None,
        roles: FieldRoles | None = None,
        order_version: int = ORDER_VERSION,
    ) -> None:
        settings = self._settings = spec.settings
        self._validating = spec.changed(rollout=settings.valid_rollout or settings.rollout).settings
        self._group, self._transform = runtime.group, spec.transform
        self._order_version = order_version
        self._comm = Alone() if settings.per_rank else runtime.group
        self._is_for_objective = bool(settings.objective) and roles is None
        self._is_for_deepchem = self._is_for_objective and isinstance(
            spec["objective"], DeepChemModel
        )
        # The members of a DeepChem data set that may hold objects, since some code can take them.
        self._pickled = ["X", "y", "w"] if self._is_for_deepchem or spec.collate_fn else []
        if self._is_for_deepchem and spec["objective"].may_use_ids:
            self._pickled.append("ids")
        float_targets = loss is not None and loss.kind in ("regression", "binary")
        float_targets = float_targets and not self._is_for_objective
        self._batching = Batching(
            roles=roles or roles_of(settings),
            conversion=Conversion(dtype, float_targets, settings.nan_as_missing),
            device=runtime.device,
            size=settings.batch_size or DEFAULT_BATCH_SIZE,
            rank=runtime.group.rank,
            working=runtime.working,
            seed=settings.seed,
            workers=settings.workers,
            per_rank=settings.per_rank,
            collate_fn=spec.collate_fn,
            concatenate=tuple(settings.concatenate),
            slices=settings.slices,
        )
        if spec.collate_fn and settings.concatenate:
            raise InputError("Give collate_fn or concatenate, not both.")

    def for_training(
        self, train: object, valid: object, needs_jacobian: bool = False
    ) -> tuple[Loader, Loader | None]:
        """`needs_jacobian` says whether each predicted value is differentiated by itself."""
        settings = self._settings
        train = settings.train or None if train is None else train
        valid = settings.valid or None if valid is None else valid
        if train is None:
            raise InputError("There is no training data. Set train to files, folders or patterns.")
        for name in ("valid_fraction", "folds") if valid is not None else ():
            if getattr(settings, name):
                raise InputError(f"Give validation data or {name}, not both.")
        if settings.crop and not (are_paths(train) or isinstance(train, ShardedDataset)):
            raise InputError("crop applies to files. For other data, crop in a transform.")
        if are_paths(train) and are_paths(valid):
            train = column_matching.without_validation_files(train, valid, self._comm)
        elif not (are_paths(train) or are_paths(valid)):
            check_file_settings(settings, train, self._group.rank)
        builtin = BUILTINS.get(settings.model)
        fixed_shapes = settings.standardize or (builtin and builtin.load().traits.has_fixed_shapes)
        fixed_shapes = fixed_shapes and not settings.grid_axes
        source, chosen, valid_loader = self._opened(train, settings), None, None
        if settings.crop and isinstance(source, ShardedDataset):
            source = croppable(source, self._comm)
        if valid is not None:
            shapes = source.shapes if fixed_shapes and isinstance(source, ShardedDataset) else {}
            valid_loader = self._loader(
                self._opened(valid, self._validating, shapes), self._batching
            )
        elif settings.valid_fraction or settings.folds:
            source, chosen, valid_loader = self._held_out(source, train)
        plain = self._loader(source, self._batching, chosen)
        rows = plain.rows
        # Only then is it known which row an element belongs to. A Jacobian is also smaller so.
        is_collated = self._is_for_objective and self._batching.collate_fn is not None
        has_elements = plain.is_ragged or is_collated or bool(settings.loss_shares)
        batching = replace(
            self._batching,
            step_freq=settings.step_freq,
            shuffle=settings.shuffle,
            size=settings.batch_size or compute_batch_size(rows, settings.num_batches or 1),
            drop_last=settings.drop_last,
            allow_duplicates=settings.allow_duplicates,
            transform=self._transform,
            rows_alone=needs_jacobian and has_elements,
            crop=crop_of(source, fitted_roles(self._batching.roles, source), settings)
            if settings.crop
            else None,
        )
        loader = self._loader(source, batching, chosen)
        _require_usable(loader, valid_loader, self._group.allgather(loader.rows))
        if fixed_shapes and valid_loader:
            _require_same_widths(
                *(one_application(one, settings) for one in (loader, valid_loader))
            )
        if valid is not None and valid_loader:
            column_matching.warn_of_shared_rows(loader, valid_loader, self._comm)
        known = column_matching.meanings_by_place(loader)
        if settings.per_rank:
            known = next(filter(None, self._group.allgather(known)), {})
        return self._matched(loader, valid_loader, known, column_matching.TRAINING)

    def for_model(
        self, scaled: ScaledModel, train: Loader, valid: Loader | None
    ) -> tuple[Loader, Loader | None]:
        """With the columns in the order that the model knows. The model notes what they mean."""
        known = column_matching.still_true(scaled.fields, train, self._comm)
        train, valid = self._matched(train, valid, known, column_matching.EARLIER)
        scaled.fields = known | column_matching.meanings_by_place(train)
        return train, valid

    def for_one_pass(self, data: object, scaled: ScaledModel) -> Loader:
        """Data for a model that is trained."""
        shapes = trained_shapes(self._batching.roles, scaled)
        loader = self._loader(self._opened(data, self._validating, shapes), self._batching)
        return column_matching.matched_to(
            loader, scaled.fields, column_matching.EARLIER, self._comm
        )

    def for_task(self, loader: Loader, scaled: ScaledModel) -> Loader:
        """With the digits that the model's scaling needs. An objective masks its own terms."""
        conversion = loader.batching.conversion.for_model(scaled)
        is_wide = conversion.exact_inputs or conversion.exact_targets
        if is_wide and isinstance(loader.batching.roles, Unsplit):
            raise InputError(
                "Some of the data varies too little around its mean for the model's type, and in "
                "a batch from collate_fn there is no telling which. Use --dtype float64."
            )
        return loader.converting(replace(conversion, masks=not self._is_for_objective))

    def by_roles(self, loader: Loader) -> Loader:
        """What one call of the model takes and gives, even if an objective takes a batch whole."""
        loader, roles = one_application(loader, self._settings), loader.batching.roles
        return loader.changed(roles=FieldRoles(roles.inputs, roles.targets, roles.weights))

    def _matched(
        self, train: Loader, valid: Loader | None, known: Mapping[str, State], origin: str
    ) -> tuple[Loader, Loader | None]:
        match = partial(column_matching.matched_to, known=known, origin=origin, comm=self._comm)
        return match(train), match(valid) if valid else None

    def _opened(
        self, data: object, settings: Settings, pad_to: Mapping[str, Shape] | None = None
    ) -> Source:
        if are_paths(data):
            roles = self._batching.roles
            shards = open_shards(data, settings, roles, self._comm, pad_to=pad_to)
            return in_order(shards, self._order_version, self._comm)
        if isinstance(data, ShardedDataset):
            require_weighted_gaps(data, self._batching.roles, self._comm)
            return in_order(data, self._order_version, self._comm)
        if settings.concatenate and isinstance(data, tuple | Mapping):
            return RaggedRows(data, self._batching.roles, settings.concatenate)
        if settings.concatenate and isinstance(data, list):
            return data
        if is_of_deepchem(data, "Dataset"):
            if settings.concatenate:
                raise InputError(
                    "concatenate does not take a DeepChem data set. Give a collate_fn."
                )
            budget, lanes = parse_size(self._settings.memory_budget), self._settings.lanes
            return self._group.run_on_all(
                lambda: DeepChemShards(data, budget, lanes, self._pickled)
            )
        if type(data) is TensorDataset and not self._batching.collate_fn:
            data = data.tensors
        if not self._batching.collate_fn:
            data = _lists_as_arrays(data)
        if _are_arrays(data):
            return whole_arrays(self._batching.roles.split(data))
        if isinstance(data, TestDataBase):
            return data
        is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if isinstance(data, DataLoader | IterableDataset) or not is_indexed:
            hint = "Pass its dataset" if isinstance(data, DataLoader) else "Derive a TrainDataBase"
            raise InputError(
                f"Ranks cannot share a {type(data).__name__} exactly. {hint}, or give paths, a "
                "ShardedDataset, a tuple of arrays or a Dataset with a length."
            )
        return data

    def _held_out(self, source: Source, given: object) -> tuple[Source, np.ndarray | None, Loader]:
        if isinstance(source, TestDataBase):
            raise InputError(
                "valid_fraction and folds cannot split a TrainDataBase. Give a TestDataBase too."
            )
        if isinstance(source, ShardedDataset):
            rule, longer = hold_out(self._settings, source, self._comm), None
            if self._validating.rollout != self._settings.rollout:
                steps = steps_by_name(self._validating, fitted_roles(self._batching.roles, source))
                longer = with_longer_windows(source, steps)
            rest, held_out = split_off(source, rule, self._comm, longer)
            return rest, None, self._loader(held_out, self._batching)
        rows = source.whole.rows if isinstance(source, Arrays) else len(source)
        selection = hold_out(self._settings, given, self._comm).positions(rows)
        kept, held = (s.rows_at(np.arange(len(s))) for s in (selection.complement(rows), selection))
        return source, kept, self._loader(source, self._batching, held)

    def _loader(
        self, source: Source, batching: Batching, chosen: np.ndarray | None = None
    ) -> Loader:
        if isinstance(source, ShardedDataset):
            roles = fitted_roles(batching.roles, source)
            axes = weight_axes(source, roles, self._settings)
            return ShardLoader(source, replace(batching, roles=roles, weight_axes=axes))
        if isinstance(source, TestDataBase):
            return OwnBatchLoader(source, batching)
        if isinstance(source, Arrays):
            return ArrayLoader(source, batching, chosen)
        roles, is_deepchem = batching.roles, isinstance(source, DeepChemShards)
        if is_deepchem and roles.targets:
            roles = replace(roles, weights=roles.weights or ("w",))
        if self._is_for_objective and (
            batching.collate_fn or (is_deepchem and self._is_for_deepchem)
        ):
            roles = Unsplit(roles.inputs, roles.targets, roles.weights)
        kind = DeepChemLoader if is_deepchem else DatasetLoader
        return kind(source, replace(batching, roles=roles), chosen)


def _lists_as_arrays(data: object) -> object:
    """Nested lists of plain numbers are rows, and must not be taken for several members."""
    if isinstance(data, tuple):
        return tuple(map(_lists_as_arrays, data))
    if hasattr(data, "to_numpy"):
        values = data.to_numpy()
        return data if _is_frame(data) and values.dtype.kind in "fiubc" else values
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    if first is data or not isinstance(first, Number | np.bool_):
        return data
    try:
        return np.array(data)
    except ValueError:  # of uneven shape, as are pairs of input and target
        return data


def _is_frame(data: object) -> bool:
    return hasattr(data, "to_numpy") and hasattr(data, "columns")


def _are_arrays(data: object) -> bool:
    """A list may also be a map-style dataset of (input, target) pairs."""
    if isinstance(data, list):
        return len(data) <= _MOST_ARRAYS and all(hasattr(member, "shape") for member in data)
    return isinstance(data, tuple | Mapping | np.ndarray | torch.Tensor) or _is_frame(data)


def _require_usable(train: Loader, valid: Loader | None, rows_of_ranks: list[int]) -> None:
    batching = train.batching
    if not batching.per_rank and len(set(rows_of_ranks)) > 1:
        raise InputError(
            f"The ranks have different training data, of {min(rows_of_ranks)} to "
            f"{max(rows_of_ranks)} rows. Give all the same, or set per_rank=True."
        )
    if (batching.slices or 0) > batching.size:
        raise InputError(
            f"A batch of {batching.size} rows cannot be cut into {batching.slices} slices."
        )
    if not any(rows_of_ranks):
        raise InputError("The training data has no rows.")
    if valid and not (valid.rows or batching.per_rank):
        raise InputError("The validation data has no rows.")
    if batching.drop_last and max(rows_of_ranks) < batching.rows_per_step:
        raise InputError(
            f"drop_last leaves nothing of {train.rows} rows in steps of {batching.rows_per_step}. "
            "Lower batch_size."
        )


def _require_same_widths(train: Loader, valid: Loader) -> None:
    if not (isinstance(train, ShardLoader) and isinstance(valid, ShardLoader)):
        return
    for name, shape in train.data.shapes.items():
        if valid.data.shapes.get(name, shape) != shape:
            raise InputError(
                f"A row of {name!r} has shape {list(shape)} in the training data and "
                f"{list(valid.data.shapes[name])} in the validation data. They must agree."
            )

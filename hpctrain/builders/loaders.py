"""Opens data of any form, splits it, checks it, and builds its loaders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError, TooLittleData
from hpctrain.builders import column_matching, full_batch, subjects
from hpctrain.builders.fields import (
    check_file_settings,
    fields_for,
    fitted_roles,
    open_shards,
    require_weighted_gaps,
    trained_shapes,
)
from hpctrain.builders.file_splits import EarlierSides, FileSplitter
from hpctrain.builders.periods import period_of
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.shape_checks import require_same_shapes
from hpctrain.builders.splits import hold_out
from hpctrain.data import Field, ShardedDataset, compute_batch_size
from hpctrain.data.comparing import in_order
from hpctrain.data.forecasting import other_grid
from hpctrain.data.growing import Fit
from hpctrain.data.order import ORDER_VERSION
from hpctrain.data.periods import Period
from hpctrain.data.reader.selection import Selection
from hpctrain.data.sources.field_metadata import metadata_from
from hpctrain.data.splits import PLACES
from hpctrain.loaders.array_forms import are_arrays, lists_as_arrays
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.foreign import ForeignData
from hpctrain.loaders.framing import Framing
from hpctrain.loaders.indexed import ArrayLoader, Arrays, DatasetLoader, whole_arrays
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.matching import with_fixed_points, with_space_axes
from hpctrain.loaders.micro_batch import Conversion, FieldRoles, Unsplit
from hpctrain.loaders.own_batches import OwnBatchLoader, TestDataBase
from hpctrain.loaders.ragged import RaggedRows
from hpctrain.loaders.schema import StoredMetadata
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.base import Shape
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.checking import DEFAULT_BATCH_SIZE
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.losses import Loss

# Open data: a ShardedDataset, a TestDataBase, Arrays, ForeignData or a map-style Dataset.
OpenData = Any


class LoaderBuilder:
    """Builds the loaders of one model. Every method is collective.

    Args:
        spec: The run's settings and objects.
        runtime: The ranks and this rank's device.
        dtype: The model's type, which floats are converted to.
        loss: The loss, which decides whether integer targets become floats.
        roles: The fields to read, if they are not those of the settings, as in prediction.
        order_version: The version of the order in which files give their rows.

    Attributes:
        splitter: What has split the training files, and splits them again if they grow.
        held: The stored rows that are not trained on, if the training data is whole files.
    """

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
        self._spec, self._group = spec, runtime.group
        self._framing = subjects.framing(settings)
        self._order_version = order_version
        self._comm = Alone() if settings.per_rank else runtime.group
        self._is_for_objective = bool(settings.objective) and roles is None
        float_targets = loss is not None and loss.kind in ("regression", "binary")
        float_targets = float_targets and not self._is_for_objective
        self._batching = Batching(
            roles=roles or self._framing.roles(settings.inputs, settings.targets, settings.weights),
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
        self.splitter = FileSplitter(
            settings, self._framing, self._batching.roles, self._comm, False
        )
        self.held: Selection | None = None

    def fields_of_files(self) -> dict[str, Field]:
        """Return the fields that training reads of each file."""
        roles = self._batching.roles
        return fields_for(self._framing.frames(roles), self._settings, roles, {})

    def for_training(
        self,
        train: object,
        valid: object,
        earlier: EarlierSides = lambda _: None,
        needs_jacobian: bool = False,
    ) -> tuple[Loader, Loader | None]:
        """Return the loaders for training and for validation, matched to each other.

        `needs_jacobian` says whether each predicted value is differentiated by itself. Rows to
        which `earlier` gives a side stay on that side.
        """
        train, valid = self._chosen_data(train, valid)
        source, chosen, valid_loader = self._opened_and_split(train, valid, earlier)
        loader = self._loader(
            source, self._training_batching(source, chosen, needs_jacobian), chosen
        )
        _require_usable(loader, valid_loader, self._group.allgather(loader.rows))
        known = self._metadata_of(loader)
        if self._settings.per_rank:
            known = next(filter(None, self._group.allgather(known)), {})
        loader, valid_loader = self._matched(loader, valid_loader, known)
        if valid_loader:
            if self._has_fixed_shapes() and loader.reads_files and valid_loader.reads_files:
                one_application = self._framing.one_application
                require_same_shapes(
                    one_application(loader).schema, one_application(valid_loader).schema
                )
            if valid is not None and not self._settings.valid_period:
                column_matching.warn_of_shared_rows(loader, valid_loader, self._comm)
        return loader, valid_loader

    def for_model(
        self, scaled: ScaledModel, train: Loader, valid: Loader | None
    ) -> tuple[Loader, Loader | None]:
        """Return the loaders in the order and with the digits that the model needs.

        The model notes the metadata of the training data.
        """
        train = self.as_trained(scaled, train)
        known = self._metadata_of(train)
        if scaled.fields:
            train, valid = self._matched(train, valid, known)
        scaled.fields = {place: dict(one) for place, one in {**scaled.fields, **known}.items()}
        return self.for_task(train, scaled), self.for_task(valid, scaled) if valid else None

    def fit_of_new_files(self, train: ShardLoader, scaled: ScaledModel) -> Fit:
        """Return what later files must have in common with the training data of this model."""
        settings = self._settings
        meanings = {name: metadata_from(one) for name, one in train.by_field(scaled.fields).items()}
        one_grid = bool(settings.series or (settings.grid_axes and settings.window))
        labels = [name for name in [settings.split_by] if name and name not in PLACES]
        example = next(file for file in train.catalog.files if file.rows)
        return Fit(example, meanings, self._has_fixed_shapes(), one_grid, labels)

    def as_trained(self, scaled: ScaledModel, loader: Loader) -> Loader:
        """Return the loader with the axes and places that a model knows in the model's order."""
        matched = column_matching.matched_to_train_on(scaled.fields, loader, self._comm)
        return loader if matched is loader else self._placed(matched)

    def for_one_pass(
        self, data: object, scaled: ScaledModel, period: Period | None = None
    ) -> Loader:
        """Return a loader with which a trained model is evaluated, or predicts."""
        shapes = trained_shapes(self._batching.roles, scaled)
        source = self._opened(data, self._framing.for_validation(), shapes, period)
        loader = self._loader(source, self._batching)
        return self._placed(loader.matched_to(scaled.fields, column_matching.EARLIER, self._comm))

    def for_task(self, loader: Loader, scaled: ScaledModel) -> Loader:
        """Return the loader with the digits that the model's scaling needs."""
        conversion = loader.batching.conversion.for_model(scaled)
        is_wide = conversion.exact_inputs or conversion.exact_targets
        if is_wide and isinstance(loader.batching.roles, Unsplit):
            raise InputError(
                "Some of the data varies too little around its mean for the model's type, and in "
                "a batch from collate_fn there is no telling which. Use --dtype float64."
            )
        # An objective masks its own terms.
        return loader.converting(replace(conversion, masks=not self._is_for_objective))

    def by_roles(self, loader: Loader) -> Loader:
        """Return a loader of what one call of the model takes and gives, split by roles.

        The batches are split even if an objective takes them whole.
        """
        loader, roles = self._framing.one_application(loader), loader.batching.roles
        return loader.changed(roles=FieldRoles(roles.inputs, roles.targets, roles.weights))

    def _chosen_data(self, train: object, valid: object) -> tuple[object, object]:
        """Return the data from the arguments or else the settings, if the settings apply to it."""
        settings = self._settings
        if train is None and settings.train:
            train = settings.train
        if valid is None and settings.valid:
            valid = settings.valid
        if train is None:
            raise InputError("There is no training data. Set train to files, folders or patterns.")
        if valid is not None and (settings.valid_fraction or settings.folds):
            name = "valid_fraction" if settings.valid_fraction else "folds"
            raise InputError(f"Give validation data or {name}, not both.")
        if settings.crop and not (are_paths(train) or isinstance(train, ShardedDataset)):
            raise InputError("crop applies to files. For other data, crop in a transform.")
        if are_paths(train) and are_paths(valid):
            train = column_matching.without_validation_files(train, valid, settings, self._comm)
        elif not (are_paths(train) or are_paths(valid)):
            check_file_settings(settings, train, self._group.rank)
        return train, valid

    def _opened_and_split(
        self, train: object, valid: object, earlier: EarlierSides
    ) -> tuple[OpenData, np.ndarray | None, Loader | None]:
        """Return the open training data, the rows of it to use or None, and the other loader."""
        settings, framing, pad_to = self._settings, self._framing, {}
        period = period_of(settings, "period", train)
        valid_period = period_of(settings, "valid_period", train if valid is None else valid)
        self.splitter = replace(self.splitter, has_valid=valid is not None)
        source = self._opened(train, framing, period=period)
        if isinstance(source, ShardedDataset):
            source = framing.training_rows(source, self._comm)
            pad_to = source.shapes if self._has_fixed_shapes() else {}
        if valid_period or valid is not None:
            given = train if valid is None else valid
            valid = self._opened(given, framing.for_validation(), pad_to, valid_period)
        if isinstance(source, ShardedDataset):
            # A part of the files, or one rank's own, has no history.
            is_whole = len(source) == len(source.reader.table.catalog) and not settings.per_rank
            source, valid, held = self.splitter.split(
                source, valid, earlier if is_whole else lambda _: None
            )
            self.held = held if is_whole else None
        elif valid is None and (settings.valid_fraction or settings.folds):
            return self._held_out(source, train)
        return source, None, None if valid is None else self._loader(valid, self._batching)

    def _has_fixed_shapes(self) -> bool:
        """Return whether the scaling or a built-in model will take only one shape of row."""
        if self._framing.has_free_sizes:
            return False
        return self._settings.standardize or self._is_fixed_builtin()

    def _is_fixed_builtin(self) -> bool:
        """Return whether the model is a built-in one that has weights for each place of a row."""
        builtin = BUILTINS.get(self._settings.model)
        return bool(builtin and builtin.load().traits.has_fixed_shapes)

    def _training_batching(
        self, source: OpenData, chosen: np.ndarray | None, needs_jacobian: bool
    ) -> Batching:
        settings, plain = self._settings, self._loader(source, self._batching, chosen)
        # A Jacobian of such batches is taken row by row. Only then is it known which row an
        # element belongs to, and the Jacobian is smaller too.
        is_collated = self._is_for_objective and self._batching.collate_fn is not None
        has_elements = plain.is_ragged or is_collated or bool(settings.loss_shares)
        crop = None
        if isinstance(source, ShardedDataset):
            crop = self._framing.crop(source, plain.batching.roles)
        batching = replace(
            self._batching,
            step_freq=settings.step_freq,
            shuffle=settings.shuffle,
            size=settings.batch_size or compute_batch_size(plain.rows, settings.num_batches or 1),
            drop_last=settings.drop_last,
            allow_duplicates=settings.allow_duplicates,
            transform=self._spec.transform,
            rows_alone=needs_jacobian and has_elements,
            crop=crop,
        )
        return full_batch.for_optimizer(batching, plain, settings, self._group)

    def _metadata_of(self, train: Loader) -> StoredMetadata:
        """Return what other data is held to, which says whether it may lie on another region."""
        known, settings = column_matching.metadata_of(train), self._settings
        if settings.grid_axes:
            return with_space_axes(known, settings.grid_axes)
        has_one_grid = isinstance(train, ShardLoader) and not other_grid(train.data)
        if has_one_grid and self._is_fixed_builtin() and not settings.per_rank:
            return with_fixed_points(known, train.schema)
        return known

    def _matched(
        self, train: Loader, valid: Loader | None, known: StoredMetadata
    ) -> tuple[Loader, Loader | None]:
        origin = column_matching.TRAINING
        train = self._placed(train.matched_to(known, origin, self._comm))
        return train, self._placed(valid.matched_to(known, origin, self._comm)) if valid else None

    def _placed(self, loader: Loader) -> Loader:
        """Return the loader, told which axes its weights and its crop lie along.

        Matching may transpose the fields, so this follows every match.
        """
        if not isinstance(loader, ShardLoader):
            return loader
        data, roles = loader.data, loader.batching.roles
        crop = self._framing.crop(data, roles) if loader.batching.crop else None
        axes = subjects.weight_axes(data, roles, self._settings)
        return loader.changed(weight_axes=axes, crop=crop)

    def _opened(
        self,
        data: object,
        framing: Framing,
        pad_to: Mapping[str, Shape] | None = None,
        period: Period | None = None,
    ) -> OpenData:
        """Open data in any form that a user may give, or refuse it."""
        settings = self._settings
        if are_paths(data):
            roles = self._batching.roles
            shards = open_shards(
                data, settings, roles, self._comm, pad_to=pad_to, framing=framing, period=period
            )
            return in_order(shards, self._order_version, self._comm)
        if isinstance(data, ShardedDataset):
            framing.require_usable(data, self._comm)
            require_weighted_gaps(data, self._batching.roles, self._comm)
            return in_order(data, self._order_version, self._comm)
        if settings.concatenate and isinstance(data, tuple | Mapping):
            return RaggedRows(data, self._batching.roles, settings.concatenate)
        if settings.concatenate and isinstance(data, list):
            return data
        objective = self._spec["objective"] if self._is_for_objective else None
        if (foreign := subjects.open_foreign(data, self._spec, objective, self._group)) is not None:
            return foreign
        if type(data) is TensorDataset and not self._batching.collate_fn:
            data = data.tensors
        if not self._batching.collate_fn:
            data = lists_as_arrays(data)
        if are_arrays(data):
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

    def _held_out(
        self, source: OpenData, given: object
    ) -> tuple[OpenData, np.ndarray | None, Loader]:
        """Split data that is not in files, and return the same as `_opened_and_split`."""
        if isinstance(source, TestDataBase):
            raise InputError(
                "valid_fraction and folds cannot split a TrainDataBase. Give a TestDataBase too."
            )
        rows = source.whole.rows if isinstance(source, Arrays) else len(source)
        selection = hold_out(self._settings, given, self._comm).positions(rows)
        kept, held = (s.rows_at(np.arange(len(s))) for s in (selection.complement(rows), selection))
        return source, kept, self._loader(source, self._batching, held)

    def _loader(
        self, source: OpenData, batching: Batching, chosen: np.ndarray | None = None
    ) -> Loader:
        if isinstance(source, ShardedDataset):
            roles = fitted_roles(batching.roles, source)
            return ShardLoader(source, replace(batching, roles=roles))
        if isinstance(source, TestDataBase):
            return OwnBatchLoader(source, batching)
        if isinstance(source, Arrays):
            return ArrayLoader(source, batching, chosen)
        if self._is_for_objective and batching.collate_fn:
            roles = batching.roles
            batching = replace(batching, roles=Unsplit(roles.inputs, roles.targets, roles.weights))
        if isinstance(source, ForeignData):
            return source.loader(batching, chosen)
        return DatasetLoader(source, batching, chosen)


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
        raise TooLittleData("The training data has no rows.")
    if valid and not (valid.rows or batching.per_rank):
        raise InputError("The validation data has no rows.")
    if batching.drop_last and max(rows_of_ranks) < batching.rows_per_step:
        raise TooLittleData(
            f"drop_last leaves nothing of {train.rows} rows in steps of {batching.rows_per_step}. "
            "Lower batch_size."
        )

"""The scales of a forecast's fields, and of fields on a grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.moments import Moments
from hpctrain.distributed.group import Group
from hpctrain.grids.gaps import EmptyFrames, Gaps, KnownPlaces, Origins
from hpctrain.grids.layout import Layout
from hpctrain.grids.placement import resized
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.schema import Schema
from hpctrain.loaders.weights import spread
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.field_layout import FieldLayout
from hpctrain.models.scaled import Scale, ScaledModel
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs
from hpctrain.train.passes import one_pass
from hpctrain.train.scaling import CONSTANT_SHARE, ByPlace, ScaleFinder, Statistics, Weighted


class WindowScaleFinder(ScaleFinder):
    """Gives an input that is fed back and its target the same mean, over all their frames.

    With `residual`, the target's deviation is that of its change from the last input frame.
    """

    def __init__(self, settings: Settings, loader: Loader, group: Group, schema: Schema) -> None:
        super().__init__(settings, loader, group, schema)
        self._fed = fed_inputs(settings)

    def _measure_places(self, places: list[int]) -> ByPlace:
        found = super()._measure_places(places)
        self._refuse_gaps(found, [*self._settings.inputs, *self._settings.targets])
        return found

    def _pooled(self, found: ByPlace) -> ByPlace:
        pooled = super()._pooled(found)
        for index, target in self._pairs(found).items():
            both = pooled[index].pooled(0).joined(pooled[target].pooled(0))
            pooled[index] = pooled[target] = both
        return pooled

    def _is_static_map(self, place: int, found: Statistics) -> bool:
        return place not in self._fed and super()._is_static_map(place, found)

    def _spreads(self, found: ByPlace) -> dict[int, Moments]:
        spreads, pairs = super()._spreads(found), self._pairs(found)
        if self._settings.residual and pairs:
            for target, change in zip(pairs.values(), self._changes(pairs), strict=True):
                spreads[target] = _for_residual(change, spreads[target])
        return spreads

    def _deviations(self, found: ByPlace, spreads: dict[int, Moments]) -> dict[int, Tensor]:
        deviations = super()._deviations(found, spreads)
        # An input that never varied in training gets its target's noise once it is fed back.
        for index, target in self._pairs(found).items():
            enough = torch.maximum(deviations[index], deviations[target])
            varies = torch.tensor(spreads[index].varies())
            deviations[index] = deviations[index].where(varies, enough)
        return deviations

    def _with_dependents(self, wide: set[int], found: ByPlace) -> set[int]:
        return wide | {index for index, target in self._pairs(found).items() if target in wide}

    def _pairs(self, found: ByPlace) -> dict[int, int]:
        """Map the place of each fed input to that of its target, if both are scaled."""
        pairs = {index: self._first_target + target for index, target in self._fed.items()}
        return {n: target for n, target in pairs.items() if n in found and target in found}

    def _space_axes(self, place: int) -> list[int]:
        """Return the axes of a batch along which a field has one scale, besides its frames."""
        return []

    def _changes(self, pairs: dict[int, int]) -> list[Moments]:
        """Measure how much each fed target differs from the last frame of its input."""

        def changes(batch: MicroBatch) -> Weighted:
            targets = [target - self._first_target for target in pairs.values()]
            return [
                (batch.targets[t].double() - batch.inputs[n][:, -1:].double(), batch.weights[t])
                for n, t in zip(pairs, targets, strict=True)
            ]

        pooled = [[1, *self._space_axes(target)] for target in pairs.values()]
        found = (one.moments for one in self._scan(self._loader, changes, pooled))
        return [Moments(one.weight[0], one.mean[0], one.squares[0]) for one in found]

    def _refuse_gaps(self, found: ByPlace, names: Sequence[str], fills: bool = False) -> None:
        """Refuse missing values that would make the loss NaN. A layout `fills` those of inputs."""
        settings = self._settings
        if settings.objective or settings.on_nonfinite == "skip":
            return
        for place, statistics in found.items():
            if not statistics.has_gaps or place >= len(names):
                continue
            if place >= self._first_target:
                raise InputError(
                    f"The target {names[place]!r} has values that are NaN or missing. To leave "
                    "them out of the loss, set nan_as_missing."
                )
            if not fills and settings.model in BUILTINS:
                raise InputError(
                    f"The input {names[place]!r} has values that are NaN or missing. With "
                    "grid_axes, they are filled with its mean."
                )


class GridScaleFinder(WindowScaleFinder):
    """Gives each field one scale for all its frames and grid points, so that any grid fits."""

    def __init__(
        self, layout: Layout, settings: Settings, loader: Loader, group: Group, schema: Schema
    ) -> None:
        super().__init__(settings, loader, group, schema)
        self._layout, self._placed = layout, [*layout.inputs, *layout.targets]
        self._origins = self._find_origins()
        self._known: list[KnownPlaces] = []
        self._empty: list[EmptyFrames] = []

    def completed(self, layout: FieldLayout | None, found: ByPlace) -> Layout:
        """Give the layout the means with which it fills missing inputs, and its gaps."""
        own = self._layout
        means = [torch.tensor(found[place].moments.mean) for place in range(len(own.inputs))]
        with_gaps = [one.name for place, one in enumerate(own.inputs) if found[place].has_gaps]
        description = own.describe()
        description.update(means=means, with_gaps=with_gaps)
        layout = Layout(**description)
        layout.gaps = self._gaps()
        return layout

    def adapt_gaps(self, scaled: ScaledModel) -> None:
        """Give the layout the gaps of this data, which may lie elsewhere than those before."""
        self._measure_places([])
        self._layout.gaps = self._gaps()

    def _measure_places(self, places: list[int]) -> ByPlace:
        loader = self._loader
        if any(one.steps for one in self._placed):
            # A frame counts once, however many windows use it.
            loader = loader.with_single_frames()
        pooled = [self._placed[place]._replace(steps=0).grid_axes for place in places]
        has_frames = loader is self._loader

        def of_batch(batch: MicroBatch) -> list[Any]:
            fields = zip(self._fields(batch, places), pooled, strict=True)
            statistics = [Statistics.of(*field, axes) for field, axes in fields]
            empty = map(EmptyFrames.of, batch.inputs, self._layout.inputs)
            return [*statistics, *empty, *self._known_places(batch, has_frames)]

        with np.errstate(over="ignore", invalid="ignore"):  # `_refuse_extremes` says it better
            measured = one_pass(
                loader, self._group, self._schema, of_batch, lambda one, other: one.joined(other)
            )
        first_known = len(places) + len(self._layout.inputs)
        self._empty, self._known = measured[len(places) : first_known], measured[first_known:]
        found = dict(zip(places, measured, strict=False))
        self._refuse_gaps(found, [one.name for one in self._placed], fills=True)
        return found

    def _unshaped(self, found: ByPlace) -> dict[int, Tensor]:
        return {}  # The layout marks those places, on any grid.

    def _find_origins(self) -> Origins:
        settings, own = self._settings, self._layout
        names = [*settings.inputs, *settings.targets]
        constants = {place for place, name in enumerate(names) if name in settings.constants}
        varying = [place for place in range(len(self._placed)) if place not in constants]
        framed = [place for place in varying if self._placed[place].steps]
        input_of = {target: index for index, target in self._fed.items()}
        maps = [n for n, one in enumerate(own.inputs) if n in varying and None not in one.grid]
        fed = [input_of.get(target) for target in range(len(own.targets))]
        return Origins(fed, list(self._fed) or maps, framed)

    def _known_places(self, batch: MicroBatch, has_frames: bool) -> list[KnownPlaces]:
        """Find where each field has a value that counts, in any row and frame of the batch."""
        found = []
        for place, (values, weights) in enumerate(self._fields(batch, range(len(self._placed)))):
            known = ~values.isnan()
            if weights is not None:
                known &= spread(weights, values.shape) > 0
            if place in self._origins.framed:
                known = known.any(1, keepdim=True) if has_frames else known.unsqueeze(1)
            found.append(KnownPlaces(known.any(0, keepdim=True)))
        return found

    def _gaps(self) -> Gaps:
        masks = [known.mask for known in self._known if known.mask is not None]
        needed = [empty.are_rare() for empty in self._empty]
        grids, unknown = [[0] * len(sides) for sides in self._layout.grids], []
        if len(masks) == len(self._placed):
            grids = resized(grids, self._placed, masks)
            unknown = [None if mask.all() else ~mask for mask in masks]
        return Gaps(self._origins, grids[0], unknown, needed, grids[1:])

    def _pooled(self, found: ByPlace) -> ByPlace:
        return found | {target: found[index] for index, target in self._pairs(found).items()}

    def _space_axes(self, place: int) -> list[int]:
        return self._placed[place].grid_axes

    def _scale(self, place: int, mean: Tensor, deviation: Tensor, is_wide: bool) -> Scale:
        return Scale.of(mean, deviation, self._dtype, is_wide)


def _for_residual(change: Moments, field: Moments) -> Moments:
    """Return a change's moments, with a deviation that a model can use where the change is steady.

    A model gives the whole change, and not its difference from the mean. So a steady change is
    measured in its own size, and a field at rest in a small share of the field's deviation.
    """
    degrees = np.maximum(change.weight - 1, 1)
    is_steady = np.sqrt(change.squares / degrees) <= CONSTANT_SHARE * np.abs(change.mean)
    at_rest = CONSTANT_SHARE * field.deviation() * field.varies()
    size = np.where(change.mean != 0, change.mean, at_rest)
    squares = np.where(is_steady, degrees * np.square(size), change.squares)
    return Moments(change.weight, change.mean, squares)

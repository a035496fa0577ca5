"""The means and deviations of the training data, and the scales that they give."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.moments import Moments
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.schema import Schema, place_of
from hpctrain.loaders.weights import spread
from hpctrain.models.field_layout import FieldLayout
from hpctrain.models.scaled import Scale, ScaledModel, dwarfs, exceeds_float32
from hpctrain.settings.definitions import Settings
from hpctrain.train.passes import one_pass

Weighted = Sequence[tuple[Tensor, Tensor | None]]  # some fields of a batch, with their weights

# Deviations and errors are sums of squares, which float64 holds for sizes up to about 1e154.
_LARGEST_SIZE = 1e140
# What stands in for the deviation of a target that never varies, as a share of its size.
CONSTANT_SHARE = 1e-6
_HARMLESS_ROUNDING = 1e-3  # in deviations


class Statistics(NamedTuple):
    """What a pass over the data finds of one input or target."""

    moments: Moments
    has_more_digits: bool  # whether its type has more digits than float32
    has_gaps: bool

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None, pooled: Sequence[int]) -> "Statistics":
        """Measure each element of a row by itself, except along the `pooled` axes of a batch."""
        shape = [1 if axis in pooled else side for axis, side in enumerate(values.shape)][1:]

        def as_rows(tensor: Tensor) -> np.ndarray:
            leading = tuple(range(1, len(pooled) + 1))
            return tensor.movedim(tuple(pooled), leading).reshape(-1, *shape).numpy()

        counted = None if weights is None else as_rows(spread(weights, values.shape) > 0)
        has_more_digits = values.dtype in (torch.float64, torch.int32, torch.int64)
        moments = Moments.of(as_rows(values.double()), counted)
        return cls(moments, has_more_digits, bool(values.isnan().any()))

    def joined(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.moments + other.moments, self.has_more_digits, self.has_gaps or other.has_gaps
        )

    def pooled(self, *axes: int) -> "Statistics":
        return self._replace(moments=self.moments.pooled(axes))


ByPlace = dict[int, Statistics]  # A place counts through the inputs, and then the targets.


class ScaleFinder:
    """Measures a data set, and gives each element of a row its own scale. Collective.

    Subclasses override the steps of `scales` where some elements or fields must share a scale.

    Args:
        loader: Gives the rows as one call of the model takes and gives them.
        schema: The description of those rows, which all ranks share.
    """

    def __init__(self, settings: Settings, loader: Loader, group: Group, schema: Schema) -> None:
        exact = replace(loader.batching.conversion, exact_inputs=EVERY, exact_targets=EVERY)
        self._settings, self._group, self._schema = settings, group, schema
        self._loader, self._dtype = loader.converting(exact), exact.dtype
        self._first_target = len(schema.inputs)
        self._shapes = [field.entry_shape for field in schema.fields]

    def measure(self, wanted: Sequence[bool]) -> ByPlace:
        """Return the statistics of the places that are wanted, from one pass over the data."""
        found = self._measure_places([place for place, is_wanted in enumerate(wanted) if is_wanted])
        self._refuse_extremes(found)
        return found

    def scales(self, found: ByPlace) -> tuple[list[Scale | None], list[Scale | None]]:
        """Return the scales of the inputs and of the targets, with None for any not in `found`."""
        unshaped = self._unshaped(found)
        found = self._pooled(found)
        spreads = self._spreads(found)
        deviations = self._deviations(found, spreads)
        wide = {
            place
            for place, one in found.items()
            if _is_wide(one, deviations[place], torch.tensor(spreads[place].varies()))
        }
        wide = self._with_dependents(wide, found)
        scales: list[Scale | None] = [None] * len(self._shapes)
        for place, one in found.items():
            mean = torch.tensor(one.moments.mean)
            scale = scales[place] = self._scale(place, mean, deviations[place], place in wide)
            scale.unshaped = unshaped.get(place)
        return scales[: self._first_target], scales[self._first_target :]

    def completed(self, layout: FieldLayout | None, found: ByPlace) -> FieldLayout | None:
        """Return the model's layout with whatever it needs of the statistics."""
        return layout

    def adapt_gaps(self, scaled: ScaledModel) -> None:
        """Tell a trained model which of its places new data shapes. Means and deviations stay."""
        masked = {
            place: scale
            for place, scale in enumerate(scaled.target_scales, self._first_target)
            if scale and scale.unshaped is not None
        }
        found = self._measure_places(list(masked))
        for place, scale in masked.items():
            assert scale.unshaped is not None
            left = scale.unshaped & _has_no_weight(found[place]).to(scale.unshaped.device)
            scale.unshaped = left if left.any() else None

    def _unshaped(self, found: ByPlace) -> dict[int, Tensor]:
        """Return a mask for each target with places that are missing in all rows."""
        if not self._settings.nan_as_missing or self._settings.objective:
            return {}
        masks = {p: _has_no_weight(one) for p, one in found.items() if p >= self._first_target}
        return {place: mask for place, mask in masks.items() if mask.any()}

    def _measure_places(self, places: list[int]) -> ByPlace:
        def fields_of(batch: MicroBatch) -> Weighted:
            fields = self._fields(batch, places)
            if [values.shape[1:] for values, _ in fields] != [self._shapes[p] for p in places]:
                raise InputError("standardize needs rows of one shape. Set it to false.")
            return fields

        measured = self._scan(self._loader, fields_of, [[] for _ in places])
        return dict(zip(places, measured, strict=False))

    def _pooled(self, found: ByPlace) -> ByPlace:
        """Merge the statistics of the elements that share a scale."""
        pooled = dict(found)
        for place, one in found.items():
            if self._is_static_map(place, one):
                pooled[place] = one.pooled(*range(np.ndim(one.moments.squares)))
        return pooled

    def _is_static_map(self, place: int, found: Statistics) -> bool:
        """Whether an input never changes, so that a scale for each element would make it zeros."""
        if place >= self._first_target:
            return False
        is_flat = found.moments.squares == 0
        names = self._settings.inputs
        if place < len(names) and names[place] in self._settings.constants:
            if is_flat.ndim == 1:
                return bool(is_flat.all())
            return is_flat.ndim > 1 and bool(is_flat.any())
        return is_flat.ndim > 1 and bool(is_flat.all())

    def _spreads(self, found: ByPlace) -> dict[int, Moments]:
        """Return the moments from which the deviations are taken."""
        return {place: one.moments for place, one in found.items()}

    def _deviations(self, found: ByPlace, spreads: dict[int, Moments]) -> dict[int, Tensor]:
        return {
            place: torch.tensor(self._deviation(place, one.moments.mean, spreads))
            for place, one in found.items()
        }

    def _with_dependents(self, wide: set[int], found: ByPlace) -> set[int]:
        """Add the places that need a wide scale because their values come from one in `wide`."""
        return wide

    def _scale(self, place: int, mean: Tensor, deviation: Tensor, is_wide: bool) -> Scale:
        """Give the scale the whole shape of a row, which later says what the model takes."""
        shape = self._shapes[place]
        mean, deviation = mean.expand(shape).clone(), deviation.expand(shape).clone()
        return Scale.of(mean, deviation, self._dtype, is_wide)

    def _deviation(self, place: int, mean: np.ndarray, spreads: dict[int, Moments]) -> np.ndarray:
        """Return the deviation of each element, with a stand-in for those that never vary.

        A model's noise on a target is in proportion to the stand-in, so that is no larger than
        the neighbours' deviations. Its response to an input that it never saw vary is arbitrary, so
        there the stand-in is large.
        """
        own, size = spreads[place], np.abs(mean)
        if place < self._first_target:
            return np.where(own.varies(), own.deviation(), np.maximum(size, 1))
        targets = [one for other, one in spreads.items() if other >= self._first_target]
        if smallest := _smallest_deviation([own]) or _smallest_deviation(targets):
            stand_in = np.minimum(np.where(size > 0, size, 1), min(smallest, 1))
        elif self._settings.objective or self._loader.batching.transform or own.weight.max() <= 1:
            stand_in = np.ones_like(size)  # The stored targets do not show what is to be learned.
        else:
            stand_in = CONSTANT_SHARE * np.where(size > 0, size, 1)
        return np.where(own.varies(), own.deviation(), stand_in)

    @staticmethod
    def _fields(batch: MicroBatch, places: Sequence[int]) -> Weighted:
        values = (*batch.inputs, *batch.targets)
        weights = (None,) * len(batch.inputs) + batch.weights
        return [(values[place], weights[place]) for place in places]

    def _scan(
        self,
        loader: Loader,
        members: Callable[[MicroBatch], Weighted],
        pooled: Sequence[Sequence[int]],
    ) -> list[Statistics]:
        """Measure what `members` picks from each batch, pooled along each one's axes."""

        def of_batch(batch: MicroBatch) -> list[Statistics]:
            return [
                Statistics.of(*pair, axes)
                for pair, axes in zip(members(batch), pooled, strict=True)
            ]

        with np.errstate(over="ignore", invalid="ignore"):  # `_refuse_extremes` says it better
            return one_pass(loader, self._group, self._schema, of_batch, Statistics.joined)

    def _refuse_extremes(self, found: ByPlace) -> None:
        """Refuse fields whose size no scaling can make up for."""
        for place, (moments, *_) in found.items():
            is_target = place >= self._first_target
            name = place_of("input", place)
            if is_target:
                name = place_of("target", place - self._first_target)
            sizes = np.abs(moments.mean) + np.sqrt(moments.squares / np.maximum(moments.weight, 1))
            if not (size := sizes.max(initial=0)):
                continue
            if not 1 / _LARGEST_SIZE < size < _LARGEST_SIZE:
                raise InputError(
                    f"The values of {name} are too large or too small for float64 to hold their "
                    "squares. Store them in other units, or as logarithms."
                )
            is_narrow = self._settings.objective and self._dtype != torch.float64
            if is_target and is_narrow and exceeds_float32(*torch.tensor([size, size])):
                raise InputError(
                    f"The values of {name} are near {size:.0e}. An objective works in original "
                    "units, where float32 cannot hold their gradients. Store them in other units, "
                    "or set dtype to float64."
                )


def _has_no_weight(found: Statistics) -> Tensor:
    return torch.tensor(found.moments.weight) == 0


def _is_wide(found: Statistics, deviation: Tensor, varies: Tensor) -> bool:
    """Whether float32 lacks the range for these values, or digits that matter."""
    mean = torch.tensor(found.moments.mean)
    if exceeds_float32(mean, deviation):
        return True
    # Of an element that never varies, only the digits of its one value can be lost.
    is_at_risk = varies | ((mean - mean.float()).abs() > _HARMLESS_ROUNDING * deviation)
    return found.has_more_digits and dwarfs(mean.where(is_at_risk, 0), deviation)


def _smallest_deviation(fields: Sequence[Moments]) -> float | None:
    """Return the smallest deviation among the elements that vary, or None if none does."""
    found = [one.deviation()[one.varies()].min() for one in fields if one.varies().any()]
    return min(found, default=None)

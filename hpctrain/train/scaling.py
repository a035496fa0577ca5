"""The means and deviations of the training data, and the scales that they give."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.moments import Moments
from hpctrain.builders.data_scan import one_pass
from hpctrain.data.forecasting import each_step
from hpctrain.distributed.group import Group
from hpctrain.grids.layout import Layout
from hpctrain.grids.stepping import Stepping
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.schema import place_of
from hpctrain.loaders.shards import ShardLoader
from hpctrain.loaders.weights import spread
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.scaled import Scale, dwarfs, exceeds_float32
from hpctrain.settings.definitions import Settings

_Weighted = Sequence[tuple[Tensor, Tensor | None]]

# Deviations and errors are sums of squares, which float64 holds for sizes up to about 1e154.
_LARGEST_SIZE = 1e140
# What stands in for the deviation of a target that never varies, as a share of its size.
_CONSTANT_SHARE = 1e-6
_HARMLESS_ROUNDING = 1e-3  # in deviations


class Statistics(NamedTuple):
    """Of one input or target."""

    moments: Moments
    has_more_digits: bool  # than float32
    has_gaps: bool

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None, pooled: Sequence[int]) -> "Statistics":
        """For each element of a row, but once along the `pooled` axes of a batch."""
        shape = [1 if axis in pooled else side for axis, side in enumerate(values.shape)][1:]

        def as_rows(tensor: Tensor) -> np.ndarray:
            leading = tuple(range(1, len(pooled) + 1))
            return tensor.cpu().movedim(tuple(pooled), leading).reshape(-1, *shape).numpy()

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


class Scaling:
    """Measures one data set. `loader` has the steps of one application. Collective."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout | None,
        loader: Loader,
        group: Group,
        row: MicroBatch,
    ) -> None:
        exact = replace(loader.batching.conversion, exact_inputs=EVERY, exact_targets=EVERY)
        self._settings, self._group, self._row = settings, group, row
        self._loader, self._dtype = loader.converting(exact), exact.dtype
        self._placed = [*layout.inputs, *layout.targets] if layout else []
        self._first_target, self._fed = len(row.inputs), Stepping.of(settings).fed
        self._members = (*row.inputs, *row.targets)

    def statistics(self, wanted: Sequence[bool]) -> dict[int, Statistics]:
        """By the place among inputs and targets. On a grid, they are those of one step."""
        places, loader = (
            [place for place, is_wanted in enumerate(wanted) if is_wanted],
            self._loader,
        )
        pooled = (
            [[] for _ in places]
            if not self._placed
            else [self._placed[p].grid_axes for p in places]
        )
        if isinstance(loader, ShardLoader) and any(one.steps for one in self._placed):
            loader = self._each_step(loader)
            pooled = [self._placed[place]._replace(steps=0).grid_axes for place in places]

        def members(batch: MicroBatch) -> _Weighted:
            values = (*batch.inputs, *batch.targets)
            weights = (None,) * len(batch.inputs) + batch.weights
            if not self._placed and any(
                values[p].shape[1:] != self._members[p].shape[1:] for p in places
            ):
                raise InputError("standardize needs rows of one shape. Set it to false.")
            return [(values[place], weights[place]) for place in places]

        found = dict(zip(places, self._measured(loader, members, pooled), strict=False))
        self._refuse_gaps(found)
        self._refuse_extremes(found)
        return found

    def scales(self, found: dict[int, Statistics]) -> tuple[list[Scale | None], list[Scale | None]]:
        """Those of the inputs and of the targets, with None for any that is not in `found`."""
        found = {place: self._keeping_maps(place, one) for place, one in found.items()}
        pairs = {
            n: self._first_target + t
            for n, t in self._fed.items()
            if {n, self._first_target + t} <= found.keys()
        }
        for index, target in pairs.items():
            both = (
                found[index]
                if self._placed
                else found[index].pooled(0).joined(found[target].pooled(0))
            )
            found[index] = found[target] = both
        spreads = {place: one.moments for place, one in found.items()}
        if self._settings.residual and pairs:
            for target, change in zip(pairs.values(), self._changes(pairs), strict=True):
                spreads[target] = _for_residual(change, spreads[target])
        means = {place: torch.tensor(one.moments.mean) for place, one in found.items()}
        deviations = {
            place: torch.tensor(self._deviation(place, one.moments.mean, spreads))
            for place, one in found.items()
        }
        for index, target in pairs.items():  # What is fed back brings its target's noise along.
            enough = torch.maximum(deviations[index], deviations[target])
            deviations[index] = deviations[index].where(
                torch.tensor(spreads[index].varies()), enough
            )
        wide = {
            place
            for place, one in found.items()
            if _is_wide(one, deviations[place], torch.tensor(spreads[place].varies()))
        }
        wide |= {index for index, target in pairs.items() if target in wide}
        scales = [
            self._scale(place, means[place], deviations[place], place in wide)
            if place in found
            else None
            for place in range(len(self._members))
        ]
        return scales[: self._first_target], scales[self._first_target :]

    def _scale(self, place: int, mean: Tensor, deviation: Tensor, is_wide: bool) -> Scale:
        if not self._placed:  # Its shape then says which rows the model takes.
            shape = self._members[place].shape[1:]
            mean, deviation = mean.expand(shape).clone(), deviation.expand(shape).clone()
        return Scale.of(mean, deviation, self._dtype, is_wide)

    def _deviation(self, place: int, mean: np.ndarray, spreads: dict[int, Moments]) -> np.ndarray:
        """The deviation of each element, with a stand-in for those that never vary.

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
            stand_in = _CONSTANT_SHARE * np.where(size > 0, size, 1)
        return np.where(own.varies(), own.deviation(), stand_in)

    def _keeping_maps(self, place: int, found: Statistics) -> Statistics:
        """A scale for each element would turn a map that never changes into zeros."""
        names, is_flat = (
            self._settings.inputs[place : min(place + 1, self._first_target)],
            found.moments.squares == 0,
        )
        is_constant = bool(set(names) & set(self._settings.constants))
        if self._placed or place >= self._first_target or place in self._fed:
            return found
        is_map = is_flat.ndim > 1 and (is_flat.all() or (is_constant and is_flat.any()))
        if is_map or (is_constant and is_flat.ndim and is_flat.all()):
            return found.pooled(*range(is_flat.ndim))
        return found

    def _changes(self, pairs: dict[int, int]) -> list[Moments]:
        def changes(batch: MicroBatch) -> _Weighted:
            targets = [target - self._first_target for target in pairs.values()]
            return [
                (batch.targets[t].double() - batch.inputs[n][:, -1:].double(), batch.weights[t])
                for n, t in zip(pairs, targets, strict=True)
            ]

        pooled = [[1, *(self._placed[t].grid_axes if self._placed else ())] for t in pairs.values()]
        found = (one.moments for one in self._measured(self._loader, changes, pooled))
        return [Moments(one.weight[0], one.mean[0], one.squares[0]) for one in found]

    def _measured(
        self,
        loader: Loader,
        members: Callable[[MicroBatch], _Weighted],
        pooled: Sequence[Sequence[int]],
    ) -> list[Statistics]:
        def of_batch(batch: MicroBatch) -> list[Statistics]:
            return [
                Statistics.of(*pair, axes)
                for pair, axes in zip(members(batch), pooled, strict=True)
            ]

        with np.errstate(over="ignore", invalid="ignore"):  # `_refuse_extremes` says it better
            return one_pass(loader, self._group, self._row, of_batch, Statistics.joined)

    def _each_step(self, loader: ShardLoader) -> Loader:
        """Every step counts once, however many windows use it."""
        axes = {
            index: (0, *(axis and axis - (of_target[1] is not None) for axis in of_target[2:]))
            for index, of_target in loader.batching.weight_axes.items()
        }
        data = loader.data.subset(0, loader.rows)
        return ShardLoader(each_step(data), replace(loader.batching, weight_axes=axes))

    def _refuse_extremes(self, found: dict[int, Statistics]) -> None:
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

    def _refuse_gaps(self, found: dict[int, Statistics]) -> None:
        """Of fields. In a table, they may be in rows that the model or a transform deals with."""
        settings = self._settings
        if (
            settings.objective
            or settings.on_nonfinite == "skip"
            or not (settings.window or self._placed)
        ):
            return
        names = [one.name for one in self._placed] or [*settings.inputs, *settings.targets]
        for place in (p for p, one in found.items() if one.has_gaps and p < len(names)):
            if place >= self._first_target:
                raise InputError(
                    f"The target {names[place]!r} has values that are NaN or missing. To leave "
                    "them out of the loss, set nan_as_missing."
                )
            if not self._placed and settings.model in BUILTINS:
                raise InputError(
                    f"The input {names[place]!r} has values that are NaN or missing. With "
                    "grid_axes, they are filled with its mean."
                )


def with_means(layout: Layout, found: dict[int, Statistics]) -> Layout:
    """So that it fills missing inputs."""
    inputs = list(enumerate(layout.inputs))
    means = [torch.tensor(found[place].moments.mean) for place, _ in inputs]
    with_gaps = [placement.name for place, placement in inputs if found[place].has_gaps]
    return Layout(
        layout.inputs, layout.targets, layout.bases, layout.is_pointwise, means, with_gaps
    )


def _is_wide(found: Statistics, deviation: Tensor, varies: Tensor) -> bool:
    """Whether float32 lacks the range for these values, or digits that matter."""
    mean = torch.tensor(found.moments.mean)
    if exceeds_float32(mean, deviation):
        return True
    # Of an element that never varies, only the digits of its one value can be lost.
    is_at_risk = varies | ((mean - mean.float()).abs() > _HARMLESS_ROUNDING * deviation)
    return found.has_more_digits and dwarfs(mean.where(is_at_risk, 0), deviation)


def _for_residual(change: Moments, field: Moments) -> Moments:
    """The moments of a change, with a deviation that a model can use where the change is steady.

    A model gives the whole change, and not its difference from the mean. So a steady change counts
    in its own size, and a field that stays as it is in a small share of the field's deviation.
    """
    degrees = np.maximum(change.weight - 1, 1)
    is_steady = np.sqrt(change.squares / degrees) <= _CONSTANT_SHARE * np.abs(change.mean)
    at_rest = _CONSTANT_SHARE * field.deviation() * field.varies()
    size = np.where(change.mean != 0, change.mean, at_rest)
    squares = np.where(is_steady, degrees * np.square(size), change.squares)
    return Moments(change.weight, change.mean, squares)


def _smallest_deviation(fields: Sequence[Moments]) -> float | None:
    """The smallest deviation among the elements that vary, or None if none does."""
    found = [one.deviation()[one.varies()].min() for one in fields if one.varies().any()]
    return min(found, default=None)

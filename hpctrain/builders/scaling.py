"""The means and deviations of the training data, and the scales that they give."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.builders.grids import stepping_of
from hpctrain.builders.survey import one_pass
from hpctrain.data.forecasting import each_step
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.shards import ShardLoader
from hpctrain.loaders.weights import spread
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.layout import Layout
from hpctrain.models.scaled import Scale, dwarfs
from hpctrain.moments import Moments
from hpctrain.settings.schema import Settings

_Weighted = Sequence[tuple[Tensor, Tensor | None]]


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
        self._first_target, self._fed = len(row.inputs), stepping_of(settings).fed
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
        deviations = {place: one.moments for place, one in found.items()}
        if self._settings.residual and pairs:
            deviations |= zip(pairs.values(), self._changes(pairs), strict=True)
        wide = {place for place, one in found.items() if _is_wide(one, deviations[place])}
        wide |= {index for index, target in pairs.items() if target in wide}
        scales = [
            self._scale(place, found[place].moments, deviations[place], place in wide)
            if place in found
            else None
            for place in range(len(self._members))
        ]
        return scales[: self._first_target], scales[self._first_target :]

    def _scale(self, place: int, of_mean: Moments, of_deviation: Moments, is_wide: bool) -> Scale:
        numbers = [torch.tensor(of_mean.mean), torch.tensor(of_deviation.deviation())]
        if not self._placed:  # Its shape then says which rows the model takes.
            numbers = [values.expand(self._members[place].shape[1:]).clone() for values in numbers]
        return Scale.of(numbers[0], numbers[1], self._dtype, is_wide)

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

        return one_pass(loader, self._group, self._row, of_batch, Statistics.joined)

    def _each_step(self, loader: ShardLoader) -> Loader:
        """Every step counts once, however many windows use it."""
        axes = {
            index: (0, *(axis and axis - (of_target[1] is not None) for axis in of_target[2:]))
            for index, of_target in loader.batching.weight_axes.items()
        }
        data = loader.data.subset(0, loader.rows)
        return ShardLoader(each_step(data), replace(loader.batching, weight_axes=axes))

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


def _is_wide(found: Statistics, of_deviation: Moments) -> bool:
    mean, deviation, squares = np.broadcast_arrays(
        found.moments.mean, of_deviation.deviation(), of_deviation.squares
    )
    varies = squares > 0
    return found.has_more_digits and dwarfs(
        torch.tensor(mean[varies]), torch.tensor(deviation[varies])
    )

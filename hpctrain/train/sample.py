"""What the report shows of a model's predictions."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from hpctrain.tasks.comparison import Comparison

MOST_COLUMNS = 6
_MOST_MAPS = 8
_MOST_MEMBERS = 3
_MOST_PIXELS = 96  # along a side


class Sample:
    """A random share of the pairs of true and predicted values, or the counts of all classes.

    Args:
        by_columns: Whether each of a few columns gets its own series. Ragged data has only one.

    Attributes:
        maps: Images of the first row of each target that has them, at its last frame. Each has
            its target's number, and in `steps` how many points lie between pixels, down and across.
            An ensemble's also has the first few `members`.
    """

    def __init__(self, kept_share: float, seed: int, by_columns: bool = True) -> None:
        self._most_columns = MOST_COLUMNS if by_columns else 0
        self.points: dict[str, list[list[float]]] = defaultdict(list)
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.maps: dict[str, dict[str, Any]] = {}
        self._kept_share, self._generator = kept_share, torch.Generator().manual_seed(seed)

    def add(self, target: int, name: str, comparison: Comparison, rows: int) -> None:
        predicted, true, weights = comparison.predicted, comparison.true, comparison.weights
        if predicted is None or not true.numel():
            return
        if comparison.images and not comparison.are_classes and name not in self.points:
            with_gaps = comparison._replace(true=true.where(weights > 0, math.nan))
            self._add_maps(target, name, with_gaps)
        if comparison.are_classes:
            known_pairs = torch.stack([true, predicted], -1)[weights > 0]
            pairs, counts = known_pairs.unique(dim=0, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusion[tuple(pair)] += count
        elif true.ndim == 2 and not comparison.images and 1 < true.shape[1] <= self._most_columns:
            for i in range(true.shape[1]):
                self._add_points(f"{name}[{i}]", true[:, i], predicted[:, i], weights[:, i], rows)
        else:
            self._add_points(name, true, predicted, weights, rows)

    def _add_points(
        self, name: str, true: Tensor, predicted: Tensor, weights: Tensor, rows: int
    ) -> None:
        draws = torch.rand(true.shape, generator=self._generator)
        kept = (weights > 0) & (draws < self._kept_share * rows / true.numel())
        self.points[name] += torch.stack([true[kept].real, predicted[kept].real], 1).tolist()

    def _add_maps(self, target: int, name: str, comparison: Comparison) -> None:
        assert comparison.images and comparison.predicted is not None
        has_frames = comparison.frame_axes > 1
        true = comparison.images(comparison.true, has_frames)
        predicted = comparison.images(comparison.predicted, has_frames)
        first = () if comparison.members is None else comparison.members.unbind(1)[:_MOST_MEMBERS]
        members = [comparison.images(member, has_frames) for member in first]
        down, across = (math.ceil(side / _MOST_PIXELS) for side in true.shape[1:])
        for number in range(min(len(true), _MOST_MAPS - len(self.maps))):
            label = f"{name}[{number}]" if len(true) > 1 else name
            self.maps[label] = {
                "target": target,
                "lead": comparison.true.shape[1] if has_frames else None,
                "steps": [down, across],
                "true": _digits(true[number, ::down, ::across]),
                "predicted": _digits(predicted[number, ::down, ::across]),
                "members": [_digits(member[number, ::down, ::across]) for member in members],
            }


def _digits(picture: Tensor) -> list[list[float]]:
    return [[float(f"{value:.7g}") for value in line] for line in picture.tolist()]

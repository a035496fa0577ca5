"""Passes of a task over a whole data set, whose results are the same on any number of ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.tally import Metrics, Scorer, Tally
from hpctrain.tasks.task import Moment, Task
from hpctrain.tasks.terms import Sums, sums_of

_MOST_SAMPLED_ROWS = 100_000
_MOST_POINTS = 1500
_MOST_COLUMNS = 6


def evaluate(
    task: Task,
    loader: Loader,
    group: Group,
    moment: Moment,
    metrics: Metrics = (),
    most: int | None = None,
    gives_up: Callable[[], object] = bool,
) -> dict[str, float] | None:
    """The loss and the metrics over the first `most` rows. None if a rank gave up. Collective."""
    scorer = Scorer(task.weighting, metrics)

    def tally_my_rows() -> Tally | None:
        tally = Tally()
        with task.evaluating():
            for rows, terms, comparisons in _results(task, loader, moment, most):
                scorer.add(tally, scorer.tally(rows, terms, comparisons))
                if gives_up():
                    return None
        return tally

    def score_all() -> dict[str, float] | None:
        total = Tally()
        for tally in tallies or ():
            if tally is None:
                return None
            scorer.add(total, tally)
        return scorer.scores(total)

    tallies = group.gather(group.run_on_all(tally_my_rows))
    return group.run_on_root(score_all)


def sample_predictions(
    task: Task, loader: Loader, group: Group, moment: Moment
) -> dict[str, object]:
    """For the report: `series` of points, or `confusion` counts. Collective, for rank 0."""
    sample = _Sample(_MOST_POINTS / max(1, min(loader.rows, _MOST_SAMPLED_ROWS)), group.rank)

    def sample_my_rows() -> None:
        with task.evaluating():
            for rows, _, comparisons in _results(task, loader, moment, _MOST_SAMPLED_ROWS):
                for name, comparison in islice(comparisons.items(), _MOST_COLUMNS):
                    sample.add(name, comparison, rows)

    group.run_on_all(sample_my_rows)
    points, confusion = sample.points, sample.confusion
    for their_points, their_confusion in (group.gather((dict(points), confusion)) or [])[1:]:
        confusion.update(their_confusion)
        for name, pairs in their_points.items():
            points[name] += pairs
    series = [
        {"name": name, "true": [p[0] for p in pairs], "predicted": [p[1] for p in pairs]}
        for name, pairs in points.items()
    ]
    return {"series": series, "confusion": [[*pair, n] for pair, n in sorted(confusion.items())]}


def _results(
    task: Task, loader: Loader, moment: Moment, most: int | None
) -> Iterator[tuple[int, dict[str, Sums], dict[str, Comparison]]]:
    """The loss is that of training. The comparisons are with the true values, never rounded."""
    conversion = loader.batching.conversion.for_model(task.forward.scaled)
    exact = loader.converting(replace(conversion, exact_targets=EVERY))
    for true in exact.sample(most, task.forward.rows_at_once()):
        batch = conversion.with_rounded_targets(true)
        result = task.run(batch, moment)
        yield batch.rows, sums_of(result.terms), task.compare(result, batch, true.targets)


class _Sample:
    """Pairs of a true and a predicted value: a random share of them, or all classes counted."""

    def __init__(self, kept_share: float, seed: int) -> None:
        self.points: dict[str, list[list[float]]] = defaultdict(list)
        self.confusion: Counter[tuple[int, int]] = Counter()
        self._kept_share, self._generator = kept_share, torch.Generator().manual_seed(seed)

    def add(self, name: str, comparison: Comparison, rows: int) -> None:
        predicted, true, weights = comparison.predicted, comparison.true, comparison.weights
        if predicted is None or not true.numel():
            return
        if comparison.are_classes:
            known_pairs = torch.stack([true, predicted], -1)[weights > 0]
            pairs, counts = known_pairs.unique(dim=0, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusion[tuple(pair)] += count
        elif true.ndim == 2 and 1 < true.shape[1] <= _MOST_COLUMNS:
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

"""Passes of a task over a whole data set, whose results are the same on any number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY
from hpctrain.loaders.randomness import seed_place
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.tally import Metrics, Scorer, Tally
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.tasks.terms import Sums, sums_of
from hpctrain.train.passes import over_all_rows
from hpctrain.train.sample import MOST_COLUMNS, Sample

_MOST_SAMPLED_ROWS = 100_000
_MOST_POINTS = 1500


def evaluate(
    task: Task,
    loader: Loader,
    group: Group,
    moment: StepIndex,
    metrics: Metrics = (),
    most: int | None = None,
    gives_up: Callable[[], object] = bool,
    seed: int | None = None,
) -> dict[str, float] | None:
    """Return the loss and metrics of the first `most` rows, or None if a rank gave up.

    Collective.
    """
    scorer = Scorer(task, metrics)

    def tally_of(number: int, stretch: Loader) -> Tally | None:
        if seed is not None:
            seed_place(seed, "validation", number)
        tally = Tally()
        with task.evaluating():
            for scored in _results(task, stretch, moment, most):
                scorer.add(tally, scorer.tally(*scored))
                if gives_up():
                    return None
        return tally

    def merged(first: Tally | None, second: Tally | None) -> Tally | None:
        if first is None or second is None:
            return None
        scorer.add(first, second)
        return first

    scores = over_all_rows(
        loader, group, tally_of, merged, lambda one: scorer.scores(one) if one else None
    )
    if seed is not None and loader.batching.slices:
        seed_place(seed, "after validation", moment.step)  # Callbacks draw next.
    return scores


def has_targets(
    task: Task, loader: Loader, group: Group, moment: StepIndex, most: int | None
) -> bool:
    """Return whether any target of the first `most` rows counts in the loss. Collective."""

    def in_my_rows() -> bool:
        with task.evaluating():
            results = _results(task, loader, moment, most)
            return sum(one.weight for _, terms, *_ in results for one in terms.values()) != 0

    return any(group.allgather(group.run_on_all(in_my_rows)))


def sample_predictions(
    task: Task, loader: Loader, group: Group, moment: StepIndex
) -> dict[str, Any]:
    """Return what the report plots: `series` of points, `confusion` counts and `maps`.

    Collective. The result is complete on rank 0.
    """
    kept_share = _MOST_POINTS / max(1, min(loader.rows, _MOST_SAMPLED_ROWS))
    sample = Sample(kept_share, group.rank, by_columns=not loader.is_ragged)

    def sample_my_rows() -> None:
        with task.evaluating():
            for rows, _, compared, predicted in _results(task, loader, moment, _MOST_SAMPLED_ROWS):
                comparisons = compared | predicted
                for target, name in enumerate(islice(comparisons, MOST_COLUMNS)):
                    sample.add(target, name, comparisons[name], rows)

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
    counts = [[*pair, count] for pair, count in sorted(confusion.items())]
    return {"series": series, "confusion": counts, "maps": sample.maps}


def _results(
    task: Task, loader: Loader, moment: StepIndex, most: int | None
) -> Iterator[tuple[int, dict[str, Sums], dict[str, Comparison], dict[str, Comparison]]]:
    """Yield each micro-batch's rows, terms and both kinds of comparisons.

    The terms use rounded targets, as training does, and the comparisons use the stored ones.
    """
    conversion = loader.batching.conversion.for_model(task.forward.scaled)
    exact = loader.converting(replace(conversion, exact_targets=EVERY))
    for true in exact.sample(most, task.rows_at_once(loader.batching.rows_per_micro_batch)):
        batch = conversion.with_rounded_targets(true)
        result = task.forward.lean_graph.call(partial(task.run, batch, moment))
        compared = task.compare(result, batch, true.targets)
        predict = partial(task.compare_predictions, result, batch, true.targets)
        yield batch.rows, sums_of(result.terms), compared, task.forward.lean_graph.call(predict)

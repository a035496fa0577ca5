"""Passes of a task over a whole data set, whose results are the same on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from hpctrain.distributed.group import Group
from hpctrain.loaders.deferred_checks import PutOff
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, STAND_IN
from hpctrain.loaders.randomness import seed_place
from hpctrain.loaders.to_host import to_host
from hpctrain.parallel.lockstep import AtWill, Lockstep, pace_for
from hpctrain.tasks.tally import Metrics, Scored, Scorer, Tally
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.tasks.terms import sums_of
from hpctrain.train.passes import over_all_rows
from hpctrain.train.sample import MOST_COLUMNS, Sample

_MOST_SAMPLED_ROWS = 100_000
_MOST_POINTS = 1500
_AT_ONCE = nullcontext()  # for checks that are not put off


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
    scorer, device, pace = Scorer(task, metrics), task.forward.device, _pace_of(task, group)
    may_repeat = device.type != "cpu" and not isinstance(pace, Lockstep)

    def tally_of(number: int, stretch: Loader, puts_off: bool = may_repeat) -> Tally | None:
        checks = _Unchecked() if puts_off else None
        if seed is not None:
            seed_place(seed, "validation", number)
        with task.evaluating(), pace.passes():
            scored = _results(task, stretch, moment, most, pace, gives_up, checks or _AT_ONCE)
            tally = scorer.tally(scored, device)
        if gives_up():
            return None
        # The batches are gone, so only another pass can tell which check failed, and why.
        return tally_of(number, stretch, puts_off=False) if checks and checks.failed else tally

    def merged(first: Tally | None, second: Tally | None) -> Tally | None:
        if first is None or second is None:
            return None
        scorer.add(first, second)
        return first

    scores = over_all_rows(
        loader,
        group,
        tally_of,
        merged,
        lambda one: scorer.scores(one) if one else None,
        partial(tally_of, 0, loader),
    )
    if seed is not None and loader.batching.slices:
        seed_place(seed, "after validation", moment.step)  # Callbacks draw next.
    return scores


def has_targets(
    task: Task, loader: Loader, group: Group, moment: StepIndex, most: int | None
) -> bool:
    """Return whether any target of the first `most` rows counts in the loss. Collective."""

    def in_my_rows() -> bool:
        with task.evaluating(), (pace := _pace_of(task, group)).passes():
            results = _results(task, loader, moment, most, pace)
            return bool(sum(term.weight for one in results for term in one.terms.values()))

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
        with task.evaluating(), (pace := _pace_of(task, group)).passes():
            results = _results(task, loader, moment, _MOST_SAMPLED_ROWS, pace)
            for rows, _, compared, predicted in results:
                comparisons = {**compared, **predicted}
                comparisons = to_host(dict(islice(comparisons.items(), MOST_COLUMNS)))
                for target, (name, comparison) in enumerate(comparisons.items()):
                    sample.add(target, name, comparison, rows)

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


class _Unchecked(PutOff):
    """Puts off the checks of many micro-batches, and keeps only whether any has failed."""

    failed: Tensor | bool = False

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.failed = self.failed | self.any_failed()


def _pace_of(task: Task, group: Group) -> AtWill:
    return pace_for(group, task.modules, task.forward.device)


def _results(
    task: Task,
    loader: Loader,
    moment: StepIndex,
    most: int | None,
    pace: AtWill,
    gives_up: Callable[[], object] = bool,
    checking: AbstractContextManager[None] = _AT_ONCE,
) -> Iterator[Scored]:
    """Yield each micro-batch's rows, terms and both kinds of comparisons.

    The terms use rounded targets, as training does, and the comparisons use the stored ones.
    """
    conversion = loader.batching.conversion.for_model(task.forward.scaled)
    exact = loader.converting(replace(conversion, exact_targets=EVERY))
    batches = exact.sample(most, task.rows_at_once(loader.batching.rows_per_micro_batch))
    for true, _ in pace.each(((batch, None) for batch in batches), gives_up):
        batch = conversion.with_rounded_targets(true)
        with checking:
            result = task.forward.lean_graph.call(partial(task.run, batch, moment))
            compared = task.compare(result, batch, true.targets)
            predict = partial(task.compare_predictions, result, batch, true.targets)
            predicted = task.forward.lean_graph.call(predict)
        if batch.place != STAND_IN:
            yield Scored(batch.rows, sums_of(result.terms), compared, predicted)

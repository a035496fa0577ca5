"""The order of a sweep's trials, each alone or in groups by their mean."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hpctrain.base.errors import listing, plural
from hpctrain.sweep.folder import Sweep
from hpctrain.sweep.origins import unequal_origins
from hpctrain.sweep.states import OVER, STATES, Standing, trial_states
from hpctrain.sweep.yardstick import unequal_yardstick

# A group is in the first of these that any of its trials is in.
_WORST_FIRST = ("failed", "running", "queued", "interrupted", "pending", "pruned", "finished")


class Average(NamedTuple):
    """The average over a group of trials. It has a mean once all of them have a final value."""

    trials: list[Standing]
    state: str
    mean: float | None = None
    deviation: float | None = None  # with n - 1
    reason: str = ""
    rank: int | None = None

    @property
    def numbers(self) -> list[int]:
        return [trial.number for trial in self.trials]


@dataclass(frozen=True)
class Ranking:
    """A sweep's trials in order: the ranked ones first, and then the others by state.

    Attributes:
        averages: The groups' averages, if `average_over` is set. A group's trials share its rank.
        objection: Why the trials do not compare, in which case none has a rank.
    """

    sweep: Sweep
    metric: str
    trials: list[Standing]
    averages: list[Average]
    objection: str | None = None

    def counts(self) -> dict[str, int]:
        """Count the trials in each state."""
        counts = Counter(trial.state for trial in self.trials)
        return {state: counts[state] for state in STATES if counts[state]}


def rank(sweep: Sweep) -> Ranking:
    """Rank the trials as they stand now, by the sweep's metric or monitor, or by a usual one."""
    trials = trial_states(sweep)
    metric = sweep.metric_among({key for trial in trials for key in trial.scores})
    sign = sweep.sign_of(metric)
    objection = unequal_yardstick(sweep, metric) or unequal_origins(
        sweep, (trial.number for trial in trials if trial.state in OVER)
    )
    for trial in trials:
        if trial.state == "finished" and metric not in trial.scores:
            trials[trial.number] = trial._replace(reason=f"It has no {metric}, and so no rank.")

    def order(group: Average) -> tuple[int, float, float]:
        epochs = group.trials[0].scores.get("epochs", 0) if group.state == "pruned" else 0
        return (
            STATES.index(group.state),
            -epochs,
            math.inf if objection or group.mean is None else sign * group.mean,
        )

    groups = sorted(
        (_average([trials[n] for n in group], metric) for group in sweep.groups), key=order
    )
    in_order = []
    for place, group in enumerate(groups, 1):
        is_ranked = group.state == "finished" and group.mean is not None and not objection
        in_order += (
            [one._replace(rank=place) for one in group.trials] if is_ranked else group.trials
        )
        if is_ranked and sweep.average_over:
            groups[place - 1] = group._replace(rank=place)
    return Ranking(sweep, metric, in_order, groups if sweep.average_over else [], objection)


def _average(trials: list[Standing], metric: str) -> Average:
    state = trials[0].state
    if len(trials) > 1:
        state = min((trial.state for trial in trials), key=_WORST_FIRST.index)
    values = [one.scores[metric] for one in trials if one.state in OVER and metric in one.scores]
    if len(values) < len(trials):
        spoiled = [
            one.number
            for one in trials
            if one.state == "failed" or (one.state in OVER and metric not in one.scores)
        ]
        reason = f"No mean, for want of {plural('trial', len(spoiled))} {listing(spoiled)}."
        return Average(trials, state, reason=reason if spoiled else "")
    if len(values) == 1:
        return Average(trials, state, values[0])
    mean = math.fsum(values) / len(values)
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
    return Average(trials, state, mean, deviation)

"""The loss and the metrics of a pass over some rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hpctrain.base.errors import InputError
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.to_host import to_host, to_host_later, wait_for
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.ensemble_scores import ENSEMBLE_METRICS
from hpctrain.tasks.metrics import Errors, Mean, Metric, is_right
from hpctrain.tasks.task import Task
from hpctrain.tasks.terms import Sums, add_sums, as_numbers, require_same_names

Metrics = Sequence[Metric[Any]]
_USUAL: Metrics = (Mean("accuracy", is_right), Errors("errors"), *ENSEMBLE_METRICS)
_MOST_BYTES_HELD = 1 << 28
Comparisons = Mapping[str, Comparison]


class Scored(NamedTuple):
    """A micro-batch's rows and terms, and what `Task.compare` and `compare_predictions` give."""

    rows: int
    terms: dict[str, Sums]
    compared: Comparisons
    predicted: Comparisons


@dataclass
class Tally:
    """The sums and metric states of some rows. It is sent between ranks, and so holds no code.

    A state becomes None once its metric has not applied to some rows, since a score of only the
    other rows would mislead.
    """

    rows: int = 0
    terms: dict[str, Sums] = field(default_factory=dict)
    states: dict[int, dict[str, Any]] = field(default_factory=dict)  # by metric, then by target


class Scorer:
    """Computes the usual metrics and the task's where they apply, and all that are `asked` for."""

    def __init__(self, task: Task, asked: Metrics = ()) -> None:
        self._weighting, self._asked = task.weighting, asked
        self._of_predictions = [*ENSEMBLE_METRICS, *task.metrics]
        self._metrics = [*_USUAL, *task.metrics, *asked]
        self._names_each_target = bool(task.metrics) or task.forward.scaled.packs_fields

    def tally(self, scored: Iterable[Scored], device: torch.device) -> Tally:
        """Add up micro-batches on their device, and bring the result to the host with one wait.

        Metrics of other code take one more wait for each `_MOST_BYTES_HELD` of their comparisons.
        """
        total, size = Tally(), 0
        held: list[tuple[Comparisons, Comparisons]] = []

        def score_held() -> None:
            wait_for(device)
            while held:
                self.add(total, Tally(states=self._states(*held.pop(0), on_host=True)))

        for rows, terms, compared, predicted in scored:
            self.add(total, Tally(rows, terms, self._states(compared, predicted, on_host=False)))
            if any(metric.needs_host for metric in self._metrics):
                held.append(to_host_later((compared, predicted)))
                size += sum(tensor.nbytes for tensor in set(tensors_in(held[-1])))
                if device.type == "cpu" or size > _MOST_BYTES_HELD:
                    score_held()
                    size = 0
        if held:
            score_held()
        if device.type != "cpu":
            total = to_host(total)
        return replace(total, terms=as_numbers(total.terms))

    def add(self, total: Tally, more: Tally) -> None:
        if total.terms and more.terms:
            require_same_names(total.terms, more.terms)
        total.rows += more.rows
        add_sums(total.terms, more.terms)
        for number, states in more.states.items():
            ours, merged = total.states.setdefault(number, {}), self._metrics[number].merged
            for name, state in states.items():
                if name not in ours or state is None:
                    ours[name] = state
                elif ours[name] is not None:
                    ours[name] = merged(ours[name], state)

    def scores(self, total: Tally) -> dict[str, float]:
        """Return `loss`, `rows` and each metric, overall and by term or target, as `rmse/NAME`."""
        losses = self._weighting.values(total.terms)
        overall = {"loss": losses.pop("loss"), "rows": total.rows}
        applying = {
            number: kept
            for number, states in total.states.items()
            if (kept := {name: state for name, state in states.items() if state is not None})
        }
        names = {name for states in applying.values() for name in states}
        apart: dict[str, float] = {}
        for number, states in sorted(applying.items()):
            metric = self._metrics[number]
            overall |= metric.values(list(states.values()))
            for name, state in states.items():
                if len(names) > 1 or name in total.terms or self._names_each_target:
                    apart |= {f"{k}/{name}": v for k, v in metric.values_of_one(state).items()}
        return overall | losses | apart

    def _states(
        self, compared: Comparisons, predicted: Comparisons, *, on_host: bool
    ) -> dict[int, dict[str, Any]]:
        """Return a micro-batch's states for the metrics that need the host, or for the others."""
        found, compared = {}, compared or predicted
        for number, metric in enumerate(self._metrics):
            if metric.needs_host != on_host:
                continue
            scored = predicted if predicted and metric in self._of_predictions else compared
            states = found[number] = {name: metric.of(one) for name, one in scored.items()}
            if metric in self._asked and all(state is None for state in states.values()):
                reason = _why_not_applicable(metric, compared)
                raise InputError(f"The metric {metric.name} does not apply: {reason}.")
        return found


def _why_not_applicable(metric: Metric[Any], compared: Comparisons) -> str:
    if not compared:
        return "it needs one output for each target, or an objective with a Compare term"
    if any(comparison.are_classes for comparison in compared.values()):
        return "it is for values, and the loss is for classes. Use roc_auc or pr_auc"
    if any(comparison.predicted is None for comparison in compared.values()):
        return "the output has another shape than the target. Use a function of your own"
    if metric.name == "vrmse":
        return "it needs several values in each row of a target. Use nrmse or r2"
    return "it is for labels of 0 and 1, or for the loss cross_entropy"

"""Gives each term of the loss the factor with which the ranks' gradients add up rightly.

With one term, the ranks add up their sums and divide once afterwards. With several, each has its
own divisor, which the backward pass must already know. So the ranks meet before it, and add up the
terms' weights.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, near_choices
from hpctrain.tasks.task import Task, TaskResult
from hpctrain.tasks.terms import WHOLE, Sums, Term, add_sums, require_same_names

_MEAN_OF_MEANS = """\
The loss returns one number for targets of different lengths, such as energies and forces. Each \
rank's mean then counts wrongly. Set objective in place of loss, which gives each term its own mean:
    def objective(model, batch):
        inputs, (energies, forces) = batch
        predicted = model(*inputs)
        return {"energy": Compare(predicted[0], energies), "forces": Compare(predicted[1], forces)}\
"""


class _Form(NamedTuple):
    """What all micro-batches must agree in."""

    names: tuple[str, ...]
    proportions: tuple[float, ...] = ()


class Balance:
    """In a step that `needs_meeting`, each rank calls `meet` or `abandon` once, after `start`.

    `is_split` says whether a global batch goes through the model in several parts.
    """

    def __init__(self, group: Group, task: Task, is_split: bool) -> None:
        self._group, self._weighting, self._is_split = group, task.weighting, is_split
        self._form = _Form((WHOLE,)) if task.has_plain_loss else None
        self._is_plain = self._is_agreed = task.has_plain_loss
        self.needs_meeting = not task.has_plain_loss
        self._has_met = False
        self._sums: dict[str, Sums] = {}
        self._shares: dict[str, float] = {}

    @property
    def names(self) -> Sequence[str]:
        """Of the terms, once a step has shown them."""
        return self._form.names if self._form else ()

    def start(self) -> None:
        self._has_met = False

    def check(self, result: TaskResult) -> None:
        """Refuse terms that differ from those before."""
        if self._is_plain:
            return
        form = _Form(tuple(result.terms), result.proportions if self._is_split else ())
        if form != self._form:
            self._admit(form)

    def meet(self, mine: Sequence[Mapping[str, Sums]]) -> None:
        """Add up the terms of all ranks' micro-batches. Collective."""
        self._has_met = True
        if not self._is_agreed:
            self._agree()
        if len(names := self.names) < 2:
            return
        local = dict.fromkeys(names, Sums())
        for sums in mine:
            add_sums(local, sums)
        numbers = self._group.sum([number for sums in local.values() for number in sums])
        self._sums = dict(zip(names, map(Sums, numbers[::2], numbers[1::2]), strict=True))
        counted = {n: s.weight for n, s in self._sums.items() if s.weight and self._factor(n)}
        # Scaled to the smallest count, float16's gradients are as large as with that term alone.
        smallest = min(counted.values(), default=0.0)
        is_mean = self._weighting.is_mean
        self._shares = {name: smallest / count if is_mean else 1 for name, count in counted.items()}

    def abandon(self) -> None:
        """For a rank that has failed, which the others may still be waiting for."""
        if self.needs_meeting and not self._has_met:
            with suppress(InputError):  # the others raise it too
                self.meet([])

    def combined(self, terms: Mapping[str, Term]) -> Term:
        """A term whose total over its weight, both summed over all micro-batches, is the loss."""
        if self._is_plain:
            return terms[WHOLE]
        if len(terms) == 1:
            ((name, term),) = terms.items()
            factor = self._factor(name)
            return term if factor == 1 else Term(factor * term.total, term.weight)
        total, weight = None, 0.0
        for name, share in self._shares.items():
            factor, term = self._factor(name) * share, terms[name]
            part = term.total if factor == 1 else factor * term.total
            total = part if total is None else total + part
            weight += share * term.weight / len(self._shares)
        return Term(torch.zeros(()) if total is None else total, weight)

    def terms(self, loss: float, weight: float) -> dict[str, Sums]:
        """Those of the step's global batch, from the sums of its combined terms."""
        if self._is_plain:
            return {WHOLE: Sums(loss, weight)}
        if len(names := self.names) == 1:
            return {names[0]: Sums(loss / self._factor(names[0]), weight)}
        return self._sums

    def not_finite(self) -> list[str]:
        """The terms that have spoiled the step's loss, if there are several."""
        return [name for name in self._shares if not math.isfinite(self._sums[name].total)]

    def _factor(self, name: str) -> float:
        return self._weighting.factor(name)

    def _agree(self) -> None:
        forms = [form for form in self._group.allgather(self._form) if form]
        self._form = None
        for form in forms:
            self._admit(form)
        self._is_agreed = bool(forms)
        self.needs_meeting = len(self.names) != 1

    def _admit(self, form: _Form) -> None:
        if self._form is None:
            self._require_factors(form.names)
            self._form = form
        require_same_names(self._form.names, form.names)
        if form.proportions != self._form.proportions:
            raise InputError(_MEAN_OF_MEANS)

    def _require_factors(self, names: Sequence[str]) -> None:
        for name in self._weighting.factors:
            if name not in names:
                hint = near_choices(name, filter(None, names)) or "Return the terms in a dict."
                raise InputError(f"loss_weights names {name!r}, which is no term. {hint}")
        if not any(map(self._factor, names)):
            raise InputError("loss_weights gives every term 0, which leaves nothing to train for.")


def require_as_counted(terms: Mapping[str, Term], counted: Mapping[str, Sums]) -> None:
    for name, term in terms.items():
        if not math.isclose(term.weight, counted[name].weight, rel_tol=1e-6):
            raise InputError(
                f"With step_freq, the objective runs twice on each micro-batch, first to count. "
                f"Its term {name} had a weight of {counted[name].weight:g} and then "
                f"{term.weight:g}. Draw random numbers from the global generators of torch, "
                "numpy or random."
            )

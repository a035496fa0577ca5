"""Gives each term of the loss the factor with which the ranks' gradients add up rightly.

With one term, the ranks add up their sums and divide once afterwards. With several, each has its
own divisor, which the backward pass must already know. So the ranks meet before it, and add up the
terms' weights.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, near_choices
from hpctrain.distributed.backends import Backend
from hpctrain.loaders.deferred_checks import refuse_if
from hpctrain.loaders.to_host import to_host
from hpctrain.parallel.parallel import Number
from hpctrain.tasks.task import Task, TaskResult
from hpctrain.tasks.terms import WHOLE, Sums, Term, Weighting, pooled, require_same_names

_MEAN_OF_MEANS = """\
The loss returns one number for targets of different lengths, such as energies and forces. Each \
rank's mean then counts wrongly. Set objective in place of loss, which gives each term its own mean:
    def objective(model, batch):
        inputs, (energies, forces) = batch
        predicted = model(*inputs)
        return {"energy": Compare(predicted[0], energies), "forces": Compare(predicted[1], forces)}\
"""


class _Form(NamedTuple):
    """The terms' names and the targets' proportions, in which all micro-batches must agree."""

    names: tuple[str, ...]
    proportions: tuple[float, ...] = ()


class TermWeights:
    """Combines the terms of a loss into one, with weights from the whole global batch.

    In a step that `needs_meeting`, each rank calls `start`, and then `meet` or `abandon` once.
    `is_split` says whether a global batch goes through the model in several parts, and
    `is_exact` whether the sums must have the same bits on any ranks.
    """

    def __init__(self, backend: Backend, task: Task, is_split: bool, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._backend, self._group, self._device = backend, backend.group, task.forward.device
        self._weighting, self._is_split = task.weighting, is_split
        self._form = _Form((WHOLE,)) if task.has_plain_loss else None
        self._is_plain = self._is_agreed = task.has_plain_loss
        self.needs_meeting = not task.has_plain_loss
        self._has_met = False
        self._several: _SeveralTerms | None = None

    @property
    def names(self) -> Sequence[str]:
        """The names of the terms, once a step has shown them."""
        return self._form.names if self._form else ()

    def start(self) -> None:
        self._has_met = False

    def check(self, result: TaskResult) -> None:
        """Refuse terms that differ from those of earlier micro-batches."""
        if self._is_plain:
            return
        form = _Form(tuple(result.terms), result.proportions if self._is_split else ())
        if form != self._form:
            self._admit(form)

    @property
    def unread(self) -> Tensor | None:
        """The terms' sums, still on the device. The step reads them and passes them to `terms`."""
        return self._several.sums.view(-1) if self._several else None

    def meet(self, mine: Sequence[Mapping[str, Term]]) -> None:
        """Add up the terms of all ranks' micro-batches. Collective."""
        self._has_met = True
        if not self._is_agreed:
            self._agree()
        if self._several:
            self._several.add_up(mine, self._is_exact)

    def abandon(self) -> None:
        """Join the meeting with no terms after a failure, since the other ranks wait for it."""
        if self.needs_meeting and not self._has_met:
            with suppress(InputError):  # the others raise it too
                self.meet([])

    def combined(self, terms: Mapping[str, Term]) -> Term:
        """Return one term. Summed over all micro-batches, its total over its weight is the loss."""
        if self._is_plain:
            return terms[WHOLE]
        if len(terms) == 1:
            ((name, term),) = terms.items()
            factor = self._factor(name)
            return term if factor == 1 else Term(factor * term.total, term.weight)
        assert self._several
        return self._several.combined(terms)

    def terms(self, loss: float, weight: float, read: Sequence[float]) -> dict[str, Sums]:
        """Return each term's sums over the global batch. `read` has the values of `unread`."""
        if self._is_plain:
            return {WHOLE: Sums(loss, weight)}
        if len(names := self.names) == 1:
            return {names[0]: Sums(loss / self._factor(names[0]), weight)}
        return dict(zip(names, map(Sums, read[::2], read[1::2]), strict=True))

    def not_finite(self, terms: Mapping[str, Sums]) -> list[str]:
        """Return the names of the trained terms that are not finite, if the loss has several."""
        counted = [name for name in terms if self._several and self._factor(name)]
        return [name for name in counted if not math.isfinite(terms[name].total)]

    def _factor(self, name: str) -> float:
        return self._weighting.factor(name)

    def _agree(self) -> None:
        forms = [form for form in self._group.allgather(self._form) if form]
        self._form = None
        for form in forms:
            self._admit(form)
        self._is_agreed = bool(forms)
        self.needs_meeting = len(self.names) != 1
        if len(self.names) > 1:
            self._several = _SeveralTerms(self.names, self._weighting, self._backend, self._device)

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


class _SeveralTerms:
    """The global sums and weights of several terms, and their factors, all on the device."""

    def __init__(
        self, names: Sequence[str], weighting: Weighting, backend: Backend, device: torch.device
    ) -> None:
        self._names, self._is_mean, self._group = names, weighting.is_mean, backend.group
        self._trained = [name for name in names if weighting.factor(name)]
        self._factors = torch.tensor(
            list(map(weighting.factor, self._trained)), dtype=torch.float64, device=device
        )
        self._rows = torch.tensor(list(map(names.index, self._trained)), device=device)
        self.sums = torch.zeros(len(names), 2, dtype=torch.float64, device=device)
        self._places = [tuple(row) for row in self.sums]
        self._all_reduce = backend.small_all_reduce(self.sums.view(-1))

    def add_up(self, mine: Sequence[Mapping[str, Term]], exactly: bool) -> None:
        if exactly:
            numbers: list[list[Number]]
            numbers = [[terms[name].total.detach() for terms in mine] for name in self._names]
            numbers += [[terms[name].weight for terms in mine] for name in self._names]
            columns = [list(map(float, column)) for column in to_host(numbers)]
            sums = torch.tensor(self._group.exact_sums(columns), dtype=torch.float64)
            self.sums.copy_(sums.view(2, -1).T.contiguous(), non_blocking=True)
        else:
            self.sums.zero_()
            for terms in mine:
                for name, (total, weight) in zip(self._names, self._places, strict=True):
                    total.add_(terms[name].total.detach())
                    weight.add_(terms[name].weight)
            self._all_reduce()
        counts = self.sums[:, 1].index_select(0, self._rows)
        is_counted = counts > 0
        shares = is_counted.double()
        if self._is_mean:
            # Scaled to the smallest count, float16's gradients are as large as with that alone.
            shares = (counts.where(is_counted, math.inf).min() / counts).where(is_counted, 0)
        self._of_totals = (shares * self._factors).unbind()
        self._of_weights = (shares / is_counted.sum().clamp(min=1)).unbind()

    def combined(self, terms: Mapping[str, Term]) -> Term:
        shares = zip(self._trained, self._of_totals, self._of_weights, strict=True)
        return pooled(
            Term(terms[name].total * of_total, of_weight * terms[name].weight)
            for name, of_total, of_weight in shares
        )


def require_as_counted(terms: Mapping[str, Term], counted: Mapping[str, Term]) -> None:
    """Refuse terms whose weights differ from those that the first pass has counted."""
    for name, term in terms.items():
        first, then = counted[name].weight, term.weight
        refuse_if(
            (then - first) ** 2 > (1e-6 * first) ** 2, partial(_refuse_recount, name, first, then)
        )


def _refuse_recount(name: str, first: float | Tensor, then: float | Tensor) -> None:
    raise InputError(
        f"With step_freq or slices, the objective runs twice on each micro-batch, first to count. "
        f"Its term {name} had a weight of {first:g} and then {then:g}. Draw random numbers from "
        "the global generators of torch, numpy or random."
    )

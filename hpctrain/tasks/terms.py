"""A loss as named terms, each a sum and a weight that add up over micro-batches and ranks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hpctrain.base.errors import InputError, listing
from hpctrain.loaders.weights import spread

WHOLE = ""  # The name of a loss's only term, if it was given none.


class Term(NamedTuple):
    """The sums of weight times loss, and of weight, over some elements.

    Attributes:
        from_mean: Whether the user's code gave only a mean, so that the weight counts rows.
    """

    total: Tensor
    weight: float | Tensor
    from_mean: bool = False


class Sums(NamedTuple):
    """A term as plain numbers."""

    total: float = 0.0
    weight: float = 0.0


def weighted(losses: Tensor, weight: Tensor | None) -> Term:
    if losses.element_size() < 4:
        losses = losses.float()
    if weight is None:
        return Term(losses.sum(), losses.numel())
    weight = spread(weight, losses.shape)
    return Term((losses * weight).sum(), weight.sum().detach())


def pooled(terms: Iterable[Term]) -> Term:
    """Add terms up into one term over all their elements."""
    term, *others = terms
    for other in others:
        term = Term(term.total + other.total, term.weight + other.weight)
    return term


def sums_of(terms: Mapping[str, Term]) -> dict[str, Sums]:
    """Return the terms' numbers in float64. Those on a device stay there, for `as_numbers`."""

    def widened(number: float | Tensor) -> Any:
        if isinstance(number, Tensor) and not number.is_cpu:
            return number.detach().double()
        return number.item() if isinstance(number, Tensor) else float(number)

    return {name: Sums(widened(term.total), widened(term.weight)) for name, term in terms.items()}


def as_numbers(sums: Mapping[str, Sums]) -> dict[str, Sums]:
    return {name: Sums(*map(float, one)) for name, one in sums.items()}


def add_sums(into: dict[str, Sums], more: Mapping[str, Sums]) -> None:
    for name, (total, weight) in more.items():
        before = into.get(name) or Sums()
        into[name] = Sums(before.total + total, before.weight + weight)


def require_same_names(first: Iterable[str], then: Iterable[str]) -> None:
    if set(first) != set(then):
        raise InputError(
            f"The objective gave {_in_words(first)} for one micro-batch and {_in_words(then)} for "
            "another. Return the same names on every rank and step. A term may be empty, or have "
            "weights of 0."
        )


def _in_words(names: Iterable[str]) -> str:
    return f"the terms {listing(names)}" if any(names) else "one term without a name"


@dataclass(frozen=True)
class Weighting:
    """How terms make up the loss.

    Attributes:
        is_mean: Whether each term's sum is divided by its weight.
        factors: The terms' factors by name. The default is 1, and a term with 0 is only reported.
    """

    is_mean: bool = True
    factors: Mapping[str, float] = field(default_factory=dict)

    def factor(self, name: str) -> float:
        return self.factors.get(name, 1.0)

    def values(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        """Return `loss`, which is NaN without any element, and `loss/NAME` for each named term."""
        of_terms = {
            name: total / (weight or math.inf) if self.is_mean else total
            for name, (total, weight) in sums.items()
        }
        counted = [name for name in sums if self.factor(name)]
        loss = sum((self.factor(name) * of_terms[name] for name in counted), 0.0)
        if self.is_mean and not any(sums[name].weight for name in counted):
            loss = math.nan
        return {"loss": loss} | {f"loss/{name}": v for name, v in of_terms.items() if name != WHOLE}

"""The task of a user's objective: a function from the model and a batch to named terms."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from numbers import Real
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from hpctrain.base.errors import InputError, blaming, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.loaders.micro_batch import FieldRoles, MicroBatch, Unsplit
from hpctrain.loaders.weights import require_not_negative, spread, without_missing
from hpctrain.models.scaled import Value, Values
from hpctrain.tasks.comparison import Comparison, compared
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.original_units import InOriginalUnits, inputs_taken, noting_calls
from hpctrain.tasks.task import StepIndex, Task, TaskResult
from hpctrain.tasks.terms import WHOLE, Term, pooled, weighted

_FORMS = (
    "A term is Compare(output, target), a tensor of losses, or a pair of losses and weights, and "
    'several come in a dict, as in {"data": Compare(u, batch["u"]), "residual": r.square()}.'
)


@dataclass(frozen=True, eq=False)
class Compare:
    """A term of an objective that applies the setting `loss`, and has metrics and a parity plot.

    Args:
        output: What the model predicts, or anything that is computed from that.
        target: What it should be.
        weights: One for each row or element. Where one is 0, the target may be anything.
    """

    output: Tensor
    target: Tensor
    weights: Tensor | None = None


class BatchLayout(NamedTuple):
    """What an objective's batches hold.

    Attributes:
        with_gaps: The positions of the targets that have weights of 0 where they are not data.
        frame_axes: The number of a target's leading axes that count frames.
        grid_axes: The axes of each target that run along a grid, if there is one.
    """

    roles: FieldRoles
    with_gaps: Sequence[int]
    nan_as_missing: bool
    frame_axes: int
    is_ragged: bool = False
    grid_axes: Sequence[Sequence[int]] = ()


class Objective(Task):
    """Calls the user's `function(model, batch)`, with model and batch in original units."""

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        factors: Mapping[str, float],
        function: Callable[..., object],
        layout: BatchLayout,
    ) -> None:
        super().__init__(forward, loss, factors)
        self._function, self._layout = function, layout
        self._numbers = _numbers_taken(function)
        self._is_collated = isinstance(layout.roles, Unsplit)
        self._with_gaps = () if self._is_collated else layout.with_gaps
        is_plain = forward.scaled.is_plain and not forward.precision
        self._model = forward.scaled.model if is_plain else InOriginalUnits(forward)
        self._warns_of_entries = forward.warns
        self._first_calls: list[Values] | None = None
        if isinstance(function, nn.Module) and loss.module:
            self.criterion = nn.ModuleDict({"objective": function, "loss": loss.module})
        elif isinstance(function, nn.Module):
            self.criterion = function

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        numbers = {name: getattr(moment, name) for name in self._numbers}
        call = self._first_call if self._first_calls is None else self._function
        given = call(self._model, self._named_batch(batch), **numbers)
        named = given if isinstance(given, Mapping) else {WHOLE: given}
        if named is given and not (named and all(isinstance(n, str) and n for n in named)):
            raise InputError(f"The objective's terms need names, and have {list(named)}. {_FORMS}")
        if "loss" in named and not self.forward.scaled.has_former_scoring:
            named = self._terms_beside_loss(named)
        terms, pairs = {}, {}
        for name, value in named.items():
            try:
                if isinstance(value, Compare):
                    pair = pairs[name or "output"] = self._masked(value, batch)
                    terms[name] = pooled(self.loss.terms(pair[0], (pair[1],), (pair[2],)))
                else:
                    terms[name] = self._term_of_losses(value, batch.rows)
            except InputError:
                with blaming(f"The objective's term {name}".rstrip()):
                    raise
        outputs, targets, weights = zip(*pairs.values(), strict=True) if pairs else ((), (), ())
        return TaskResult(terms, outputs, targets, weights, list(pairs))

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """Return a comparison for each `Compare` term."""
        found = {}
        members = zip(result.names, result.output, result.targets, result.weights, strict=True)
        for name, output, target, weights in members:
            for exact in true:
                if _is_rounded_form(target, exact, weights):
                    target, _ = without_missing(exact, weights, False)
                    break
            found[name] = compared(self.loss, output, target, weights, self._layout.frame_axes)
            for exact, axes in zip(true, self._layout.grid_axes, strict=False):
                if exact.shape == target.shape:
                    found[name] = found[name]._replace(grid_axes=axes)
        return found

    def own_code(self) -> list[object]:
        return [*super().own_code(), self._function]

    def model_inputs(self, batch: MicroBatch) -> Values:
        """Return as many of the batch's inputs as the objective has passed to the model."""
        passed = max(self._first_calls or (), key=len, default=None)
        if self._is_collated:
            return passed or ()
        if passed is None:
            return inputs_taken(self.forward.scaled.model, batch.inputs)
        return batch.inputs[: len(list(takewhile(lambda one: not _is_option(one), passed)))]

    def _terms_beside_loss(self, named: Mapping[str, object]) -> dict[str, object]:
        """Keep `loss` and what `loss_weights` names. The other entries may be outputs."""
        terms = {n: v for n, v in named.items() if n == "loss" or n in self.weighting.factors}
        others = [name for name in named if name not in terms]
        for name in others:
            if _looks_like_a_term(named[name]):
                raise InputError(
                    f"The objective returns {name} beside loss, which may already include it. Name "
                    f"{name} in loss_weights, with 1 to add it or 0 to only report it."
                )
        if others and self._warns_of_entries:
            self._warns_of_entries = False
            logger.warning(
                f"The objective returns {listing(others)} beside loss, and only loss is minimized. "
                "To make another entry a term, name it in loss_weights."
            )
        return terms

    def _first_call(self, model: object, batch: Value, **numbers: int) -> object:
        module = self.forward.scaled.model
        with noting_calls(module) as calls:
            given = self._function(model, batch, **numbers)
        if not (calls or model is module or isinstance(module, ScriptModule)):
            raise InputError(
                "The objective uses parts of the model and never calls it, so standardize and "
                "precision would not apply. Call model(...), or leave those two out."
            )
        # Keep the arguments' shapes and types, but not their memory.
        self._first_calls = [tuple(map(_without_rows, inputs)) for inputs in calls]
        return given

    def _named_batch(self, batch: MicroBatch) -> Value:
        if self._is_collated:
            return batch.inputs[0]
        roles, named = self._layout.roles, _Batch()
        # One field of weights stands beside each target, where padding may have changed it.
        unpadded = [
            w for index, w in enumerate(batch.weights) if index not in self._layout.with_gaps
        ]
        weights = batch.weights if len(roles.weights) > 1 else (*unpadded, *batch.weights)
        named.update(zip(roles.weights, weights, strict=False))
        for names, members in ((roles.targets, batch.targets), (roles.inputs, batch.inputs)):
            if len(names) == len(members):
                named.update(zip(names, members, strict=True))
            elif len(names) == 1:
                named[names[0]] = members
            else:
                raise InputError(f"The data has {len(members)} arrays for {listing(names)}.")
        return named

    def _masked(self, term: Compare, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the output, the target, and weights that are 0 for padding and missing values."""
        output, target = term.output, term.target
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            kinds = f"{type(output).__name__} and {type(target).__name__}"
            raise InputError(f"Compare takes two tensors, not {kinds}.")
        if not (output.ndim and target.ndim):
            raise InputError("Compare takes tensors with an axis of rows. Leave the mean to it.")
        weights = None if term.weights is None else _weights(term.weights, output)
        for index in self._with_gaps:
            if target is batch.targets[index] and batch.weights[index] is not None:
                is_real = spread(batch.weights[index] != 0, target.shape).to(output.dtype)
                weights = is_real if weights is None else is_real * spread(weights, target.shape)
        return output, *without_missing(target, weights, self._layout.nan_as_missing)

    def _term_of_losses(self, value: object, rows: int) -> Term:
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        losses, weights = value if isinstance(value, tuple | list) and is_pair else (value, None)
        if not isinstance(losses, Tensor) or losses.is_complex():
            kind = "complex" if isinstance(losses, Tensor) else f"of type {type(losses).__name__}"
            raise InputError(f"It is {kind}. {_FORMS}")
        if not losses.is_floating_point():
            losses = losses.to(torch.get_default_dtype())
        if weights is not None:
            weights = _weights(weights, losses)
            if not losses.ndim and weights.numel() == 1:  # a mean and its count
                losses, weights = losses.reshape(1), weights.reshape(1)
            weights = spread(weights, losses.shape)
            require_not_negative(weights)
            return weighted(losses.where(weights != 0, 0), weights)
        if losses.ndim:
            return weighted(losses, None)
        if self._is_collated or self._layout.is_ragged:
            cause = "collate_fn" if self._is_collated else "concatenate"
            raise InputError(
                f"It has no axes. With {cause}, rows may differ in size, and a mean over one "
                "rank's part of them would depend on the ranks. Return the losses of its elements, "
                'as in {"forces": (predicted - true).square()}, or a pair of a mean and its count.'
            )
        return Term(losses * rows, rows, from_mean=True)


class _Batch(dict[str, Value]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"The objective asks the batch for {name!r}, which is not among inputs, targets or "
            f"weights. {near_choices(str(name), self)}"
        )


def _numbers_taken(function: Callable[..., object]) -> list[str]:
    """Return which of `epoch` and `step` the objective has parameters for."""
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    names = [name for name in StepIndex._fields if name in signature.parameters]
    try:
        signature.bind("model", "batch", **dict.fromkeys(names))
    except TypeError as misfit:
        raise InputError(
            f"The objective must take (model, batch), and may take epoch and step: {misfit}."
        ) from None
    return names


def _weights(given: object, like: Tensor) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray | Real):
        raise InputError(f"Its weights are of type {type(given).__name__}. {_FORMS}")
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    weights = torch.as_tensor(given, dtype=dtype, device=like.device)
    if weights.requires_grad:
        raise InputError(
            f"Its weights have a gradient. Detach them, or multiply them into the losses. {_FORMS}"
        )
    return weights


def _looks_like_a_term(value: object) -> bool:
    is_trained_number = isinstance(value, Tensor) and not value.ndim and value.requires_grad
    return is_trained_number or isinstance(value, Compare)


def _is_option(argument: object) -> bool:
    return isinstance(argument, Real | str | None)


def _without_rows(argument: Value) -> Value:
    if isinstance(argument, Tensor):
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    return argument if _is_option(argument) else type(argument)


def _is_rounded_form(target: Tensor, exact: Value, weights: Tensor | None) -> bool:
    """Whether a term's target is `exact` after rounding, wherever it has weight."""
    if not isinstance(exact, Tensor) or exact.shape != target.shape:
        return False
    if (exact.is_floating_point(), exact.is_complex()) != (
        target.is_floating_point(),
        target.is_complex(),
    ):
        return False
    return without_missing(exact.to(target), weights, False)[0].equal(target)

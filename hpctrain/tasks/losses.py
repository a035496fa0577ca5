"""Losses as a sum and a weight, which add up over micro-batches and ranks and are divided once."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import summed_squared_error
from hpctrain.loaders.deferred_checks import refuse_if
from hpctrain.loaders.weights import Weights, per_row, spread
from hpctrain.models.named_outputs import NamedOutputs, as_returned
from hpctrain.models.scaled import Value, Values, as_tuple, rows_of
from hpctrain.settings.user_code import find, require_call
from hpctrain.tasks.crps import fair_crps
from hpctrain.tasks.terms import Term, weighted

Kind = Literal["regression", "classes", "binary", "own"]

_NAMED: dict[str, tuple[Kind, Callable[..., Tensor]]] = {
    "mse": ("regression", functional.mse_loss),
    "mae": ("regression", functional.l1_loss),
    "huber": ("regression", functional.huber_loss),
    "crps": ("regression", functional.l1_loss),  # which it is for one member
    "cross_entropy": ("classes", functional.cross_entropy),
    "bce": ("binary", functional.binary_cross_entropy_with_logits),
}
_TORCH_KINDS: dict[Kind, dict[type, Callable[..., Tensor]]] = {
    "regression": {
        nn.MSELoss: functional.mse_loss,
        nn.L1Loss: functional.l1_loss,
        nn.HuberLoss: functional.huber_loss,
        nn.SmoothL1Loss: functional.smooth_l1_loss,
    },
    "classes": {nn.CrossEntropyLoss: functional.cross_entropy, nn.NLLLoss: functional.nll_loss},
    "binary": {
        nn.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
        nn.BCELoss: functional.binary_cross_entropy,
    },
}


class Loss:
    """A loss that gives terms.

    It is made from a name, `module:name`, a function, a module, or a factory of either.

    Attributes:
        function: Gives the loss of each element, unless a user's own function reduces them.
        is_mean: Whether the sum is divided by the weight.
        joint_rows: How many rows in a run are scored together, as the members of one forecast.
        threshold: The output above which a binary prediction is 1.
        takes_probabilities: Whether the model must end in a sigmoid or a log-softmax.
    """

    def __init__(
        self,
        given: object,
        reduction: str,
        device: torch.device,
        dtype: torch.dtype,
        members: int = 1,
    ) -> None:
        self.name = given if isinstance(given, str) else None
        self.joint_rows = members if self.name == "crps" else 1
        if isinstance(given, str) and given not in _NAMED:
            given = find("loss", given)
        given = _made(given)
        own_reduction = getattr(given, "keywords", {}).get("reduction")
        own_reduction = getattr(given, "reduction", own_reduction)
        self.is_mean = "sum" not in (reduction, own_reduction)
        self.takes_probabilities = isinstance(given, nn.BCELoss | nn.NLLLoss)
        self.threshold = 0.5 if isinstance(given, nn.BCELoss) else 0.0
        self.ignored_label: int = getattr(given, "ignore_index", -100)
        self.kind: Kind
        self.kind, self.function = _per_element(given)
        self._arguments = _arguments(self.function) if self.kind == "own" else []
        if self.kind == "own" and len(self._arguments) <= 2:
            require_call("loss", self.function, "output", "target")
        if isinstance(self.function, nn.Module):
            self.function.to(device, dtype)

    @property
    def module(self) -> nn.Module | None:
        """The loss if it is a module of the user's, which may have parameters and a state."""
        return (
            self.function if self.kind == "own" and isinstance(self.function, nn.Module) else None
        )

    @property
    def classifies(self) -> bool:
        return self.kind in ("classes", "binary")

    def terms(self, output: Value, targets: Values, weights: Weights) -> list[Term]:
        """Return a term for each target, or a single term if a user's loss gives only one."""
        if self.kind == "own":
            return self._own_terms(output, targets, weights)
        outputs = as_tuple(output)
        if isinstance(output, NamedOutputs):
            outputs = _entries_of_targets(output, len(targets))
        if len(outputs) != len(targets) or not all(map(torch.is_tensor, outputs)):
            kinds = ", ".join(type(one).__name__ for one in outputs)
            raise InputError(
                f"The model returns ({kinds}) for {len(targets)} target(s). Return one tensor "
                "for each target, or give a loss of your own."
            )
        return list(map(self._term, outputs, targets, weights))

    def _term(self, output: Tensor, target: Tensor, weight: Tensor | None) -> Term:
        if self.kind == "classes":
            return self._class_term(output, target, weight)
        require_same_shape(output, target)
        if self.joint_rows > 1:
            return self._crps_term(output - target, weight)
        if output.is_complex() or target.is_complex():
            distance = (output - target).abs()
            return weighted(self.function(distance, torch.zeros_like(distance)), weight)
        if output.dtype != target.dtype:
            wide = torch.promote_types(output.dtype, target.dtype)
            output, target = output.to(wide), target.to(wide)
        if weight is None and self.name == "mse":
            return Term(summed_squared_error(output, target), target.numel())
        return weighted(self.function(output, target), weight)

    def _crps_term(self, errors: Tensor, weight: Tensor | None) -> Term:
        """Count each score once for each of its members, as other losses count their rows."""
        count = self.joint_rows
        scores = fair_crps(errors.unflatten(0, (-1, count)))
        total, size, _ = weighted(
            scores, weight if weight is None else spread(weight, errors.shape)[::count]
        )
        return Term(total * count, size * count)

    def _class_term(self, scores: Tensor, target: Tensor, weight: Tensor | None) -> Term:
        labels = labels_for(scores, target, self.ignored_label)
        losses = self.function(scores, labels)
        if labels.is_floating_point():
            return weighted(losses, weight)
        # As in torch, a mean leaves out ignored labels and is over the class weights.
        counts = (labels != self.ignored_label).to(losses.dtype)
        if (of_class := getattr(self.function, "weight", None)) is not None:
            counts = counts * of_class[labels.where(counts > 0, 0)]
        return Term(weighted(losses, weight).total, weighted(counts, weight).total.detach())

    def _own_terms(self, output: Value, targets: Values, weights: Weights) -> list[Term]:
        outputs = as_tuple(output)
        for one, target in zip(outputs, targets, strict=False):
            if isinstance(one, Tensor) and isinstance(target, Tensor):
                require_same_shape(one, target, only_if_broadcast=True)
        if len(self._arguments) > 2:
            losses = self.function(*self._own_arguments(outputs, targets))
        else:
            losses = self.function(
                as_returned(output), targets[0] if len(targets) == 1 else targets
            )
        if isinstance(losses, Tensor) and losses.ndim == 0:
            if any(weight is not None for weight in weights):
                raise InputError(
                    "With weights or missing targets the loss must give one value per element "
                    "or row, not their mean or sum."
                )
            rows = rows_of(targets[0])
            return [Term(losses * rows if self.is_mean else losses, rows, from_mean=self.is_mean)]
        terms = as_tuple(losses)
        if not (
            len(terms) in (1, len(targets)) and all(isinstance(t, Tensor) and t.ndim for t in terms)
        ):
            raise InputError(
                f"The loss returns ({', '.join(type(term).__name__ for term in terms)}). Return "
                "one tensor, or each target's losses per element. For named terms, set objective."
            )
        return list(map(weighted, terms, weights))

    def _own_arguments(self, outputs: Values, targets: Values) -> Values:
        """Order outputs and targets for a loss that takes more than two arguments."""
        names = self._arguments
        if len(outputs) + len(targets) < len(names):
            raise InputError(
                f"The loss takes ({', '.join(names)}), and there are {len(outputs)} output(s) and "
                f"{len(targets)} target(s). Leave weights to the setting weights."
            )
        # GaussianNLLLoss, for one, takes (input, target, var).
        at = names.index("target") if len(targets) == 1 and "target" in names else len(outputs)
        return (*outputs[:at], *targets, *outputs[at:])


def _entries_of_targets(output: NamedOutputs, targets: int) -> Values:
    pairs = zip(output._fields[:targets], output, strict=False)
    if missing := [name for name, values in pairs if values is None]:
        raise InputError(
            f"The model returns {listing(output.with_rows())}, and nothing by the name of the "
            f"target {missing[0]}. Name its entries like the targets, or set objective."
        )
    return output[:targets]


def _made(given: Any) -> object:
    """Call a class or a factory, and replace one of torch's loss functions by its module."""
    function, options = getattr(given, "func", given), getattr(given, "keywords", {})
    for module, its_function in (pair for of in _TORCH_KINDS.values() for pair in of.items()):
        if function is its_function and options.keys() <= set(inspect.signature(module).parameters):
            return module(**options)
    if not isinstance(function, type):
        return given() if callable(given) and not _arguments(given) else given
    try:
        inspect.signature(given).bind()
    except TypeError as error:
        raise InputError(f"Cannot make the loss {function.__name__}: {error}.") from None
    return given()


def _per_element(given: Any) -> tuple[Kind, Callable[..., Value]]:
    """Return the kind of a loss, and a form of it that does not reduce, where there is one."""
    if isinstance(given, str):
        kind, function = _NAMED[given]
        return kind, partial(function, reduction="none")
    if not callable(given):
        raise InputError(f"loss must be a name, a function or a module, not {given!r}.")
    options = getattr(given, "keywords", {})
    if getattr(given, "reduction", options.get("reduction")) == "batchmean":
        return "own", given  # It is a mean over rows, and ours would be over elements.
    if isinstance(given, nn.Module) and type(given).__module__ == nn.MSELoss.__module__:
        given = copy.deepcopy(given)
        given.reduction = "none"
        return next((k for k, of in _TORCH_KINDS.items() if type(given) in of), "own"), given
    if getattr(getattr(given, "func", given), "__module__", None) == functional.__name__:
        return "own", partial(given, reduction="none")
    return "own", given


def _arguments(function: Callable[..., object]) -> list[str]:
    """Return the names of the arguments that a call must supply."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return ["output", "target"]
    return [n for n, p in signature.parameters.items() if p.default is p.empty and p.kind < 3]


class LabelRange(NamedTuple):
    lowest: int
    highest: int


def require_same_shape(output: Tensor, target: Tensor, only_if_broadcast: bool = False) -> None:
    """Refuse an output of another shape than its target.

    With `only_if_broadcast`, refuse it only where broadcasting would pair every row with every row.
    """
    if output.shape == target.shape:
        return
    if only_if_broadcast and (output.ndim == target.ndim or output.numel() != target.numel()):
        return
    advice = "Make the model return the target's shape."
    if target.shape[:1] == (1,) and output.shape == target.squeeze().shape:
        advice += " A rank may get one row, so give squeeze its axis."
    raise InputError(
        f"The model's output has shape {per_row(output.shape)} but the target has "
        f"{per_row(target.shape)}. {advice}"
    )


def labels_for(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Return class numbers in the shape that cross entropy takes, or else class probabilities."""
    if scores.shape == target.shape and scores.ndim > 1 and scores.shape[1] > 1:
        return target.to(scores.dtype)
    if target.ndim == scores.ndim > 1 and target.shape[1] == 1:
        target = target.squeeze(1)
    if scores.ndim < 2 or target.shape != (len(scores), *scores.shape[2:]):
        raise InputError(
            f"The model's output has shape {per_row(scores.shape)} but the labels have "
            f"{per_row(target.shape)}. Return one score per class along the second axis."
        )
    labels, classes = target.long(), scores.shape[1]
    is_wrong = ((labels < 0) | (labels >= classes)) & (labels != ignored)
    if target.is_floating_point():
        is_wrong |= ~target.isfinite()

    def refuse() -> None:
        if not target.isfinite().all():
            raise InputError(
                "A label is NaN or infinite. To leave such rows out, set nan_as_missing."
            )
        known = labels[labels != ignored]
        require_classes(LabelRange(int(known.min()), int(known.max())), classes)

    refuse_if(is_wrong.any(), refuse)
    return labels.masked_fill(is_wrong, 0)


def require_classes(labels: LabelRange, classes: int) -> None:
    lowest, highest = labels
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"The label {lowest if lowest < 0 else highest} is out of range: the model scores "
            f"{classes} classes, so labels must run from 0 to {classes - 1}."
        )

"""The task of a user's objective: a function from the model and a batch to named terms."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from numbers import Integral, Real
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from hpctrain.base.errors import InputError, blaming, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.loaders.micro_batch import NEXT, FieldRoles, MicroBatch, Unsplit
from hpctrain.loaders.named_batch import NamedBatch
from hpctrain.loaders.weights import spread, without_missing
from hpctrain.models.named_inputs import signature_of
from hpctrain.models.scaled import ScaledModel, Value, Values, as_tuple
from hpctrain.tasks.comparison import Comparison, compared
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.objective_terms import (
    Compare,
    named_terms,
    term_of_losses,
    terms_beside_loss,
    weights_like,
)
from hpctrain.tasks.original_units import Call, InOriginalUnits, inputs_taken, noting_calls
from hpctrain.tasks.stepping import Stepping, joined
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.task import StepIndex, Task, TaskResult
from hpctrain.tasks.terms import pooled

_OFFERED = (*StepIndex._fields, "rollout", "module_targets")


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
    """Calls the user's `function(model, batch)`, with model and batch in original units.

    Args:
        is_ensemble: Whether the rows of a batch are repeated as members.
    """

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        factors: Mapping[str, float],
        function: Callable[..., object],
        layout: BatchLayout,
        stepping: Stepping | None = None,
        is_ensemble: bool = False,
    ) -> None:
        super().__init__(forward, loss, factors, stepping)
        self._function, self._layout, self._is_ensemble = function, layout, is_ensemble
        self._parameters = _parameters_taken(function)
        self._is_collated = isinstance(layout.roles, Unsplit)
        self._with_gaps = () if self._is_collated else layout.with_gaps
        self._ragged_by = "concatenate" if layout.is_ragged else None
        if self._is_collated:
            self._ragged_by = "collate_fn"
            if needs_fields := {"rollout", "module_targets"}.intersection(self._parameters):
                raise InputError(
                    f"The objective takes {listing(sorted(needs_fields))}, for which the batch "
                    "must hold fields by name. With collate_fn, call the model yourself."
                )
        is_plain = forward.scaled.is_plain and not (forward.precision or forward.compiler.is_wanted)
        self._model = forward.scaled.model if is_plain else InOriginalUnits(forward)
        self._target_names = [name.removesuffix(NEXT) for name in layout.roles.targets]
        self._alone = Supervised(
            forward, loss, {}, self._target_names, (), layout.frame_axes, layout.grid_axes, stepping
        )
        self._warns_of_entries = forward.warns
        self._first_calls: list[Call] | None = None
        if isinstance(function, nn.Module) and loss.module:
            self.criterion = nn.ModuleDict({"objective": function, "loss": loss.module})
        elif isinstance(function, nn.Module):
            self.criterion = function

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        forecasts: list[Value] = []
        if "rollout" not in self._parameters:  # It cannot follow the longer rows of validation.
            batch = self.stepping.cut(batch, self.stepping.applications)
        offered = {name: self._offer(name, batch, moment, forecasts) for name in self._parameters}
        call = self._first_call if self._first_calls is None else self._function
        named = named_terms(call(self._model, self._named_batch(batch), **offered))
        if "loss" in named and not self.forward.scaled.has_former_scoring:
            named = self._only_terms(named)
        terms, pairs = {}, {}
        for name, value in named.items():
            try:
                if isinstance(value, Compare):
                    pair = pairs[name or "output"] = self._masked(value, batch)
                    terms[name] = pooled(self.loss.terms(pair[0], (pair[1],), (pair[2],)))
                else:
                    terms[name] = term_of_losses(value, batch.rows, self._ragged_by)
            except InputError:
                with blaming(f"The objective's term {name}".rstrip()):
                    raise
        outputs, targets, weights = zip(*pairs.values(), strict=True) if pairs else ((), (), ())
        forecast = forecasts[0] if forecasts else None
        return TaskResult(terms, outputs, targets, weights, list(pairs), original_output=forecast)

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """Return a comparison for each `Compare` term."""
        found = {}
        members = zip(result.names, result.output, result.targets, result.weights, strict=True)
        for name, output, target, weights in members:
            target = _unrounded(target, true, weights)
            found[name] = compared(self.loss, output, target, weights, self._layout.frame_axes)
            for exact, axes in zip(true, self._layout.grid_axes, strict=False):
                if exact.shape == target.shape:
                    found[name] = found[name]._replace(grid_axes=axes)
        return found

    def compare_predictions(
        self, result: TaskResult, batch: MicroBatch, true: Values
    ) -> dict[str, Comparison]:
        """Score the model by itself, for the scores by lead and those of an ensemble."""
        if not self._scores_model_alone(result, batch):
            return {}
        if (output := result.original_output) is None:
            output = self._forecast(batch, self.stepping.held(batch))
        pairs = zip(true, batch.weights, strict=True)
        masked = [without_missing(*pair, self._layout.nan_as_missing) for pair in pairs]
        targets, weights = zip(*masked, strict=True)
        found = self._alone.compare_original(output, batch._replace(weights=weights), targets)
        return found if all(one.predicted is not None for one in found.values()) else {}

    def own_code(self) -> list[object]:
        return [*super().own_code(), self._function]

    def model_inputs(self, batch: MicroBatch) -> Values:
        """Return as many of the batch's inputs as the objective has passed to the model."""
        if self._is_collated:
            return max((call.inputs for call in self._first_calls or ()), key=len, default=())
        return self.stepping.first_inputs(self._taken(batch.inputs))

    def _taken(self, inputs: Values) -> Values:
        if self.forward.scaled.packs_fields or not self._first_calls:
            return inputs_taken(self.forward.scaled, inputs)
        passed = max((call.inputs for call in self._first_calls), key=len)
        return inputs[: len(list(takewhile(lambda one: not _is_option(one), passed)))]

    def _offer(
        self, name: str, batch: MicroBatch, moment: StepIndex, forecasts: list[Value]
    ) -> object:
        if name == "rollout":
            return partial(self._rollout, batch, forecasts)
        if name == "module_targets":
            first = self.stepping.cut(batch, 1)
            return self.forward.scaled.module_output(first.targets, first.inputs)
        return getattr(moment, name)

    def _rollout(
        self, batch: MicroBatch, forecasts: list[Value], steps: int | None = None
    ) -> dict[str, Value]:
        """Give an objective its forecast, and keep a whole one in `forecasts` for validation."""
        held = self.stepping.held(batch)
        if not (steps is None or (isinstance(steps, Integral) and 1 <= int(steps) <= held)):
            raise InputError(
                f"The objective asks for a rollout of {steps!r} steps, and the batch holds {held}. "
                "Ask for 1 to that many, or raise the settings rollout and valid_rollout."
            )
        output = self._forecast(batch, steps or held)
        if steps in (None, held):
            forecasts.append(output)
        pairs = zip(self._target_names, as_tuple(output), strict=False)
        return _Forecast({name: values for name, values in pairs if values is not None})

    def _forecast(self, batch: MicroBatch, count: int) -> Value:
        inputs = self._taken(self.stepping.cut(batch, count).inputs)
        each = self.stepping.apply(self.forward, inputs, count)
        return joined([one.original() for one in each], len(self._target_names))

    def _scores_model_alone(self, result: TaskResult, batch: MicroBatch) -> bool:
        if self._is_collated or not batch.targets:
            return False
        if not self.stepping.metrics:
            shapes = [target.shape for target in batch.targets]
            if not self._is_ensemble or any(target.shape in shapes for target in result.targets):
                return False  # The objective's own comparisons serve.
        if self._is_ensemble or self.stepping.longer_by != 1:
            return _can_call_alone(self.forward.scaled, self._taken(batch.inputs))
        # Unasked, do not call a model in a way that its objective never has.
        inputs = len(batch.inputs)
        return any(not c.further and len(c.inputs) <= inputs for c in self._first_calls or ())

    def _only_terms(self, named: Mapping[str, object]) -> Mapping[str, object]:
        terms = terms_beside_loss(named, self.weighting.factors)
        if len(terms) < len(named) and self._warns_of_entries:
            self._warns_of_entries = False
            logger.warning(
                f"The objective returns {listing(n for n in named if n not in terms)} beside loss, "
                "and only loss is minimized. To make another entry a term, name it in loss_weights."
            )
        return terms

    def _first_call(self, model: object, batch: Value, **offered: object) -> object:
        scaled, wanted = self.forward.scaled, self.stepping.applications
        with noting_calls(scaled) as calls, self.forward.compiler.switched(False):
            given = self._function(model, batch, **offered)
        if not isinstance(scaled.model, ScriptModule):
            if not (calls or model is scaled.model):
                settings = listing(_settings_around(self.forward))
                raise InputError(
                    f"The objective uses parts of the model and never calls it, so {settings} "
                    f"would not apply. Call model(...), or do without {settings}."
                )
            if len(calls) < wanted > 1 and "rollout" not in offered:
                raise InputError(
                    f"With rollout {wanted}, the batch holds {wanted} steps of each target, and "
                    f"the objective calls the model {len(calls)} time(s). Give it the parameter "
                    "rollout, and call that for the forecast."
                )
        # Keep the arguments' shapes and types, but not their memory.
        self._first_calls = [Call(*(tuple(map(_without_rows, s)) for s in one)) for one in calls]
        return given

    def _named_batch(self, batch: MicroBatch) -> Value:
        if self._is_collated:
            return batch.inputs[0]
        roles, named = self._layout.roles, _Batch()
        named.note_weights(roles.targets, batch.weights)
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
        if self.loss.joint_rows > 1 and len(output) != batch.rows:
            raise InputError(
                "With the loss crps, Compare needs one row for each row of the batch, to know the "
                "members. Leave elements out by giving them weights of 0."
            )
        weights = None if term.weights is None else weights_like(term.weights, output)
        for index in self._with_gaps:
            if target is batch.targets[index] and batch.weights[index] is not None:
                is_real = spread(batch.weights[index] != 0, target.shape).to(output.dtype)
                weights = is_real if weights is None else is_real * spread(weights, target.shape)
        return output, *without_missing(target, weights, self._layout.nan_as_missing)


class _Batch(NamedBatch):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"The objective asks the batch for {name!r}, which is not among inputs, targets or "
            f"weights. {near_choices(str(name), self)}"
        )


class _Forecast(dict[str, Value]):
    def __missing__(self, name: str) -> Value:
        if (target := str(name).removesuffix(NEXT)) in self:  # as the batch names it
            return self[target]
        raise InputError(f"The rollout has no target {name!r}. {near_choices(str(name), self)}")


def _parameters_taken(function: Callable[..., object]) -> list[str]:
    """Return which of the things that are on offer the objective has parameters for."""
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    names = [name for name in _OFFERED if name in signature.parameters]
    try:
        signature.bind("model", "batch", **dict.fromkeys(names))
    except TypeError as misfit:
        raise InputError(
            f"The objective must take (model, batch), and may take {listing(_OFFERED)}: {misfit}."
        ) from None
    return names


def _can_call_alone(scaled: ScaledModel, inputs: Values) -> bool:
    arguments, keywords = (None,) * scaled.packed_arguments or inputs, {}
    if scaled.ports.keywords:
        arguments, keywords = (), dict(zip(scaled.ports.keywords, inputs, strict=False))
    try:
        if signature := signature_of(scaled.model):
            signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _settings_around(forward: Forward) -> list[str]:
    """Return the settings that act in a call of the model, and not in one of its parts."""
    scaled = forward.scaled
    settings = {
        "grid_axes": scaled.packs_fields,
        "residual": scaled.layout and not scaled.packs_fields,
        "standardize": len(scaled.scales),
        "precision": forward.precision,
        "compile": forward.compiler.is_wanted,
        "constraint": scaled.constraint,
    }
    return [name for name, is_set in settings.items() if is_set]


def _is_option(argument: object) -> bool:
    return isinstance(argument, Real | str | None)


def _without_rows(argument: Value) -> Value:
    if isinstance(argument, Tensor):
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    return argument if _is_option(argument) else type(argument)


def _unrounded(target: Tensor, true: Values, weights: Tensor | None) -> Tensor:
    """Return the first stored target that rounds to a term's wherever that has weight, if any."""
    found, kind = target, (target.shape, target.is_floating_point(), target.is_complex())
    for exact in reversed(true):
        if not isinstance(exact, Tensor) or exact.dtype == target.dtype:
            continue
        if (exact.shape, exact.is_floating_point(), exact.is_complex()) == kind:
            exact, _ = without_missing(exact.to(target.device), weights, False)
            found = exact.where((exact.to(target) == target).all(), found)
    return found

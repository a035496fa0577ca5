"""The model as the user's code sees it: in original units, and in the run's precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import uncompiled
from hpctrain.loaders.weights import per_row
from hpctrain.models.named_inputs import signature_of
from hpctrain.models.named_outputs import as_returned, like
from hpctrain.models.scaled import Scale, ScaledModel, Value, Values, as_tuple
from hpctrain.tasks.forward import Forward


class InOriginalUnits:
    """A proxy for the model in an objective, which scales calls and passes attributes through."""

    def __init__(self, forward: Forward) -> None:
        vars(self)["_forward"] = forward

    def __call__(self, *arguments: Value, **keywords: object) -> Value:
        scaled: ScaledModel = self._forward.scaled
        inputs, further, keywords = scaled.split_call(arguments, keywords)
        if not scaled.packs_fields:  # Otherwise the layout checks the fields.
            _require_scalable("input", scaled.input_scales, inputs)
        output = self._forward(inputs, further, keywords)
        if not scaled.packs_fields:
            _require_scalable("output", scaled.target_scales, as_tuple(output))
        return as_returned(scaled.in_original_units(output, inputs))

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        if name == "_forward":  # It is not yet set while the proxy is being copied.
            raise AttributeError(name)
        model = self._forward.scaled.model
        found = getattr(model, name)
        is_own_method = isinstance(found, MethodType) and not hasattr(nn.Module, name)
        if is_own_method and found.__self__ is uncompiled(model):
            return MethodType(found.__func__, self)  # so that its `self(x)` is scaled too
        return found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._forward.scaled.model, name, value)

    def __getitem__(self, key: object) -> Any:
        return self._container[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._container)

    def __len__(self) -> int:
        return len(self._container)

    def __bool__(self) -> bool:
        return True

    @property
    def _container(self) -> Any:
        return uncompiled(self._forward.scaled.model)


def unscaled_output(output: Value, scales: Sequence[Scale | None], targets: Values) -> Value:
    """Return the model's output in original units, in the kind of container that it came in."""
    if not any(scales):
        return output
    outputs = list(as_tuple(output))
    for index, (scale, values, target) in enumerate(zip(scales, outputs, targets, strict=False)):
        if scale is not None and values is not None:
            outputs[index] = _unscaled(values, scale, target, index + 1)
    return like(output, outputs)


def _unscaled(values: Value, scale: Scale, target: Tensor, number: int) -> Tensor:
    shape = scale.mean.shape
    found = f"a {type(values).__name__}"
    if isinstance(values, Tensor):
        sides = zip(reversed(shape), reversed(values.shape), strict=False)
        if values.ndim > len(shape) and all(side in (1, theirs) for side, theirs in sides):
            return scale.undo(values)
        if values.shape == target.shape:  # A task may join the frames of several calls.
            return scale.undo(values.unflatten(1, (-1, shape[0]))).flatten(1, 2)
        found = f"of shape {per_row(values.shape)}"
    raise InputError(
        f"With standardize, the model's output {number} is scaled like its target, of shape "
        f"{per_row(target.shape)}, and it is {found}. Return the target's shape, store labels as "
        "integers, or set standardize to false."
    )


class Call(NamedTuple):
    """One call of the module, with its arguments as `ScaledModel.split_call` sorts them."""

    inputs: Values
    further: Values


@contextmanager
def noting_calls(scaled: ScaledModel) -> Iterator[list[Call]]:
    """Record each call of the module."""
    calls: list[Call] = []

    def note(_: nn.Module, arguments: Values, keywords: dict[str, object]) -> None:
        if packed := scaled.packed_arguments:
            calls.append(Call(arguments[:packed], (*arguments[packed:], *keywords.values())))
            return
        with suppress(TypeError, ValueError):  # The call itself will say what is wrong.
            inputs, further, keywords = scaled.split_call(arguments, keywords)
            calls.append(Call(inputs, (*further, *keywords.values())))

    if isinstance(scaled.model, ScriptModule):  # A scripted module takes no hooks.
        yield calls
        return
    with scaled.model.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


def inputs_taken(scaled: ScaledModel, inputs: Values) -> Values:
    """Return as many inputs as the module has parameters for. An objective may use the others."""
    if scaled.ports.keywords:
        return inputs[: len(scaled.ports.keywords)]
    if scaled.packs_fields or not (signature := signature_of(scaled.model)):
        return inputs
    parameters = signature.parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return inputs
    return inputs[: sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)]


def _require_scalable(role: str, scales: Sequence[Scale | None], members: Values) -> None:
    """Refuse values of another shape than their scale, which would silently broadcast."""
    for number, (scale, values) in enumerate(zip(scales, members, strict=False), 1):
        if scale is None or values is None:
            continue
        wanted = scale.mean.shape
        if not isinstance(values, Tensor):
            found = f"a {type(values).__name__}"
        elif wanted and values.shape[-len(wanted) :] != wanted:
            found = f"of shape {per_row(values.shape)}"
        else:
            continue
        setting = "inputs" if role == "input" else "targets"
        raise InputError(
            f"With standardize, the model's {role} {number} is scaled like field {number} of "
            f"{setting}, of shape {per_row((0, *wanted))}, and it is {found}. List the {setting} "
            "in the model's order, or set standardize to false."
        )

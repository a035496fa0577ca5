"""A model together with the scaling of its inputs and targets."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import own_buffers
from hpctrain.models.constraint import Constraint, constrained
from hpctrain.models.field_layout import FieldLayout
from hpctrain.models.named_inputs import signature_of
from hpctrain.models.named_outputs import NamedOutputs, as_returned, by_target, like

# An input, a target or an output. Mostly an array or a tensor, but a user's data and model may
# pass each other anything.
Value = Any
Values = tuple[Value, ...]
State = dict[str, Any]  # as `state_dict` gives it: tensors and plain values, nested at will

# Below this ratio of mean to deviation, float32 rounds values by under 0.0001 deviations.
_WIDE_RATIO = 1000
# float32 ends near 1e38 and 1e-38. This leaves room for outliers above and for digits below.
_LARGEST_NARROW = 1e30
# The types of parameters from the widest down, each with the type of its real part.
_REAL_TYPES = (
    (torch.complex128, torch.float64),
    (torch.float64, torch.float64),
    (torch.complex64, torch.float32),
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
)


class InputSpec(NamedTuple):
    """The shape and the type of one row of an input."""

    shape: tuple[int, ...]
    dtype: str


class Scale(nn.Module):
    """Maps original units to those in which the training data has mean 0 and deviation 1.

    Attributes:
        mean: The mean, in the model's type, or in float64 if the scale is wide.
        deviation: The deviation, in the model's type.
        unit: A float64 factor on `deviation`, if the data lies beyond the model's type.
        unshaped: A mask of the places of a target that no loss has shaped, if there are any.
    """

    mean: Tensor
    deviation: Tensor
    unit: Tensor | None
    unshaped: Tensor | None

    def __init__(
        self,
        mean: Tensor,
        deviation: Tensor,
        unit: Tensor | None = None,
        unshaped: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.register_buffer("unit", unit)
        self.register_buffer("unshaped", unshaped)

    @classmethod
    def of(cls, mean: Tensor, deviation: Tensor, dtype: torch.dtype, is_wide: bool) -> "Scale":
        """Return the scale for a model of `dtype`. A wide one keeps its mean in float64."""
        size, limits = torch.maximum(mean.abs(), deviation), torch.finfo(dtype)
        is_outside = (size > limits.max).any() or (deviation.to(dtype) == 0).any()
        if dtype != torch.float64 and (is_outside or exceeds_float32(mean, deviation)):
            return cls(mean.double(), torch.ones_like(deviation, dtype=dtype), deviation.double())
        return cls(mean.to(torch.float64 if is_wide else dtype), deviation.to(dtype))

    def to_dtype(self, dtype: torch.dtype) -> "Scale":
        if dtype == self.deviation.dtype:
            return self
        deviation = self.full_deviation
        is_wide = self.mean.dtype == torch.float64 and dwarfs(self.mean, deviation)
        converted = Scale.of(self.mean, deviation, dtype, is_wide)
        converted.unshaped = self.unshaped
        return converted

    @property
    def is_wide(self) -> bool:
        """Whether original units need more digits or more range than the model's type has."""
        return self.mean.dtype != self.deviation.dtype

    @property
    def full_deviation(self) -> Tensor:
        """The deviation in original units, as float64."""
        return self.deviation.double() if self.unit is None else self.deviation * self.unit

    def forward(self, values: Tensor) -> Tensor:
        buffers = own_buffers(self)  # a module's attributes are slow for a step of 100 us
        mean, deviation = buffers["mean"], buffers["deviation"]
        if mean.dtype is deviation.dtype and values.dtype is not torch.bool:
            return (values - mean).div_(deviation)
        centred = values.to(mean.dtype) - mean
        if self.unit is not None:
            centred = centred / self.unit
        return centred.to(deviation.dtype).div_(deviation)

    def undo(self, values: Tensor) -> Tensor:
        spread = values * self.deviation
        if not self.is_wide:
            return spread + self.mean
        spread = spread.to(self.mean.dtype)
        return (spread if self.unit is None else spread * self.unit) + self.mean

    def with_missing(self, values: Tensor) -> Tensor:
        """Return predictions with NaN at the places that no loss has shaped."""
        return values if self.unshaped is None else values.masked_fill(self.unshaped, torch.nan)


class Ports(NamedTuple):
    """The names at a module's boundary.

    Attributes:
        inputs, targets: The fields, as training named them.
        keywords: The parameter that each input is passed as. Without any, they go in order.
    """

    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    keywords: Sequence[str] = ()


class ScaledModel(nn.Module):
    """A module with all that lies between it and the fields, which takes and gives original units.

    One call goes through `arguments`, the module, `as_targets` and `in_original_units`.

    Attributes:
        model: A built-in model or the user's module, which works in scaled units.
        columns: The shape and type of each input in training, once they are known.
        fields: What the training files said of each field, such as its columns' names.
        layout: What lies between the fields and the module besides the scales, if anything.
        packs_fields: Whether the layout packs the fields into channels for the module.
        packed_arguments: How many tensors of channels the module then takes, or 0.
        constraint: The user's correction of the outputs, if there is one.
        is_plain: Whether there is no scale, no layout and no constraint.
        has_former_scoring: Whether an earlier release began the training. A user's loss then gets
            scaled units, and every entry of an objective's dict is a term.
    """

    def __init__(
        self,
        model: nn.Module,
        input_scales: Sequence[Scale | None] = (),
        target_scales: Sequence[Scale | None] = (),
        columns: Sequence[InputSpec] = (),
        fields: Mapping[str, State] | None = None,
        layout: FieldLayout | None = None,
        has_former_scoring: bool = False,
        ports: Ports = Ports(),  # noqa: B008  # It is a tuple.
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__()
        self.has_former_scoring, self.ports, self.constraint = has_former_scoring, ports, constraint
        self.layout, self.packs_fields = layout, layout is not None and layout.packs_fields
        self.packed_arguments = layout.packed_arguments if layout else 0
        self.is_plain = not (layout or constraint or any(input_scales) or any(target_scales))
        self.model, self.columns, self.fields = model, list(columns), dict(fields or {})
        self.input_scales, self.target_scales = list(input_scales), list(target_scales)
        self.scales = nn.ModuleList(filter(None, [*input_scales, *target_scales]))

    def changed(self, **parts: Any) -> "ScaledModel":
        """Return a model with some other parts, which shares all the rest with this one."""
        names = inspect.signature(ScaledModel).parameters
        return ScaledModel(**{name: getattr(self, name) for name in names} | parts)

    def around(self, model: nn.Module) -> "ScaledModel":
        """Return the same scales and layout around another module, such as a compiled one."""
        return self.changed(model=model).eval()

    def forward(self, *arguments: Value, **keywords: Value) -> Value:
        """Predict from the inputs in their order. Further arguments are passed on."""
        return as_returned(self.predict(arguments, keywords))

    def predict(self, arguments: Values, keywords: State) -> Value:
        """Do what `forward` does, but give a mapping or a dataclass as `NamedOutputs`."""
        if self.ports.keywords:
            keywords = (
                dict(zip(self.ports.keywords[: len(arguments)], arguments, strict=True)) | keywords
            )
            arguments = ()
        inputs, further, keywords = self.split_call(arguments, keywords)
        taken, keywords = self.arguments(inputs, further, keywords)
        output = self.as_targets(self.model(*taken, **keywords), inputs)
        return self.with_missing(self.in_original_units(output, inputs), inputs)

    @property
    def plain(self) -> nn.Module:
        """The bare module if it gives the same as this object, and otherwise this object."""
        return self.model if self.is_plain else self

    @property
    def leaves_gaps(self) -> bool:
        """Whether some places of the predictions may be missing, since training had no values."""
        masks = (scale.unshaped for scale in self.target_scales if scale)
        return self.packs_fields or any(mask is not None for mask in masks)

    def split_call(self, arguments: Values, keywords: State) -> tuple[Values, Values, State]:
        """Sort a call of the module into its input fields, and further arguments and keywords."""
        if self.layout is not None and self.packs_fields:
            count = len(self.columns or arguments)
            return arguments[:count], arguments[count:], keywords
        if not (keywords or self.ports.keywords) or not (signature := signature_of(self.model)):
            return arguments, (), keywords
        if not self.ports.keywords:
            call = signature.bind(*arguments, **keywords)
            return call.args, (), call.kwargs
        given = dict(signature.bind_partial(*arguments).arguments, **keywords)
        inputs = [None if given.get(n) is None else given.pop(n) for n in self.ports.keywords]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return tuple(inputs), (), given

    def arguments(
        self, inputs: Values, further: Values = (), keywords: State | None = None
    ) -> tuple[Values, State]:
        """Return the module's arguments and keywords, for inputs in original units."""
        taken = self.scale_inputs(inputs)
        if not self.ports.keywords:
            return taken + further, keywords or {}
        if len(taken) > len(self.ports.keywords):
            raise InputError(
                f"The model takes {listing(self.ports.keywords)} by name, and the data has "
                f"{len(taken)} inputs. Give one array for each name in inputs."
            )
        pairs = zip(self.ports.keywords, taken, strict=False)
        return further, {name: one for name, one in pairs if one is not None} | (keywords or {})

    def scale_inputs(self, inputs: Values) -> Values:
        """Return what the module takes in place of inputs in original units."""
        if (layout := self.layout) is None:
            return _scale_each(Scale.forward, self.input_scales, inputs)
        scale = partial(_scale_each, Scale.forward, self.input_scales)
        return layout.module_inputs(inputs, scale, self.model)

    def as_targets(self, output: Value, inputs: Values) -> Value:
        """Return the module's output for these inputs in the form of the scaled targets."""
        if not isinstance(output, Tensor):
            output = by_target(output, self.ports.targets, not self.has_former_scoring)
        if isinstance(output, NamedOutputs):
            return self._named_as_targets(output, inputs)
        if (layout := self.layout) is None:
            return output
        return layout.output_fields(output, inputs, self.target_scales)

    def in_original_units(self, output: Value, inputs: Values) -> Value:
        """Return what `as_targets` gave in original units, as the constraint corrects it."""
        if not (self.constraint or any(self.target_scales)):
            return output
        outputs: Sequence[Value] = self.unscale(as_tuple(output))
        if self.constraint is not None:
            names = [
                *self.ports.targets,
                *getattr(output, "_fields", ())[len(self.ports.targets) :],
            ]
            outputs = constrained(self.constraint, outputs, names, inputs, self.ports.inputs)
        return like(output, outputs)

    def with_missing(self, output: Value, inputs: Values) -> Value:
        """Return an output in original units with NaN wherever it would mean nothing."""
        if not (self.packs_fields or any(self.target_scales)):
            return output
        outputs = _scale_each(Scale.with_missing, self.target_scales, as_tuple(output))
        if self.layout is not None:
            count = len(self.ports.targets or outputs)
            outputs = self.layout.with_missing(outputs[:count], inputs) + outputs[count:]
        return like(output, outputs)

    def module_output(self, targets: Values, inputs: Values) -> Value:
        """Return what the module would have to give for these inputs to predict these targets."""
        if self.layout is not None:
            return self.layout.module_output(targets, inputs, self.target_scales)
        scaled = self.scale_targets(targets)
        return scaled[0] if len(scaled) == 1 else scaled

    def scale_targets(self, targets: Values) -> Values:
        return _scale_each(Scale.forward, self.target_scales, targets)

    def unscale(self, outputs: Values) -> Values:
        return _scale_each(Scale.undo, self.target_scales, outputs)

    def note_inputs(self, inputs: Values) -> None:
        """Remember the shapes and types of the first inputs, for predicting and exporting."""
        if not self.columns and all(isinstance(values, Tensor) for values in inputs):
            self.columns = [InputSpec(tuple(v.shape[1:]), name_of(v.dtype)) for v in inputs]

    def _named_as_targets(self, output: NamedOutputs, inputs: Values) -> Value:
        layout, targets, tensors = self.layout, self.ports.targets, output.with_rows()
        own = output[: len(targets)]
        found = [one is not None for one in own]
        if layout is not None and self.packs_fields and not any(found) and len(tensors) == 1:
            return layout.output_fields(next(iter(tensors.values())), inputs, self.target_scales)
        # An objective may compute some targets from the others, such as forces from an energy.
        is_enough = all(found) if self.packs_fields else any(found)
        if not is_enough and (layout is not None or any(self.target_scales)):
            raise InputError(
                f"The model returns {listing(tensors)}, and standardize, grid_axes and residual "
                f"must know which entry is which target. Name them {listing(targets)}."
            )
        if layout is None:
            return output
        given = torch.cat(own, 1) if self.packs_fields else own
        fields = as_tuple(layout.output_fields(given, inputs, self.target_scales))
        return output._make([*fields, *output[len(own) :]])


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the widest type among the model's parameters, to which its inputs are converted."""
    found = [parameter.dtype for parameter in model.parameters()]
    for dtype, real in _REAL_TYPES:  # torch.compile cannot follow `dtype.to_real`.
        if dtype in found:
            return real
    return torch.float32


def dwarfs(mean: Tensor, deviation: Tensor) -> bool:
    """Whether float32 would lose digits that matter, of values with this mean and deviation."""
    return bool((mean.abs() > _WIDE_RATIO * deviation).any())


def exceeds_float32(mean: Tensor, deviation: Tensor) -> bool:
    """Whether values with this mean and deviation are too large or too small for float32."""
    largest, smallest = torch.maximum(mean.abs(), deviation), deviation
    return bool(((largest > _LARGEST_NARROW) | (smallest < 1 / _LARGEST_NARROW)).any())


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tuple(value: Value) -> Values:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def rows_of(values: Value) -> int:
    """Return the number of rows of an array, or of a dict of arrays."""
    return rows_of(next(iter(values.values()))) if isinstance(values, Mapping) else len(values)


def _scale_each(
    apply: Callable[[Scale, Tensor], Tensor], scales: list[Scale | None], values: Values
) -> Values:
    if not scales:
        return values
    changed = list(values)
    for index, scale in enumerate(scales[: len(values)]):
        if scale is not None and values[index] is not None:
            changed[index] = apply(scale, values[index])
    return tuple(changed)

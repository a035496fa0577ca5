"""Builds a new model from the settings and the data, or restores a saved one."""

import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.base.torch_compat import uncompiled, uncompiled_name
from hpctrain.builders import data_scan, subjects
from hpctrain.builders.data_scan import Labels
from hpctrain.builders.script_classes import as_the_script_has_it
from hpctrain.builders.sharding import Placement
from hpctrain.builders.tasks import own_function
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import whole
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.randomness import seed_all
from hpctrain.loaders.schema import Schema
from hpctrain.models.base import Shape, traits_of
from hpctrain.models.builtins import BUILTINS
from hpctrain.models.constraint import Constraint
from hpctrain.models.ensemble import Ensemble
from hpctrain.models.field_layout import FieldLayout
from hpctrain.models.named_inputs import keywords_for
from hpctrain.models.protocols import adapts_to_data
from hpctrain.models.scaled import InputSpec, Ports, Scale, ScaledModel, State, dtype_of
from hpctrain.models.state import add_buffers, assign, load_weights, weightless_parts, weights_of
from hpctrain.parallel.lockstep import has_shards
from hpctrain.parallel.trained_values import restore_values
from hpctrain.runs import upgrade
from hpctrain.runs.weights_file import named_like
from hpctrain.settings.definitions import Settings, is_set
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.user_code import find, require_call
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.original_units import inputs_taken
from hpctrain.train.describing import shared_schema

T = TypeVar("T")

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_MOST_CLASSES = 1_000_000
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def own_model(spec: RunSpec) -> nn.Module | None:
    """Return the user's module in the dtype that was asked for, or None for a built-in model."""
    if (model := _as_made(spec)) is not None and spec.settings.dtype:
        convert(model, spec.settings.dtype)
    return model


def _as_made(spec: RunSpec) -> nn.Module | None:
    given, settings = spec["model"], spec.settings
    if settings.model in BUILTINS:
        return None
    if not isinstance(given, nn.Module):
        factory = given
        if isinstance(given, str):
            with spec.code.in_use():
                factory = subjects.model_factory(given) or as_the_script_has_it(
                    find("model", given)
                )
        _require_arguments(factory, settings.model, settings.model_args)
        seed_all(settings.seed)
        with spec.code.building("model"):
            given = factory(**settings.model_args)
        if not isinstance(given, nn.Module):
            raise InputError(f"{settings.model} must return a torch module, not {given!r}.")
    return unwrapped(given)


def unwrapped(model: T) -> T:
    """Take a module out of torch's data-parallel wrappers, whose work the job does itself."""
    while type(model) in _WRAPPERS:
        model = cast(Any, model).module
    for name, part in model.named_modules() if isinstance(model, nn.Module) else ():
        for wrapper in (one for one in _WRAPPERS if isinstance(part, one)):
            raise InputError(
                f"{uncompiled_name(f'{name}.').strip('.') or 'The model'} is wrapped in "
                f"{wrapper.__name__}. Give the plain module, as hpctrain itself divides the rows "
                "and sums the gradients."
            )
    return model


def convert(model: nn.Module, dtype_name: str) -> None:
    """Convert a model in place. Unlike `Module.to`, keep complex and half-precision tensors so."""
    conversions = _conversions(getattr(torch, dtype_name))
    for tensor in chain(model.parameters(), model.buffers()):
        if conversions.get(tensor.dtype, tensor.dtype) != tensor.dtype:
            tensor.data = tensor.data.to(conversions[tensor.dtype])


def _conversions(dtype: torch.dtype) -> dict[torch.dtype, torch.dtype]:
    return dict.fromkeys(_COMPLEX, dtype) | dict.fromkeys(_COMPLEX.values(), _COMPLEX[dtype])


def dtype_for(settings: Settings, model: nn.Module | None) -> torch.dtype:
    """Return the model's type, or that of the built-in model that is yet to be made."""
    return getattr(torch, settings.dtype or "float32") if model is None else dtype_of(model)


def setting_for(dtype: torch.dtype) -> str:
    """Return the value of the setting `dtype` for a model of this type."""
    return "float64" if dtype == torch.float64 else "float32"


def is_lazy(model: nn.Module) -> bool:
    """Whether some layer waits for its first input to learn its sizes."""
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def empty_unused_layers(model: nn.Module) -> None:
    """Give empty tensors to the lazy layers that no call has reached, so that they can be saved."""
    for tensor in chain(model.parameters(), model.buffers()):
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize((0,))


def unscaled_model(
    spec: RunSpec, model: nn.Module, layout: FieldLayout | None = None
) -> ScaledModel:
    """Return a new run's module with its names and its constraint, and still without scales."""
    settings, keywords = spec.settings, tuple[str, ...]()
    # The name that an input has by default says nothing of the user's parameters.
    if is_set(settings, "inputs") and not (layout and layout.packs_fields):
        keywords = keywords_for(model, settings.inputs, bool(settings.objective))
    ports = Ports(settings.inputs, settings.targets, keywords)
    return ScaledModel(model, layout=layout, ports=ports, constraint=_constraint(spec))


def _constraint(spec: RunSpec) -> Constraint | None:
    if (constraint := own_function(spec, "constraint")) is None:
        return None
    require_call("constraint", constraint, "outputs", "inputs")
    if isinstance(constraint, nn.Module) and any(p.requires_grad for p in constraint.parameters()):
        raise InputError(
            "The constraint has parameters, which would be neither trained nor saved. Make them "
            "part of the model."
        )
    return cast(Constraint, constraint)


def new_model(
    spec: RunSpec,
    model: nn.Module | None,
    layout: FieldLayout | None,
    loss: Loss,
    labels: Labels,
    train: Loader,
    group: Group,
) -> ScaledModel:
    """Return the user's `model` or else the built-in one, scaled for this data. Collective."""
    settings = spec.settings
    if adapts_to_data(model):
        data_scan.show_data_to(model, model.adapt_to_data, train, group)
    if model is not None and not (settings.standardize or layout):
        return unscaled_model(spec, model)
    schema = shared_schema(train, group)
    is_packed = layout is not None and layout.packs_fields
    if is_builtin := model is None:
        seed_all(settings.seed)
        shapes: list[Shape] = [field.entry_shape for field in schema.inputs]
        _require_one_kind_of_row(settings)
        outputs = _output_shapes(settings.model, schema, loss, labels)
        if layout and is_packed:
            shapes, outputs = layout.row_shapes()
        model = _builtin(settings, shapes, outputs)
    assert model is not None
    scaled = unscaled_model(spec, model, layout)
    taken = inputs_taken(scaled, schema.inputs) if settings.objective else schema.inputs
    if settings.standardize or is_packed:
        inputs = data_scan.scaled_inputs(taken, is_packed or not traits_of(model).takes_indices)
        untaken = [False] * (len(schema.inputs) - len(taken))
        finder = subjects.scale_finder(settings, layout, train, group, schema)
        found = finder.measure([*inputs, *untaken, *data_scan.scaled_targets(schema, loss)])
        of_inputs, of_targets = finder.scales(found) if settings.standardize else ([], [])
        if loss.kind == "own" and any(one and one.unit is not None for one in of_targets):
            raise InputError(
                "A loss of your own works in original units, where the targets are too large or "
                "too small for float32. Store them in other units, or set dtype to float64."
            )
        layout = finder.completed(layout, found)
        scaled = scaled.changed(
            input_scales=of_inputs[: len(taken)], target_scales=of_targets, layout=layout
        )
    # Otherwise the objective's first call shows what it gives the model.
    if is_builtin or is_packed or not settings.objective:
        scaled.note_inputs(tuple(f.empty_batch() if f.dtype else None for f in taken))
    return scaled


def adapt_gaps(scaled: ScaledModel, settings: Settings, train: Loader, group: Group) -> None:
    """Tell a trained model the gaps of the data on which it is trained further. Collective."""
    schema = shared_schema(train, group)
    subjects.scale_finder(settings, scaled.layout, train, group, schema).adapt_gaps(scaled)


def restore_model(
    saved: State,
    spec: RunSpec,
    model: nn.Module | None = None,
    resizes_buffers: bool = True,
    placement: Placement | None = None,
) -> ScaledModel:
    """Load saved weights and scales into `model`, or into a new model as the spec describes it."""
    settings, columns = spec.settings, [InputSpec(*column) for column in saved["columns"]]
    layout = subjects.stored_layout(saved["layout"]) if saved["layout"] else None
    # An object that resumes a run may have been given other buffers on purpose. The probe tells.
    takes_fixed_buffers = model is not spec["model"]
    if model is None and (model := _as_made(spec)) is None:
        if saved["output_shapes"] is None:
            raise InputError(
                f"The saved model is {saved['settings']['model']}, and not the {settings.model}."
            )
        shapes: list[Shape] = [column.shape for column in columns]
        if layout and layout.packs_fields:
            shapes, _ = layout.row_shapes()
        model = _builtin(settings, shapes, saved["output_shapes"])
    if not hasattr(model, "module"):
        saved = upgrade.without_wrapper(saved)
    scaled = ScaledModel(
        model,
        [Scale(**scale) if scale else None for scale in saved["input_scales"]],
        [Scale(**scale) if scale else None for scale in saved["target_scales"]],
        columns,
        saved["fields"],
        layout,
        saved["has_former_scoring"],
        Ports(saved["settings"]["inputs"], saved["settings"]["targets"], saved["keywords"]),
        _constraint(spec),
    )
    weights, trained_in = saved["weights"], saved["settings"]["dtype"]
    if (dtype_name := settings.dtype or trained_in) != trained_in:
        convert(model, dtype_name)
    elif resizes_buffers:
        _take_types(model, saved)
    scaled = _with_scales_in(scaled, dtype_name)
    (placement or Placement(spec)).place(model)
    if resizes_buffers:
        add_buffers(model, {n: whole(weights[n]) for n in saved["buffers"] if n in weights})
    load_weights(model, weights, resizes_buffers)
    is_own = settings.model not in (*BUILTINS, *subjects.MODELS)
    if resizes_buffers and is_own:
        restore_values(uncompiled(model), saved["knobs"])
        if takes_fixed_buffers and settings.model_args == saved["settings"]["model_args"]:
            _take_fixed_buffers(model, saved["fixed_buffers"])
    if settings.model in BUILTINS and saved["settings"]["model"] == settings.model:
        for name in BUILTINS[settings.model].settings:
            if (theirs := saved["settings"][name]) != getattr(settings, name):
                raise InputError(f"The saved weights were trained with {name} {theirs}. Set that.")
    return scaled


def _take_fixed_buffers(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        values = saved.get(uncompiled_name(name))
        if values is not None and values.shape == buffer.shape:
            assign(buffer, whole(values))


def _take_types(model: nn.Module, saved: State) -> None:
    """Give each tensor the type that it was trained in, which need not be that of the others."""
    types = {n: w.dtype for n, w in saved["weights"].items() if hasattr(w, "dtype")}
    types |= saved["buffer_types"]
    dtype = getattr(torch, saved["settings"]["dtype"])
    # Earlier releases did not store the types of buffers outside the state dict.
    usual = {} if dtype_of(model) == dtype else _conversions(dtype)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        wanted = types.get(uncompiled_name(name), usual.get(tensor.dtype, tensor.dtype))
        if wanted != tensor.dtype and (wanted.is_floating_point or wanted.is_complex):
            tensor.data = tensor.data.to(wanted)


def other_parts(saved: State, model: nn.Module) -> str:
    """List the weightless parts that differ from the saved ones, such as ReLU in place of tanh."""
    theirs = saved["parts"]
    changes = [
        f"{name} was {theirs[name]} and is now {kind}"
        for name, kind in weightless_parts(model).items()
        if theirs.get(name, kind) != kind
    ]
    return listing(changes, 3)


def load_foreign_weights(model: nn.Module, weights: State, warns: bool) -> None:
    """Load a plain state dict. The module may know older names, and rename weights as it loads."""
    weights, left_out = named_like(weights, weights_of(model, keep_vars=has_shards(model)))
    if "scales.0.deviation" in left_out:
        raise InputError("Its weights need the scaling of their run. Give that run's folder.")
    if left_out and warns:
        logger.warning(f"init_from also holds {listing(left_out, 3)}, which the model does not.")
    try:
        load_weights(model, weights, resizes_buffers=False)
    except InputError as misfit:
        if has_shards(model):
            raise
        try:
            model.load_state_dict({name: whole(values) for name, values in weights.items()})
        except RuntimeError:
            raise misfit from None


def in_dtype(scaled: ScaledModel, dtype_name: str) -> ScaledModel:
    """Convert the module in place, and return it with scales that suit the new type."""
    if isinstance(scaled.model, Ensemble):
        return scaled.around(Ensemble([in_dtype(one, dtype_name) for one in scaled.model.each()]))
    convert(scaled.model, dtype_name)
    return _with_scales_in(scaled, dtype_name)


def _with_scales_in(scaled: ScaledModel, dtype_name: str) -> ScaledModel:
    dtype = getattr(torch, dtype_name)
    inputs = [scale.to_dtype(dtype) if scale else None for scale in scaled.input_scales]
    targets = [scale.to_dtype(dtype) if scale else None for scale in scaled.target_scales]
    return scaled.changed(input_scales=inputs, target_scales=targets)


def outline_of_builtin(settings: Settings) -> nn.Module:
    """Return the built-in model on the meta device, with one input and one output."""
    with torch.device("meta"):
        return _builtin(settings, [(1,)], [(1,)])


def _builtin(settings: Settings, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> nn.Module:
    entry = BUILTINS[settings.model]
    options = {name: getattr(settings, name) for name in entry.settings}
    model = entry.load()(inputs, outputs, **options)
    convert(model, settings.dtype or "float32")
    return model


def _require_one_kind_of_row(settings: Settings) -> None:
    whole = [
        name for name in (*settings.inputs, *settings.targets) if name not in settings.concatenate
    ]
    if settings.concatenate and whole:
        raise InputError(
            f"The {settings.model} maps each element by itself, so with concatenate it cannot take "
            f"{listing(whole)}. Concatenate all its fields, or give a model of your own."
        )


def _output_shapes(name: str, schema: Schema, loss: Loss, labels: Labels) -> list[Shape]:
    """Return the shapes of the targets' rows, with a score for each class in place of a label."""
    if not all(field.is_real for field in schema.fields):
        raise InputError(f"The {name} takes arrays of real numbers. Give a model of your own.")
    if loss.takes_probabilities:
        raise InputError(
            f"The {name} gives logits, not probabilities. Set loss to bce or cross_entropy."
        )
    outputs: list[Shape] = [target.entry_shape for target in schema.targets]
    for index, classes in enumerate(labels):
        if classes and math.prod(outputs[index]) == 1:
            outputs[index] = (max(classes.highest + 1, 2),)
        elif classes and classes.highest > 1:
            outputs[index] = (classes.highest + 1, *outputs[index])
    if loss.kind == "classes" and (most := max(shape[0] for shape in outputs)) > _MOST_CLASSES:
        raise InputError(f"The label {most - 1} is out of range. Number the classes from 0.")
    return outputs


def _require_arguments(factory: object, name: str, arguments: Mapping[str, object]) -> None:
    if not callable(factory):
        raise InputError(f"model must be a torch module, a factory or a name, not {factory!r}.")
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        unknown = [key for key in arguments if key not in signature.parameters]
        hint = near_choices(unknown[0], signature.parameters) if unknown else ""
        raise InputError(f"model_args do not fit {name}: {error}. {hint}".strip()) from None

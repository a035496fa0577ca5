"""From settings and data to an untrained network."""

import inspect
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hpctrain.builders.survey import first_row, measure_labels, measure_scales
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, near_choices
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_all
from hpctrain.models.mlp import MLP
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.user_code import find
from hpctrain.tasks.losses import Loss

_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def own_model(spec: RunSpec) -> nn.Module | None:
    """The user's module in the dtype that was asked for, or None for the built-in one."""
    given, settings = spec["model"], spec.settings
    if given == "mlp":
        return None
    if not isinstance(given, nn.Module):
        factory = find("model", given) if isinstance(given, str) else given
        _require_arguments(factory, settings.model, settings.model_args)
        seed_all(settings.seed)
        given = factory(**settings.model_args)
        if not isinstance(given, nn.Module):
            raise InputError(f"{settings.model} must return a torch module, not {given!r}.")
    if settings.dtype:
        convert(given, settings.dtype)
    return given


def convert(model: nn.Module, dtype_name: str) -> None:
    """Unlike `Module.to`, this keeps complex numbers complex and half precision half."""
    dtype = getattr(torch, dtype_name)
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.dtype in _COMPLEX:
            tensor.data = tensor.data.to(dtype)
        elif tensor.dtype in _COMPLEX.values():
            tensor.data = tensor.data.to(_COMPLEX[dtype])


def dtype_of(model: nn.Module) -> torch.dtype:
    """What the model's inputs are converted to: the widest type among its parameters."""
    real = [
        p.dtype.to_real() for p in model.parameters() if p.is_floating_point() or p.is_complex()
    ]
    return max(real, key=lambda dtype: dtype.itemsize, default=torch.float32)


def name_of(dtype: torch.dtype) -> str:
    """The value of the setting `dtype` for such a model."""
    return "float64" if dtype == torch.float64 else "float32"


def survey_labels(loss: Loss, train: Loader, valid: Loader | None, group: Group) -> None:
    """Refuse labels that no classifier takes, and tell the loss which classes occur."""
    if loss.kind not in ("classes", "binary"):
        return
    row = first_row(train, group)
    found = [measure_labels(loader, group, row, loss) for loader in (train, valid) if loader]
    loss.label_ranges = [
        max(filter(None, ranges), key=lambda labels: labels[1]) if all(ranges) else None
        for ranges in zip(*filter(None, found), strict=True)
    ]


def new_network(
    spec: RunSpec, model: nn.Module | None, loss: Loss, train: Loader, group: Group
) -> ScaledModel:
    settings = spec.settings
    is_lazy = model is not None and any(map(nn.parameter.is_lazy, model.parameters()))
    if model is not None and not (settings.standardize or is_lazy):
        return ScaledModel(model)
    row = first_row(train, group)
    seed_all(settings.seed)
    if model is None:
        model = _new_mlp(spec, row, loss)
    elif is_lazy:
        model.eval()(*row.inputs)
        model.train()
    if settings.standardize:
        regression = loss.kind in ("regression", "own")
        scales = measure_scales(train, group, row, isinstance(model, MLP), regression)
        network = ScaledModel(model, *scales)
    else:
        network = ScaledModel(model)
    network.note(row.inputs)
    return network


def _new_mlp(spec: RunSpec, row: MicroBatch, loss: Loss) -> MLP:
    settings = spec.settings
    if not all(isinstance(v, Tensor) and not v.is_complex() for v in (*row.inputs, *row.targets)):
        raise InputError("The mlp takes arrays of real numbers. Give a model of your own.")
    if loss.takes_probabilities:
        raise InputError(
            "The mlp gives logits, not probabilities. Set loss to bce or cross_entropy."
        )
    outputs = [tuple(target.shape[1:]) for target in row.targets]
    for index, labels in enumerate(loss.label_ranges):
        if labels and row.targets[index].numel() == 1:
            outputs[index] = (max(labels[1] + 1, 2),)
        elif labels and labels[1] > 1:
            outputs[index] = (labels[1] + 1, *outputs[index])
    if loss.kind == "classes" and (most := max(shape[0] for shape in outputs)) > 1_000_000:
        raise InputError(f"The label {most - 1} is out of range. Number the classes from 0.")
    inputs = [values.shape[1:] for values in row.inputs]
    mlp = MLP(inputs, settings.hidden, outputs, settings.activation)
    convert(mlp, settings.dtype or "float32")
    return mlp


def _require_arguments(factory: Any, name: str, arguments: dict[str, Any]) -> None:
    if not callable(factory):
        raise InputError(f"model must be a torch module, a factory or a name, not {factory!r}.")
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        unknown = [key for key in arguments if key not in signature.parameters]
        hint = near_choices(unknown[0], signature.parameters) if unknown else ""
        raise InputError(f"model_args do not fit {name}: {error}. {hint}".strip()) from None

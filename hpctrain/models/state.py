"""A module's state, read and written by the module's own protocol."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import is_sharded, persistent_buffers, uncompiled_name
from hpctrain.distributed.shares import fill, whole
from hpctrain.models.scaled import State

# torch.nn.utils.prune keeps a pruned NAME as the parameter NAME_orig and the buffer NAME_mask.
_UNPRUNED, _MASK = "_orig", "_mask"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode inside the block, and give each part its mode back after."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        _set_modes(modes)


def enter_training_mode(model: nn.Module) -> list[str]:
    """Put a model in training mode, except for the parts that the user has set to evaluation.

    If the whole model is in evaluation mode, all its parts are switched. Return the names of the
    outermost trainable parts that stay in evaluation mode, where `model.train()` would switch.
    """
    was_training = {module: module.training or not model.training for module in model.modules()}
    model.train()  # which may itself keep some parts in evaluation mode
    left = {module for module, was in was_training.items() if module.training and not was}
    _set_modes([(module, module.training and was) for module, was in was_training.items()])
    names: list[str] = []
    for name, part in model.named_modules():
        is_outermost = part in left and not any(name.startswith(f"{outer}.") for outer in names)
        if is_outermost and any(parameter.requires_grad for parameter in part.parameters()):
            names.append(name)
    return list(map(uncompiled_name, names))


def trained_in_half_precision(model: nn.Module) -> list[str]:
    """Return the names of the trainable parameters that have only 16 bits."""
    return [
        uncompiled_name(name)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16)
    ]


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Set modes through each part's own `train`, which may do more than set a flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def weights_of(model: nn.Module, keep_vars: bool = False) -> State:
    """Return the state dict, under the uncompiled model's names and without its descriptions."""
    entries = (model.state_dict(keep_vars=True) if keep_vars else model.state_dict()).items()
    return {uncompiled_name(n): value for n, value in entries if not _is_description(n, value)}


def load_weights(model: nn.Module, weights: State, resizes_buffers: bool = True) -> None:
    """Load what `weights_of` gave, also if training has pruned the model or resized its buffers."""
    if not model.training:
        model.train()  # as it was when the weights were taken
    weights = _with_pruning_matched(model, weights)
    for name, buffer in saved_buffers(model).items():
        if (stored := uncompiled_name(name)) in weights:
            weights[stored] = whole(weights[stored])
        saved = weights.get(stored)
        if not isinstance(saved, Tensor) or isinstance(buffer, nn.UninitializedBuffer):
            continue
        if resizes_buffers or buffer is None or not buffer.numel() or buffer.shape == saved.shape:
            set_buffer(model, name, saved if buffer is None else saved.to(buffer))
    _require_fit(weights_of(model), weights)
    state = model.state_dict()  # this one has the descriptions, and the modules' versions
    for name, own in list(state.items()):
        saved = weights.get(uncompiled_name(name), own)
        # Filling in place takes no room for a second copy of a large model.
        state[name] = fill(own, saved) if is_sharded(own) else whole(saved)
    model.load_state_dict(state)


def add_buffers(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Register the saved buffers that the model itself would register only on seeing data."""
    parts = {uncompiled_name(f"{name}."): part for name, part in model.named_modules()}
    for name, values in saved.items():
        path, _, attribute = name.rpartition(".")
        if (part := parts.get(f"{path}.")) is not None and not hasattr(part, attribute):
            part.register_buffer(attribute, values.clone())


def weightless_parts(model: nn.Module) -> dict[str, str]:
    """Return the classes of parts that a state dict cannot tell apart, such as activations."""
    return {
        uncompiled_name(name): type(part).__name__
        for name, part in model.named_modules()
        if not [*part.children(), *part.parameters(), *part.buffers()]
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor | None]:
    """Return the buffers that belong in the state dict, with None for those not yet set."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in persistent_buffers(module).items()
    }


def copy_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Copy the buffers, so that `set_buffers` can undo a forward pass's change of them."""
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def set_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    for name, values in buffers.items():
        set_buffer(model, name, values)


def set_buffer(model: nn.Module, name: str, values: Tensor) -> None:
    """Set a buffer, in place if possible, since the module may hold views of it."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    buffer = getattr(module, attribute, None)
    if buffer is None:
        device = next(model.parameters(), values).device
        module.register_buffer(attribute, values.to(device, copy=True))
    else:
        assign(buffer, values)


def assign(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor new values, even of another shape or if its elements share memory."""
    if is_sharded(tensor):
        fill(tensor, values)
    elif tensor.shape == values.shape and not _is_expanded(tensor):
        tensor.detach().copy_(values)
    else:
        tensor.data = values.to(tensor.device, tensor.dtype, copy=True).contiguous()


def copy_of(model: nn.Module) -> nn.Module:
    """Copy a model, even one with weight norm or pruning, which `deepcopy` alone refuses."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=False))


def _is_description(name: str, value: object) -> bool:
    """Whether an entry of a state dict describes how the model was built, and is no weight."""
    return name.rpartition(".")[2] == "_metadata" or callable(value)


def _with_pruning_matched(model: nn.Module, weights: State) -> State:
    """Prune the model where the weights are pruned, and give full masks where only it is."""
    weights = dict(weights)
    for name in [name for name, _ in model.named_parameters()]:
        stored = uncompiled_name(name)
        plain = stored.removesuffix(_UNPRUNED)
        if stored in weights:
            continue
        if {stored + _UNPRUNED, stored + _MASK} <= weights.keys():
            path, _, attribute = name.rpartition(".")
            _prune_in_place(model.get_submodule(path), attribute)
        elif plain in weights and plain + _MASK not in weights:
            weights[stored] = weights.pop(plain)
            weights[plain + _MASK] = torch.ones_like(weights[stored])
    return weights


def _prune_in_place(module: nn.Module, name: str) -> None:
    """Prune a parameter and keep the parameters' order, which an optimizer's state relies on."""
    names = [own for own, _ in module.named_parameters(recurse=False)]
    prune.identity(module, name)
    for later in names[names.index(name) + 1 :]:
        parameter = getattr(module, later)
        delattr(module, later)
        module.register_parameter(later, parameter)


def _require_fit(ours: State, theirs: State) -> None:
    def shape(weights: State, name: str) -> object:
        return list(getattr(weights[name], "shape", ())) if name in weights else "absent"

    theirs = {name: value for name, value in theirs.items() if not _is_description(name, value)}
    known = [n for n in ours | theirs if not (n in ours and nn.parameter.is_lazy(ours[n]))]
    if differing := [name for name in known if shape(ours, name) != shape(theirs, name)]:
        details = (f"{n} is {shape(theirs, n)} there and {shape(ours, n)} here" for n in differing)
        raise InputError(f"The saved weights belong to another model: {listing(details, 3)}.")

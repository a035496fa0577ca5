"""Makes a model from the meta device real, without ever holding all of it."""

import copy
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import change_tensors, changes_of
from hpctrain.distributed.shares import fill

# Each round initialises at least so many bytes, and there are at most about twice so many rounds.
_ROUND_BYTES, _ROUNDS = 16 << 20, 32
_REMEDY = "Set it in a method reset_parameters of its module"


def meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers that have no values yet."""
    return {name: one for name, one in _tensors(model).items() if one.is_meta}


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give each tensor on the meta device memory, with any values. Tied ones stay tied."""
    for path, module in model.named_modules():
        if loose := [n for n, v in vars(module).items() if isinstance(v, Tensor) and v.is_meta]:
            raise InputError(
                f"The model's {path}.{loose[0]} lies on the meta device, and is neither a "
                "parameter nor a buffer. Register it as a buffer."
            )
    aliases = _aliases(model)
    change_tensors(model, lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    real = _tensors(model)
    for first, *others in aliases.values():
        for name in others:
            _put(model, name, real[first])


def initialise(model: nn.Module, blueprint: nn.Module, names: Collection[str]) -> None:
    """Give the named tensors of `model` the values that its own initialisation gives them.

    `blueprint` is a copy from before the model was sharded or allocated. Its initialisation is
    run once for each few tensors. The others stay on the meta device and so draw no numbers.
    """
    targets, outlines = _tensors(model), _tensors(blueprint)
    for some in _rounds({name: one for name, one in outlines.items() if name in names}):
        twin = copy.deepcopy(blueprint)
        aliases = _aliases(twin)
        for name in some:
            for alias in aliases[name]:
                _put(twin, alias, _unset(outlines[name]) if alias == name else _tensors(twin)[name])
        _run_initialisers(twin)
        made = _tensors(twin)
        if unset := [name for name in some if _is_unset(made[name])]:
            is_saved = blueprint.state_dict().keys() >= set(unset)
            raise InputError(
                f"The model is built on the meta device, and nothing gives {listing(unset, 4)} a "
                f"value. {_REMEDY}{', or load all weights with init_from' if is_saved else ''}."
            )
        for name in some:
            fill(targets[name], made[name].detach())


def require_repeatable(blueprint: nn.Module, changes: Mapping[str, int]) -> None:
    """Refuse a model whose constructor has changed a weight more often than its initialisers do.

    `changes` are the counts of the model itself, since those of a copy start anew.
    """
    twin = copy.deepcopy(blueprint)
    before = {name: changes_of(one) for name, one in meta_tensors(twin).items()}
    _run_initialisers(twin)
    after = _tensors(twin)
    for name, _ in blueprint.named_parameters():
        if name in before and 0 < changes_of(after[name]) - before[name] < changes[name]:
            raise InputError(
                f"The model's constructor sets {name} by itself, which is lost on the meta device. "
                f"{_REMEDY} or of the model."
            )


def _run_initialisers(model: nn.Module) -> None:
    """Call the methods by which torch's layers and the usual libraries set their weights."""

    def reset(module: nn.Module) -> None:
        names = ["reset_parameters", "_reset_parameters", "init_weights"]
        methods = (getattr(module, name, None) for name in names[: 3 if module is model else 2])
        if (method := next(filter(callable, methods), None)) is not None:
            method()

    try:
        with torch.no_grad():
            model.apply(reset)  # the parts first, as in a constructor
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model's initialisation fails while some of it is on the meta device: {error}. "
            "Let it set each tensor without reading another, or load the weights with init_from."
        ) from None


def _rounds(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    most = max(_ROUND_BYTES, sum(one.nbytes for one in tensors.values()) // _ROUNDS)
    names, size = list[str](), 0
    for name, one in tensors.items():
        if names and size + one.nbytes > most:
            yield names
            names, size = [], 0
        names.append(name)
        size += one.nbytes
    if names:
        yield names


def _unset(outline: Tensor) -> Tensor:
    """Return a real tensor with a value that no initialisation gives."""
    values = torch.full_like(outline, _mark_for(outline), device="cpu", requires_grad=False)
    is_parameter = isinstance(outline, nn.Parameter)
    return nn.Parameter(values, outline.requires_grad) if is_parameter else values


def _is_unset(values: Tensor) -> bool:
    if values.is_meta:
        return True
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    return bool(values.numel() and (values == _mark_for(values)).all())


def _mark_for(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).min


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _aliases(model: nn.Module) -> dict[str, list[str]]:
    """Return all names of each tensor, by its first."""
    found: dict[int, list[str]] = {}
    for name, one in chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        found.setdefault(id(one), []).append(name)
    return {names[0]: names for names in found.values()}


def _put(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, values)

"""What a user's objects were built with, in plain values, so that a resume can tell others apart.

Each value has a key of its own. So one that a later torch adds is absent from older runs, and is
no difference.
"""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain._torch_compat import uncompiled_name
from hpctrain.errors import listing
from hpctrain.optim.gathered import GatheredOptimizer
from hpctrain.runs.folder import DOUBTFUL
from hpctrain.settings.run_spec import RunSpec

Description = dict[str, object]

# Training changes objects, by lazy layers, schedules and callbacks. For each one this has what the
# user last made it, and what a run has left it as, so that only the user's changes count.
_KNOWN: WeakKeyDictionary[object, tuple[Description, Description]] = WeakKeyDictionary()
_OWN_ARGUMENT = "own "  # Starts the key of a value that was passed to the user's own code.
_COUNTERS = ("last_epoch", "verbose")
_MOST_VALUES = 64


def describe_given(spec: RunSpec) -> Description:
    """Of all the objects that the user has passed."""
    found: Description = {}
    for role, thing in _given(spec):
        found |= describe(role, thing)
    return found


@contextmanager
def training(spec: RunSpec) -> Iterator[Description]:
    """Gives `describe_given`. What happens to the objects inside is not the user's doing."""
    try:
        yield describe_given(spec)
    finally:
        for role, thing in _given(spec):
            with suppress(KeyError, TypeError):
                _KNOWN[thing] = _KNOWN[thing][0], _as_it_is(role, thing)


def describe(role: str, thing: object) -> Description:
    found = now = _as_it_is(role, thing)
    with suppress(TypeError):  # it is not hashable, or takes no weak reference
        given, left = _KNOWN.get(thing, (now, now))
        found = given | {k: v for k, v in now.items() if k not in left or repr(left[k]) != repr(v)}
        _KNOWN[thing] = found, now
    # What a user's own code holds may just as well be a device, or the number of epochs.
    trusts_numbers = role.startswith(("loss", "optimizer"))
    described = {}
    for key, value in found.items():
        is_number = key.startswith(_OWN_ARGUMENT) and isinstance(value, int | float)
        is_doubtful = key.startswith((DOUBTFUL, _OWN_ARGUMENT)) and not (
            trusts_numbers and is_number
        )
        name = key.removeprefix(DOUBTFUL).removeprefix(_OWN_ARGUMENT)
        described[f"{DOUBTFUL * is_doubtful}the {role}'s {name}"] = value
    return described


def _given(spec: RunSpec) -> Iterator[tuple[str, object]]:
    """Without the metrics, which may change on a resume."""
    for role, given in {**spec.objects, "transform": spec.transform, "metrics": None}.items():
        if isinstance(given, list | tuple):
            yield from ((f"{role} {number}", thing) for number, thing in enumerate(given, 1))
        elif given is not None:
            yield role, given


def _as_it_is(role: str, thing: object) -> Description:
    is_own = not type(thing).__module__.startswith(("torch.", "hpctrain.", "builtins"))
    others = _other_attributes(thing) if is_own and role in ("loss", "objective") else ()
    return dict(others) | dict(_entries(thing))


def _entries(thing: object) -> Iterator[tuple[str, object]]:
    if isinstance(thing, nn.Module):
        yield from _of_module(thing)
    elif isinstance(thing, Optimizer):
        for number, group in enumerate(thing.param_groups, 1):
            yield from _plain_ones(group, f"{{}} in group {number}")
    elif isinstance(thing, GatheredOptimizer):
        keys = {k: v for k, v in vars(thing).items() if k not in ("comm", "root") and k[0] != "_"}
        yield from _plain_ones(keys, "{}")
    elif isinstance(thing, partial):
        yield from _plain_ones(
            thing.keywords | {str(n): value for n, value in enumerate(thing.args, 1)}, "argument {}"
        )
        yield from _entries(thing.func)
    elif isinstance(thing, FunctionType):
        yield from _of_function(thing)
    elif not isinstance(thing, type | str | None):
        yield from _arguments(thing, "")


def _of_module(module: nn.Module) -> Iterator[tuple[str, object]]:
    # The inner module of a compiled one comes later, and takes its place.
    parts = {uncompiled_name(f"{name}.").strip("."): part for name, part in module.named_modules()}
    yield "number of parts", len(parts)
    frozen = (uncompiled_name(n) for n, p in module.named_parameters() if not p.requires_grad)
    yield "frozen parameters", _short(list(frozen))
    for name, part in parts.items():
        yield f"part {name}" if name else "class", type(part).__name__
        yield from _arguments(part, f"{name}." if name else "")
    if type(module).__module__ == nn.MSELoss.__module__:  # whose buffers are weights of classes
        for name, weights in module.named_buffers():
            yield name, _first_values(weights)
        yield "number of buffers", len(list(module.buffers()))


def _of_function(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Its code may be mended between two attempts, but the numbers bound to it say what it does."""
    parameters = inspect.signature(function).parameters.values()
    bound = {parameter.name: parameter.default for parameter in parameters}
    with suppress(ValueError):  # a variable that it closes over is not set yet
        bound |= inspect.getclosurevars(function).nonlocals
    if function.__name__ == "<lambda>":
        bound["numbers"] = [c for c in function.__code__.co_consts if isinstance(c, int | float)]
    numbers = {name: value for name, value in bound.items() if not isinstance(value, str)}
    yield from _plain_ones(numbers, _OWN_ARGUMENT + "{}")
    if function.__name__ == "<lambda>":  # which has no name to be told apart by
        yield f"{DOUBTFUL}calls", _short(function.__code__.co_names)


def _arguments(thing: object, prefix: str) -> Iterator[tuple[str, object]]:
    """The attributes that are named like the constructor's parameters."""
    attributes = getattr(thing, "__dict__", {})
    kind: type = type(thing)
    kept = {name: attributes[name] for name in _parameter_names(kind) if name in attributes}
    is_of_torch = type(thing).__module__.startswith("torch.")
    yield from _plain_ones(kept, ("" if is_of_torch else _OWN_ARGUMENT) + prefix + "{}")


def _other_attributes(loss: object) -> Iterator[tuple[str, object]]:
    """A user's loss may keep its weights under any name, and a checkpoint may replace them."""
    buffers = dict(loss.named_buffers()) if isinstance(loss, nn.Module) else {}
    kind: type = type(loss)
    for name, value in {**getattr(loss, "__dict__", {}), **buffers}.items():
        if isinstance(value, Tensor) and value.numel() > 1 and value.layout == torch.strided:
            yield DOUBTFUL + name, _first_values(value)
        elif name[0] != "_" and name not in ("training", *_parameter_names(kind)):
            yield from _plain_ones({name: value}, DOUBTFUL + "{}")


def _first_values(tensor: Tensor) -> list[str]:
    return [f"{value:.4g}" for value in tensor.flatten()[:_MOST_VALUES].tolist()]


def _short(names: Sequence[str]) -> str:
    """The first few, and a checksum that stands for the rest."""
    checksum = f" ({zlib.crc32(str(names).encode()):08x})" if len(names) > 4 else ""
    return listing(names, 4) + checksum


@cache
def _parameter_names(kind: type) -> list[str]:
    names: list[str] = []
    for base in kind.__mro__:
        with suppress(KeyError, TypeError, ValueError):
            names += inspect.signature(vars(base)["__init__"]).parameters
    return [name for name in names if name not in _COUNTERS]


def _plain_ones(values: Mapping[str, object], key: str) -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
            value = value.item()
        elif inspect.isroutine(value):
            value = value.__name__
        items = value if isinstance(value, list | tuple) else [value]
        is_plain = all(isinstance(item, int | float | str | None) for item in items)
        if is_plain and len(items) <= _MOST_VALUES:
            yield key.replace("{}", name), value

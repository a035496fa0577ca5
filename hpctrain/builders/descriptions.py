"""What a user's objects were built with, in plain values, so that a resume can tell others apart.

Each value has a key of its own. So one that a later torch adds is absent from older runs, and is
no difference.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain._torch_compat import uncompiled_name
from hpctrain.optim.gathered import GatheredOptimizer
from hpctrain.runs.folder import DOUBTFUL
from hpctrain.settings.run_spec import RunSpec

Description = dict[str, object]

# Training changes these objects, by lazy layers, schedules and callbacks. When one is given again,
# it is still what it was the first time.
_AT_FIRST_SIGHT: WeakKeyDictionary[object, Description] = WeakKeyDictionary()
_COUNTERS = ("last_epoch", "verbose")
_MOST_VALUES = 64


def describe_given(spec: RunSpec) -> Description:
    """Of all the objects that the user has passed."""
    found: Description = {}
    # Metrics may change on a resume.
    for role, given in {**spec.objects, "transform": spec.transform, "metrics": None}.items():
        several = isinstance(given, list | tuple)
        for number, thing in enumerate(given if isinstance(given, list | tuple) else [given], 1):
            found |= describe(f"{role} {number}" if several else role, thing)
    return found


def describe(role: str, thing: object) -> Description:
    found = dict(_entries(thing))
    with suppress(TypeError):  # it is not hashable, or takes no weak reference
        found = _AT_FIRST_SIGHT.setdefault(thing, found)
    # What a user's own code holds may just as well be a device, or the number of epochs.
    doubt = "" if role.startswith(("loss", "optimizer", "objective")) else DOUBTFUL
    described = {}
    for key, value in found.items():
        prefix = doubt if key.startswith(DOUBTFUL) else ""
        described[f"{prefix}the {role}'s {key.removeprefix(DOUBTFUL)}"] = value
    return described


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
    for name, part in parts.items():
        yield f"part {name}" if name else "class", type(part).__name__
        yield from _arguments(part, f"{name}." if name else "")
    if type(module).__module__ == nn.MSELoss.__module__:  # whose buffers are weights of classes
        for name, weights in module.named_buffers():
            yield name, [f"{weight:.4g}" for weight in weights.flatten()[:_MOST_VALUES].tolist()]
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
    yield from _plain_ones(numbers, DOUBTFUL + "{}")


def _arguments(thing: object, prefix: str) -> Iterator[tuple[str, object]]:
    """The attributes that are named like the constructor's parameters."""
    attributes = getattr(thing, "__dict__", {})
    kind: type = type(thing)
    kept = {name: attributes[name] for name in _parameter_names(kind) if name in attributes}
    is_of_torch = type(thing).__module__.startswith("torch.")
    yield from _plain_ones(kept, ("" if is_of_torch else DOUBTFUL) + prefix + "{}")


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

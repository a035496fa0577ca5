"""The classes of a user's objects and their constructors' arguments, for a resume to compare.

Each value has a key of its own. So one that a later torch adds is absent from older runs, and is
no difference. What else decides the loss, such as closures and attributes, is left to the probe
and to the digest of the code.
"""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import listing
from hpctrain.base.torch_compat import uncompiled_name
from hpctrain.optim.gathered import GatheredOptimizer
from hpctrain.runs.hidden_text import Hidden
from hpctrain.settings.run_spec import RunSpec, holds_text

Description = dict[str, object]

# Training changes objects, by lazy layers, schedules and callbacks. For each one this has what the
# user last made it, and what a run has left it as, so that only the user's changes count.
_KNOWN: WeakKeyDictionary[object, tuple[Description, Description]] = WeakKeyDictionary()
# The probe sees what these compute. The arguments of the user's classes there are no sure sign,
# as they may just as well name a device or a log file.
_PROBED = ("model", "objective", "constraint", "transform")
_COUNTERS = ("last_epoch", "verbose")
_MOST_VALUES = 64
_SAMPLED_STEPS = (1, 3, 10, 30, 100, 1000, 10_000)


def describe_given(spec: RunSpec) -> Description:
    """Describe all the objects that the user has passed."""
    found: Description = {}
    for role, thing in _given(spec):
        found |= describe(role, thing)
    return found


@contextmanager
def training(spec: RunSpec) -> Iterator[Description]:
    """Yield `describe_given`. Changes to the objects inside the block are not the user's."""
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
        found = given | {k: v for k, v in now.items() if k not in left or _differ(left[k], v)}
        _KNOWN[thing] = found, now
    return {f"the {role}'s {key}": value for key, value in found.items()}


def describe_made(role: str, given: object, made: Sequence[object]) -> Description:
    """Describe the optimizers or schedulers that a function of the user's has made."""
    found: Description = {}
    if any(map(inspect.isroutine, given if isinstance(given, list | tuple) else [given])):
        for number, thing in enumerate(made, 1):
            entries = {"class": type(thing).__name__, **dict(_entries(role, thing))}
            for group, factor in enumerate(getattr(thing, "lr_lambdas", ()), 1):
                with suppress(Exception):  # A factor need not be defined beyond its run.
                    samples = [f"{float(factor(step)):.6g}" for step in _SAMPLED_STEPS]
                    entries[f"factors in group {group}"] = samples
            found |= {f"the made {role} {number}'s {key}": v for key, v in entries.items()}
    return found


def describe_bound_numbers(spec: RunSpec) -> Description:
    """Describe the numbers in the functions that are given as the loss or an optimizer.

    Runs of checkpoint format 2 have these in their identity, and no probe to stand in for them.
    """
    found: Description = {}
    for role, thing in _given(spec):
        function = thing.func if isinstance(thing, partial) else thing
        if role.startswith(("loss", "optimizer")) and isinstance(function, FunctionType):
            numbers = _numbers(_bound_values(function))
            if function.__name__ == "<lambda>":
                constants = function.__code__.co_consts
                numbers["numbers"] = [one for one in constants if isinstance(one, int | float)]
            found |= {f"the {role}'s {name}": value for name, value in numbers.items()}
    return found


def _bound_values(function: FunctionType) -> dict[str, object]:
    """Return a function's default arguments and the variables of its closure."""
    parameters = inspect.signature(function).parameters.values()
    found = {one.name: one.default for one in parameters if one.default is not one.empty}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not set yet
            found[name] = cell.cell_contents
    return found


def _differ(first: object, second: object) -> bool:
    """Compare two described values. NaN counts as equal to NaN."""
    return first != second if isinstance(first, Hidden) else repr(first) != repr(second)


def _given(spec: RunSpec) -> Iterator[tuple[str, object]]:
    """Yield the user's objects with their roles, except the metrics, which a resume may change."""
    for role, given in {**spec.objects, "transform": spec.transform, "metrics": None}.items():
        if isinstance(given, list | tuple):
            yield from ((f"{role} {number}", thing) for number, thing in enumerate(given, 1))
        elif given is not None:
            yield role, given


def _as_it_is(role: str, thing: object) -> Description:
    found = dict(_entries(role, thing))
    if isinstance(thing, nn.Module) and role in ("loss", "objective"):
        found |= _weights_of_loss(thing)
    return found


def _entries(role: str, thing: object) -> Iterator[tuple[str, object]]:
    if isinstance(thing, nn.Module):
        yield from _of_module(role, thing)
    elif isinstance(thing, Optimizer):
        for number, group in enumerate(thing.param_groups, 1):
            yield from _hiding_text(_plain_ones(group, f"{{}} in group {number}"))
    elif isinstance(thing, GatheredOptimizer):
        keys = {k: v for k, v in vars(thing).items() if k not in ("comm", "root") and k[0] != "_"}
        yield from _hiding_text(_plain_ones(keys, "{}"))
    elif isinstance(thing, partial):
        arguments = thing.keywords | {str(n): value for n, value in enumerate(thing.args, 1)}
        yield from _hiding_text(_plain_ones(arguments, "argument {}"))
        yield from _entries(role, thing.func)
    elif not (isinstance(thing, type | str | None) or inspect.isroutine(thing)):
        yield from _arguments(role, thing, "")


def _of_module(role: str, module: nn.Module) -> Iterator[tuple[str, object]]:
    # The inner module of a compiled one comes later, and takes its place.
    parts = {uncompiled_name(f"{name}.").strip("."): part for name, part in module.named_modules()}
    yield "number of parts", len(parts)
    frozen = (uncompiled_name(n) for n, p in module.named_parameters() if not p.requires_grad)
    yield "frozen parameters", _short(list(frozen))
    for name, part in parts.items():
        yield f"part {name}" if name else "class", type(part).__name__.removeprefix("FSDP")
        yield from _arguments(role, part, f"{name}." if name else "")


def _weights_of_loss(loss: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield a loss's buffers, such as class weights. A checkpoint would hide their changes."""
    is_of_torch = type(loss).__module__ == nn.MSELoss.__module__
    for name, values in loss.named_buffers(recurse=is_of_torch):
        if is_of_torch or (values.numel() <= _MOST_VALUES and not values.is_sparse):
            yield name, _first_values(values)
    if is_of_torch:
        yield "number of buffers", len(list(loss.buffers()))


def _arguments(role: str, thing: object, prefix: str) -> Iterator[tuple[str, object]]:
    """Yield the attributes that are named like the constructor's parameters."""
    attributes = getattr(thing, "__dict__", {})
    kind: type = type(thing)
    kept = {name: attributes[name] for name in _parameter_names(kind) if name in attributes}
    entries = _plain_ones(kept, prefix + "{}")
    if kind.__module__.startswith("torch."):
        yield from entries
    elif role == "loss":
        yield from ((key, value) for key, value in entries if isinstance(value, int | float))
    elif role not in _PROBED:
        yield from _hiding_text(entries)


def _numbers(values: Mapping[str, object]) -> Description:
    """Select the numbers and tuples of numbers. A list may be a log, and text a file's name."""
    fixed = {name: value for name, value in values.items() if not isinstance(value, list)}
    return {name: value for name, value in _plain_ones(fixed, "{}") if not holds_text(value)}


def _hiding_text(entries: Iterator[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    return ((key, Hidden(value) if holds_text(value) else value) for key, value in entries)


def _first_values(tensor: Tensor) -> list[str]:
    return [f"{value:.4g}" for value in tensor.flatten()[:_MOST_VALUES].tolist()]


def _short(names: Sequence[str]) -> str:
    """List the first few names, with a checksum that stands for the rest."""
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

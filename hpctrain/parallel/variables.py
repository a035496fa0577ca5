"""The variables that the user's code can reach: attributes, closures, globals and their contents.

Python keeps state in many places that no state dict shows. This module finds those places, so that
a trial call can be undone, and so that a value that a callback has set can be set again elsewhere.
"""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from hpctrain.base.torch_compat import buffer_table, local_part
from hpctrain.models.state import assign
from hpctrain.parallel.bytecode import words_in
from hpctrain.parallel.variable_holders import (
    ABSENT,
    MOST_ITEMS,
    Holder,
    ModuleHolder,
    are_same,
    fixed_parts,
    holder_of,
)

Path = tuple[str | int, ...]  # the keys that lead from a root to a variable

# Anything larger is taken for data, which would cost too much to follow.
_MOST_BYTES, _DEEPEST = 1 << 20, 8
_TORCHS_OWN = frozenset(vars(nn.Module()))  # the attributes of every module
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class Variables:
    """The variables that the roots lead to now, each under the first path that reaches it.

    Attributes:
        functions: The user's functions and methods that the roots lead to.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.functions: dict[Path, FunctionType] = {}
        self._things: dict[Path, object] = {}
        self._holders: dict[Path, Holder] = {}
        self._arrays: dict[int, Tensor | np.ndarray] = {}
        self._generators: list[Any] = []
        self._modules: list[nn.Module] = []
        seen: dict[int, object] = {}
        waiting: deque[tuple[Path, object, int]] = deque(((n,), r, 0) for n, r in roots.items())
        while waiting:
            path, thing, depth = waiting.popleft()
            if is_plain(thing) or id(thing) in seen or depth > _DEEPEST:
                continue
            seen[id(thing)] = thing
            for key, item in self._enter(path, thing):
                waiting.append(
                    ((*path, key), item, 0 if isinstance(item, nn.Module) else depth + 1)
                )

    @property
    def paths(self) -> list[Path]:
        """The paths of the objects that hold variables, in the order of `read`."""
        return list(self._holders)

    @cached_property
    def words(self) -> set[str]:
        """The names and the constant texts in the user's functions."""
        return {word for one in self.functions.values() for word in words_in(one.__code__)}

    def is_named(self, path: Path) -> bool:
        """Return false for what merely lies in a file that the user's functions refer to."""
        keys = (k for n, k in enumerate(path) if isinstance(self._things.get(path[:n]), ModuleType))
        return all(key in self.words for key in keys)

    def plain_values(self) -> dict[Path, object]:
        """Return all variables that are plain now, except those that every torch module has."""
        return {
            (*path, key): value
            for path, holder in self._holders.items()
            for key, value in holder.read().items()
            if is_plain((key, value))
            and not (isinstance(holder, ModuleHolder) and key in _TORCHS_OWN)
        }

    def read(self) -> list[dict[Any, object]]:
        """Return the objects that the variables hold now, for `changes_since`."""
        return [holder.read() for holder in self._holders.values()]

    def changes_since(self, before: list[dict[Any, object]]) -> tuple[dict[Path, object], bool]:
        """Return the variables with new plain values, and whether any has a new other object.

        A value that changed beside such an object may be the key of a cache, and is wrong without
        it. So it is left out.
        """
        changes: dict[Path, object] = {}
        has_new_objects = False
        for (path, holder), old in zip(self._holders.items(), before, strict=True):
            new = holder.read()
            if are_same(old, new) or (holder.is_list and len(old) != len(new)):
                continue  # a list that grows is a log
            changed = {key: item for key, item in new.items() if item is not old.get(key, ABSENT)}
            if all(map(is_plain, changed.items())):
                changes |= {(*path, key): value for key, value in changed.items()}
            else:
                has_new_objects = True
        return changes, has_new_objects

    def changed_apart_from_caches(self, before: list[dict[Any, object]]) -> list[Path]:
        """Return the user's variables with other plain values, whose owner has no new object.

        The owner is the module, object or function that holds a variable, or its dict or list.
        """
        now, changed, with_caches = self.plain_values(), [], set()
        for (path, holder), old in zip(self._holders.items(), before, strict=True):
            new, owner = holder.read(), path
            while isinstance(self._things.get(owner), dict | list | deque):
                owner = owner[:-1]
            if type(self._things.get(owner)).__module__.startswith("hpctrain."):
                continue
            if holder.is_list and len(old) != len(new):
                with_caches.add(owner)
            for key, item in new.items():
                was = old.get(key, ABSENT)
                if not is_plain(item) and item is not was:
                    with_caches.add(owner)
                elif (*path, key) in now and not (is_plain(was) and item == was):
                    changed.append((owner, (*path, key)))
        return [path for owner, path in changed if owner not in with_caches]

    def get(self, paths: Iterable[Path]) -> dict[Path, object]:
        """Return the values of the variables at `paths` that still exist and are plain."""
        held = {
            path: self._holders[path[:-1]].read() for path in paths if path[:-1] in self._holders
        }
        values = {path: content.get(path[-1], ABSENT) for path, content in held.items()}
        return {path: value for path, value in values.items() if is_plain(value)}

    def write(self, values: Mapping[Path, object]) -> None:
        """Set the given variables, except where their holder does not exist on this rank."""
        for path, value in values.items():
            if (holder := self._holders.get(path[:-1])) and is_plain(value):
                holder.write(path[-1], value)

    def seed(self, seed: int) -> None:
        """Seed the generators that the user's code has made for itself."""
        for generator in self._generators:
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)

    @contextmanager
    def generators_preserved(self) -> Iterator[None]:
        """Undo the draws that are made inside."""
        states = list(map(_state_of, self._generators))
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _set_state(generator, state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever is done inside to the variables, tensors and generators."""
        arrays = [(array, _copy_of(array)) for array in self._arrays.values()]
        contents = self.read()
        buffers = [(table, dict(table)) for table in map(buffer_table, self._modules)]
        try:
            with self.generators_preserved():
                yield
        finally:
            for holder, content in zip(self._holders.values(), contents, strict=True):
                holder.restore(content)
            for table, registered in buffers:
                table.clear()
                table.update(registered)
            for array, values in arrays:
                _put_back(array, values)

    def _enter(self, path: Path, thing: object) -> list[tuple[Any, object]]:
        """Record an object, and return the keys and objects that it leads to."""
        if isinstance(thing, Tensor | np.ndarray):
            if is_dense(thing) and thing.nbytes <= _MOST_BYTES:
                self._arrays[id(thing)] = local_part(thing) if isinstance(thing, Tensor) else thing
            return []
        if isinstance(thing, _GENERATORS):
            if not isinstance(thing, random.SystemRandom):
                self._generators.append(thing)
            return []
        further = fixed_parts(thing)
        if isinstance(thing, nn.Module) and not isinstance(thing, ScriptModule):
            self._modules.append(thing)
        if isinstance(thing, nn.Module):
            own = [*thing.parameters(recurse=False), *thing.buffers(recurse=False)]
            self._arrays |= {id(tensor): local_part(tensor) for tensor in own if is_dense(tensor)}
        if holder := holder_of(thing):
            self._holders[path], self._things[path] = holder, thing
            if isinstance(thing, FunctionType):
                self.functions[path] = thing
            passed_over = _TORCHS_OWN if isinstance(thing, nn.Module) else ()
            items = holder.read().items()
            further += [(k, item) for k, item in items if is_plain(k) and k not in passed_over]
        return further


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= MOST_ITEMS and all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)


def is_dense(array: Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and array.dtype.kind in "biufc"
    return array.layout == torch.strided and not (array.is_meta or nn.parameter.is_lazy(array))


def _copy_of(array: Tensor | np.ndarray) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()


def _put_back(array: Tensor | np.ndarray, values: Any) -> None:
    if isinstance(array, np.ndarray):
        if array.tobytes() != values.tobytes():  # it may be mapped from a file
            array[...] = values
    elif not array.equal(values):
        assign(array, values)


def _state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)

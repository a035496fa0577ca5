"""Lets a model start on its first layers while the weights of later ones are on their way.

A parameter that is not there yet has another class, so that any function of torch that is given it
waits first. That holds wherever the model keeps it, where a hook on its module would miss some.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hpctrain.base.torch_compat import (
    changes_of,
    copy_each,
    has_compiled,
    outside_transforms,
    past_subclasses,
)

_ABOUT_NO_VALUE = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")}
_waits: dict[int, Callable[[], None]] = {}  # by the id of each parameter that is late


class _Late(nn.Parameter):
    """The class that a parameter has while its new values are on their way."""

    def __new__(cls, *arguments: Any) -> Any:
        return nn.Parameter(*arguments)  # a copy of a late one is not late

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: Sequence[object] = (), keywords: Any = None
    ) -> Any:
        if function in _ABOUT_NO_VALUE:
            with past_subclasses():
                return function(*arguments)
        for tensor in _tensors_among(arguments, keywords):
            if wait := _waits.get(id(tensor)):
                wait()
        return function(*arguments, **(keywords or {}))


class _FirstUses(TorchFunctionMode):
    """Records for each storage the first tensor through which a torch function has used it."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[int, int] = {}

    def __torch_function__(
        self, function: Any, _: object, arguments: Sequence[object] = (), keywords: Any = None
    ) -> Any:
        if function not in _ABOUT_NO_VALUE:
            for tensor in _tensors_among(arguments, keywords):
                with suppress(RuntimeError):  # sparse ones and those of torch.func have no storage
                    self._first.setdefault(tensor.untyped_storage().data_ptr(), id(tensor))
        return function(*arguments, **(keywords or {}))

    def is_first(self, tensor: Tensor) -> bool:
        return self._first.get(tensor.untyped_storage().data_ptr()) == id(tensor)


def _tensors_among(arguments: Iterable[object], keywords: Any = None) -> Iterator[Tensor]:
    for argument in chain(arguments, keywords.values()) if keywords else arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple | list):
            yield from _tensors_among(argument)


class WeightPrefetch:
    """Copies a model's new weights into its parameters as they arrive, bucket by bucket.

    Compiled code and old views read a parameter without a wait. So one forward pass is watched
    with all values in place, and only the parameters that it first uses by themselves may be late.

    Args:
        receive: Waits for the next part, and gives the numbers of the parameters that it completes.
        sources: Where each parameter's new values then lie.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sources: Sequence[Tensor],
        receive: Callable[[], Sequence[int]],
    ) -> None:
        self._parameters, self._sources, self._receive = parameters, sources, receive
        self._may_be_late: set[int] | None = None
        self._watch: _FirstUses | None = None
        self._wants_to_watch = False
        self._missing: set[int] = set()
        self._lock = threading.RLock()  # a loader's thread may call the model too
        self.accept_changes()

    @property
    def runs_ahead(self) -> bool:
        return bool(self._may_be_late) and not has_compiled()

    def expect(self, numbers: Iterable[int], may_run_ahead: bool) -> None:
        """Mark these parameters as late, and wait at once for any that may not be late."""
        self._missing = set(numbers)
        self._wants_to_watch = may_run_ahead and self._may_be_late is None and not has_compiled()
        late = self._may_be_late if self._may_be_late and self.runs_ahead else set()
        self._wait_until(self._missing - late)
        for number in self._missing:
            parameter = self._parameters[number]
            # Should anything read it all the same, the loss will be NaN and not slightly wrong.
            parameter.detach().fill_(math.nan)
            _waits[id(parameter)] = partial(self._wait_until, {number})
            parameter.__class__ = _Late

    def accept_changes(self) -> None:
        """Take the parameters' current values as the baseline for `were_changed`."""
        with past_subclasses():
            self._changes = list(map(changes_of, self._parameters))

    def were_changed(self) -> bool:
        """Return whether a parameter was changed in place since it arrived. None may be late."""
        return self._changes != list(map(changes_of, self._parameters))

    def begin_forward_pass(self) -> None:
        if self._wants_to_watch:
            self._watch, self._wants_to_watch = _FirstUses().__enter__(), False

    def end_forward_pass(self) -> None:
        watch = self._watch
        self.wait_for_weights()
        if watch:
            plain = (pair for pair in enumerate(self._parameters) if type(pair[1]) is nn.Parameter)
            self._may_be_late = {number for number, one in plain if watch.is_first(one)}

    def wait_for_weights(self) -> None:
        """Wait until every parameter is a plain one again, with its new values."""
        if self._watch:
            self._watch.__exit__(None, None, None)
            self._watch = None
        self._wait_until(set(self._missing))

    def _wait_until(self, wanted: set[int]) -> None:
        with self._lock, outside_transforms(), past_subclasses(), torch.no_grad():
            while not wanted.isdisjoint(self._missing):
                numbers = self._receive()
                arrived = [self._parameters[number] for number in numbers]
                copy_each(arrived, [self._sources[number] for number in numbers])
                self._missing.difference_update(numbers)
                for number in numbers:
                    self._changes[number] = changes_of(self._parameters[number])
                for parameter in arrived:
                    if _waits.pop(id(parameter), None):
                        parameter.__class__ = nn.Parameter

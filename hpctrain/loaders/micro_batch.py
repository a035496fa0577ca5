"""From a batch in any of the forms that users bring to tensors that the model and loss take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.data.fields import lengths_name
from hpctrain.errors import InputError, near_choices
from hpctrain.loaders.targets import spread, without_missing
from hpctrain.models.scaled import as_tuple

_PLAIN_FLOATS = (torch.float16, torch.float32, torch.float64)


class MicroBatch(NamedTuple):
    """Rows that go through the model at once. There is one weight, or None, for each target."""

    inputs: tuple[Any, ...]
    targets: tuple[Any, ...]
    weights: tuple[Any, ...]
    rows: int

    def map(self, change: Any, rows: int | None = None) -> "MicroBatch":
        inputs, targets, weights = (
            tuple(None if value is None else change(value) for value in values)
            for values in self[:3]
        )
        return MicroBatch(inputs, targets, weights, self.rows if rows is None else rows)

    def as_batch(self) -> tuple[tuple[Any, ...], Any]:
        """The form that users see: the inputs, and the target or a tuple of several."""
        return self.inputs, self.targets[0] if len(self.targets) == 1 else self.targets


@dataclass(frozen=True)
class FieldRoles:
    """The names of a batch's members. Without targets, it describes data to predict on."""

    inputs: tuple[str, ...]
    targets: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()

    def split(self, batch: Any, rows: int = 0) -> MicroBatch:
        if isinstance(batch, Mapping):
            return self._by_name(batch, rows)
        members = [member for member in as_tuple(batch) if not _is_text(member)]
        ins, outs = len(self.inputs), len(self.targets)
        if members and not outs:
            nested = isinstance(members[0], tuple | list)
            return MicroBatch(tuple(members[0] if nested else members[:ins]), (), (), rows)
        if len(members) == 2 + bool(self.weights):
            groups = [as_tuple(member) for member in members]
        elif len(members) == ins + outs + len(self.weights):
            groups = [
                tuple(m) for m in (members[:ins], members[ins:][:outs], members[ins + outs :])
            ]
        else:
            hint = (
                "Give them together, as in fit((x, y)), and convert text or objects to numbers."
                if len(members) < 2 + bool(self.weights)
                else "Group several inputs, as in ((a, b), y). If a third member holds weights, "
                "set weights='w'."
            )
            raise InputError(
                f"The data has {len(members)} member(s) of numbers, where (inputs, target"
                f"{', weights' * bool(self.weights)}) is expected. {hint}"
            )
        inputs, targets, weights = (*groups, ())[:3]
        return MicroBatch(inputs, targets, _one_each(weights, len(targets)), rows)

    def _by_name(self, batch: Mapping[str, Any], rows: int) -> MicroBatch:
        try:
            inputs = tuple([batch[name] for name in self.inputs])
            targets = tuple([batch[name] for name in self.targets])
            weights = _one_each(tuple([batch[name] for name in self.weights]), len(targets))
        except KeyError as missing:
            name = missing.args[0]
            raise InputError(
                f"The data has no field {name!r}. {near_choices(name, batch)}"
            ) from None
        for index, name in enumerate(self.targets):
            if (lengths := batch.get(lengths_name(name))) is not None:
                masked = _without_padding(targets[index], lengths, weights[index])
                weights = (*weights[:index], masked, *weights[index + 1 :])
        return MicroBatch(inputs, targets, weights, rows)


@dataclass(frozen=True)
class Conversion:
    """Floats take the model's dtype. Integers stay, unless they are targets of a regression."""

    dtype: torch.dtype
    float_targets: bool = False
    nan_as_missing: bool = False

    def tensors(self, part: MicroBatch) -> MicroBatch:
        inputs = tuple([self._tensor(values) for values in part.inputs])
        targets = tuple([self._tensor(values, self.float_targets) for values in part.targets])
        weights = tuple([w if w is None else self._tensor(w, True) for w in part.weights])
        return MicroBatch(inputs, targets, weights, part.rows)

    def masked(self, part: MicroBatch) -> MicroBatch:
        if not part.targets or (not self.nan_as_missing and all(w is None for w in part.weights)):
            return part
        if any(w is not None and bool((w < 0).any()) for w in part.weights):
            raise InputError("A weight is negative. Weights must be 0 or more.")
        pairs = zip(part.targets, part.weights, strict=True)
        targets, weights = zip(
            *(without_missing(*p, self.nan_as_missing) for p in pairs), strict=True
        )
        return MicroBatch(part.inputs, targets, weights, part.rows)

    def _tensor(self, values: Any, to_float: bool = False) -> Any:
        if isinstance(values, np.ndarray):
            values = _from_array(values)
        elif isinstance(values, Tensor):
            values = values.detach()
        else:
            return values
        dtype = values.dtype
        if dtype.is_complex:
            dtype = torch.complex128 if self.dtype == torch.float64 else torch.complex64
        elif to_float or dtype in _PLAIN_FLOATS:
            dtype = self.dtype
        # Always a copy in torch's own memory: the rounding of a matrix product depends on the
        # alignment, and a model or transform that works in place must not change the data.
        return values.clone() if dtype is values.dtype else values.to(dtype)


def _from_array(array: np.ndarray) -> Tensor:
    kind = array.dtype.kind
    if kind not in "fiubc":
        raise InputError(f"A model takes numbers, and the data holds {array.dtype}, such as text.")
    if kind == "u" and array.itemsize > 1:  # torch computes little with these
        array = array.astype(np.int64)
    elif not (array.flags.behaved and array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _one_each(weights: tuple[Any, ...], targets: int) -> tuple[Any, ...]:
    return weights if len(weights) == targets else (weights or (None,))[:1] * targets


def _without_padding(target: Any, lengths: Any, weights: Any) -> Tensor:
    real = torch.arange(target.shape[1]) < torch.as_tensor(lengths).reshape(-1, 1)
    if weights is None:
        return real
    return spread(real, target.shape) * spread(torch.as_tensor(weights), target.shape)


def _is_text(member: Any) -> bool:
    if isinstance(member, np.ndarray):
        return member.dtype.kind in "OSUT"
    return isinstance(member, tuple | list) and bool(member) and isinstance(member[0], str | bytes)


def on_device(
    steps: Iterator[list[MicroBatch]], device: torch.device
) -> Iterator[list[MicroBatch]]:
    """On a GPU, each step's rows are copied from pinned memory while the step before computes."""
    return steps if device.type == "cpu" else _copied_ahead(steps, device)


def _copied_ahead(
    steps: Iterator[list[MicroBatch]], device: torch.device
) -> Iterator[list[MicroBatch]]:
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.to(device) if hasattr(value, "to") else value
        with torch.cuda.stream(copying):
            sent = (value.pin_memory() if value.is_cpu else value).to(device, non_blocking=True)
        sent.record_stream(computing)
        return sent

    ready = None
    for parts in steps:
        computing.wait_stream(copying)
        upcoming = [part.map(send) for part in parts]
        if ready is not None:
            yield ready
        ready = upcoming
    if ready is not None:
        computing.wait_stream(copying)
        yield ready

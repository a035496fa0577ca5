"""Splits a user's batch into inputs, targets and weights, and converts them to tensors."""

import sys
from collections import UserDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError, near_choices
from hpctrain.cluster.copy_ahead import CopyAhead, CopyTensor
from hpctrain.cluster.device import devices_in_use
from hpctrain.data.fields import lengths_name, rows_name
from hpctrain.loaders.nested import is_graph, map_nested
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.loaders.weights import spread, without_missing, without_padding
from hpctrain.models.ensemble import members_of
from hpctrain.models.field_layout import UnusableRows
from hpctrain.models.scaled import ScaledModel, Value, Values, as_tuple

NEXT = " (next)"  # Ends the name of a target or weight that, with a window, is an input too.
EVERY = range(sys.maxsize)  # Holds every position, for `exact_inputs` and `exact_targets`.
_PLAIN_FLOATS = (torch.float16, torch.float32, torch.float64)


class SlicePosition(NamedTuple):
    """The position of a micro-batch in its step: its slice, and its first row's slot."""

    part: int = 0
    slot: int = 0


STAND_IN = SlicePosition(-1, -1)  # of rows that only keep a rank in step with the others


class MicroBatch(NamedTuple):
    """Rows that go through the model at once. There is one weight, or None, for each target.

    Attributes:
        place: The position in the step. It is set with `slices`, and if each row is a micro-batch.
    """

    inputs: Values
    targets: Values
    weights: Values
    rows: int
    place: SlicePosition = SlicePosition()

    def members(self) -> list[Value]:
        return [m for m in (*self.inputs, *self.targets, *self.weights) if m is not None]

    def map(self, change: Callable[[Value], Value], rows: int | None = None) -> "MicroBatch":
        """Return the batch with `change` applied to each member, and with `rows` if given."""

        def changed(members: Values) -> Values:
            return tuple([None if member is None else change(member) for member in members])

        rows = self.rows if rows is None else rows
        members = changed(self.inputs), changed(self.targets), changed(self.weights)
        return MicroBatch(*members, rows, self.place)

    def as_batch(self) -> tuple[Values, Value]:
        """Return the form that users see: the inputs, and the target or a tuple of several."""
        return self.inputs, self.targets[0] if len(self.targets) == 1 else self.targets


Steps = Iterator[list[MicroBatch]]  # one rank's micro-batches, possibly none, for each step


@dataclass(frozen=True)
class FieldRoles:
    """The names of a batch's members. Without targets, it describes data to predict on."""

    inputs: tuple[str, ...]
    targets: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()

    def split(self, batch: object, rows: int = 0) -> MicroBatch:
        """Split a batch into roles: a mapping by its keys, and anything else by position."""
        if isinstance(batch, Mapping):
            return self._by_name(batch, rows)
        members = tuple(member for member in as_tuple(batch) if not _is_text(member))
        inputs_end = len(self.inputs)
        if members and not self.targets:
            is_nested = isinstance(members[0], tuple | list)
            return MicroBatch(
                tuple(members[0]) if is_nested else members[:inputs_end], (), (), rows
            )
        targets_end, roles = inputs_end + len(self.targets), 3 if self.weights else 2
        if len(members) == roles:
            inputs, targets = as_tuple(members[0]), as_tuple(members[1])
            weights = as_tuple(members[2]) if self.weights else ()
        elif len(members) == targets_end + len(self.weights):
            inputs, targets = members[:inputs_end], members[inputs_end:targets_end]
            weights = members[targets_end:]
        else:
            hint = (
                "Give them together, as in fit((x, y)), and convert text or objects to numbers."
                if len(members) < roles
                else "Group several inputs, as in ((a, b), y). If a third member holds weights, "
                "set weights='w'."
            )
            form = "(inputs, target, weights)" if self.weights else "(inputs, target)"
            raise InputError(
                f"The data has {len(members)} member(s) of numbers, where {form} is expected. "
                f"{hint}"
            )
        return MicroBatch(inputs, targets, one_each(weights, len(targets)), rows)

    def _by_name(self, batch: Mapping[str, Value], rows: int) -> MicroBatch:
        field = batch.__getitem__
        try:
            inputs, targets = tuple(map(field, self.inputs)), tuple(map(field, self.targets))
            weights = one_each(tuple(map(field, self.weights)), len(targets))
        except KeyError as missing:
            name = missing.args[0]
            raise InputError(
                f"The data has no field {name!r}. {near_choices(name, batch)}"
            ) from None
        for index, name in enumerate(self.targets):
            if (lengths := batch.get(lengths_name(name))) is None:
                continue
            if (owners := batch.get(rows_name(name))) is None:
                fitted = without_padding(targets[index].shape, lengths, weights[index])
            elif (
                self.weights and rows_name(one_each(self.weights, len(targets))[index]) not in batch
            ):
                fitted = weights[index][owners]
            else:
                continue
            weights = (*weights[:index], fitted, *weights[index + 1 :])
        return MicroBatch(inputs, targets, weights, rows)


class Unsplit(FieldRoles):
    """Roles that leave a batch as `collate_fn` made it, as the only input."""

    def split(self, batch: object, rows: int = 0) -> MicroBatch:
        return MicroBatch((batch,), (), (), rows)


class WholeMappings(FieldRoles):
    """Roles that pass on a mapping from `collate_fn` whole, for a model that takes one."""

    def _by_name(self, batch: Mapping[str, Value], rows: int) -> MicroBatch:
        return MicroBatch((batch,), (), (), rows)


@dataclass(frozen=True)
class Conversion:
    """The rules by which a micro-batch becomes tensors of the types that the model takes.

    Floats take the model's dtype. Integers stay, unless they are targets of a regression.
    The inputs and targets at the `exact` positions keep all their digits instead. Without `masks`,
    targets and weights stay as they are where a target is missing. `unusable_rows` finds the rows
    whose targets count as missing because of their inputs.
    """

    dtype: torch.dtype
    float_targets: bool = False
    nan_as_missing: bool = False
    exact_inputs: Container[int] = ()
    exact_targets: Container[int] = ()
    masks: bool = True
    unusable_rows: UnusableRows | None = None

    def for_model(self, scaled: ScaledModel) -> "Conversion":
        """Return the rules that a model needs.

        Those fields stay exact from which the model subtracts a mean before it rounds.
        """
        members = members_of(scaled)
        inputs, targets = (
            [
                index
                for scales in each
                for index, scale in enumerate(scales)
                if scale and scale.is_wide
            ]
            for each in ([m.input_scales for m in members], [m.target_scales for m in members])
        )
        unusable = scaled.layout.unusable_rows() if scaled.layout else None
        return replace(self, exact_inputs=inputs, exact_targets=targets, unusable_rows=unusable)

    def tensors(self, raw: MicroBatch) -> MicroBatch:
        """Return a copy of the batch as tensors of the right types."""
        inputs, targets = [], []
        for index, values in enumerate(raw.inputs):
            inputs.append(self._tensor(values, False, index in self.exact_inputs))
        for index, values in enumerate(raw.targets):
            targets.append(self._tensor(values, self.float_targets, index in self.exact_targets))
        weights = [w if w is None else self._tensor(w, True, False) for w in raw.weights]
        return MicroBatch(tuple(inputs), tuple(targets), tuple(weights), raw.rows, raw.place)

    def with_rounded_targets(self, exact: MicroBatch) -> MicroBatch:
        """Round the targets of a batch that kept them all exact, as `tensors` would have."""
        targets = list(exact.targets)
        for index, values in enumerate(targets):
            if index not in self.exact_targets:
                targets[index] = map_nested(lambda t: t.to(self._type(t, False, False)), values)
        return exact._replace(targets=tuple(targets))

    def masked(self, batch: MicroBatch) -> MicroBatch:
        """Return the batch with a weight and a value of zero wherever a target is missing."""
        if self.unusable_rows and batch.inputs and batch.targets:
            batch = self._without_rows(batch, self.unusable_rows(batch.inputs))
        has_gaps = self.nan_as_missing
        for given in batch.weights:
            if given is not None:
                has_gaps = True
        if not (has_gaps and self.masks):
            return batch
        targets, weights = list(batch.targets), list(batch.weights)
        for i, target in enumerate(targets):
            targets[i], weights[i] = without_missing(target, weights[i], self.nan_as_missing)
        return MicroBatch(batch.inputs, tuple(targets), tuple(weights), batch.rows, batch.place)

    def dtypes(self, stored: MicroBatch) -> MicroBatch:
        """Return the types that `tensors` gives to members of the numpy or torch types `stored`."""

        def empty(dtype: np.dtype | torch.dtype) -> Value:
            if isinstance(dtype, torch.dtype):
                return torch.empty(0, dtype=dtype)
            return np.empty(0, dtype)

        return self.tensors(stored.map(empty)).map(lambda tensor: tensor.dtype)

    def _without_rows(self, batch: MicroBatch, unusable: Sequence[Tensor | None]) -> MicroBatch:
        """Mark some rows of each target as missing: by NaN if that is understood, or by weights."""
        targets, weights = list(batch.targets), list(batch.weights)
        for index, rows in enumerate(unusable):
            if rows is None:
                continue
            target, given = targets[index], weights[index]
            is_unusable = spread(rows, target.shape)
            if self.nan_as_missing and target.is_floating_point():
                targets[index] = target.masked_fill(is_unusable, torch.nan)
            elif given is None:
                weights[index] = (~rows).to(self.dtype)
            else:
                weights[index] = spread(given, target.shape).masked_fill(is_unusable, 0)
        return batch._replace(targets=tuple(targets), weights=tuple(weights))

    def _tensor(self, values: Value, to_float: bool, exact: bool) -> Value:
        if isinstance(values, np.ndarray):
            values = _from_array(values)
        elif isinstance(values, Tensor):
            values = values.detach()
        else:
            return map_nested(lambda inner: inner.to(self._type(inner, False, exact)), values)
        dtype = values.dtype
        if dtype is not self.dtype:
            dtype = self._type(values, to_float, exact)
        # Always a copy in torch's own memory: the rounding of a matrix product depends on the
        # alignment, and a model or transform that works in place must not change the data.
        return values.clone() if dtype is values.dtype else values.to(dtype)

    def _type(self, values: Tensor, to_float: bool, exact: bool) -> torch.dtype:
        dtype = values.dtype
        if dtype.is_complex:
            return torch.complex128 if self.dtype == torch.float64 else torch.complex64
        if not (to_float or dtype in _PLAIN_FLOATS):
            return dtype
        own = dtype if dtype.is_floating_point else torch.float64
        return torch.promote_types(own, self.dtype) if exact else self.dtype


def unmasked(values: Value) -> Value:
    """Replace a masked array's masked values by NaN, since numpy and torch would uncover them."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)


def _from_array(array: np.ndarray) -> Tensor:
    if type(array) is not np.ndarray:
        array = unmasked(array)
    kind = array.dtype.kind
    if kind not in "fiubc":
        raise InputError(f"A model takes numbers, and the data holds {array.dtype}, such as text.")
    if kind == "u" and array.itemsize > 1:  # torch computes little with these
        array = array.astype(np.int64)
    elif not (array.flags.behaved and array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def one_each(weights: Values, targets: int) -> Values:
    """Return one weight for each target: its own, the one that all share, or None."""
    if len(weights) == targets:
        return weights
    return (weights[0] if weights else None,) * targets


def _is_text(member: object) -> bool:
    if isinstance(member, np.ndarray):
        return member.dtype.kind in "OSUT"
    return isinstance(member, tuple | list) and bool(member) and isinstance(member[0], str | bytes)


def on_device(steps: Steps, device: torch.device) -> Steps:
    """Move the steps to the device. A GPU gets them from pinned memory, beside its other work."""

    def move(micro_batches: list[MicroBatch], copy: CopyTensor) -> list[MicroBatch]:
        return [one.map(partial(_moved, copy, device)) for one in micro_batches]

    if device.type != "cpu":
        return CopyAhead(steps, move, device)
    if len(devices_in_use()) > 1:  # The data may lie on a GPU.
        return (move(step, Tensor.cpu) for step in steps)
    return steps


def moved_to(device: torch.device, batch: MicroBatch) -> MicroBatch:
    """Return one micro-batch on the device."""
    return next(on_device(iter([[batch]]), device))[0]


def prepare_next(steps: Steps) -> None:
    """Read, transform and copy the next step for a GPU, and leave the generators as they are."""
    if isinstance(steps, CopyAhead):
        with borrowing_generators():
            steps.prepare()


def _moved(copy: CopyTensor, device: torch.device, value: Value) -> Value:
    if isinstance(value, Tensor) or not hasattr(value, "to"):
        return map_nested(copy, value)
    if is_graph(value) or isinstance(value, UserDict):  # Their own `to` would make the host wait.
        value = map_nested(copy, value)
    return value.to(device)  # It knows best what else has to move.

"""Keeps what a slice computes, and leaves behind, from depending on the slices beside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing
from hpctrain.distributed.broadcast import byte_view, digest
from hpctrain.distributed.group import Group
from hpctrain.distributed.ordered_sum import exact_parts, rounded_sum
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_place
from hpctrain.loaders.to_host import to_host, to_host_later
from hpctrain.models.state import saved_buffers, set_buffers
from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import Term

_Packed = tuple[torch.Size, torch.dtype, np.ndarray]  # pickling a tensor takes far longer


class _Noted(NamedTuple):
    """What the host needs to know of a rank's slices."""

    totals: list[Tensor]
    weights: list[Tensor | float]
    differs: dict[str, Tensor | bool]
    buffers: dict[str, Tensor]  # those that are expected to differ


class Slices:
    """Starts each micro-batch of a step from the step's buffers and from a seed of its own.

    After the step, all ranks keep the buffers that the first micro-batch has left.

    Attributes:
        mine: This rank's slices of a step.
    """

    def __init__(self, group: Group, modules: nn.Module, mine: range, seed: int) -> None:
        self._group, self._modules, self.mine, self._seed = group, modules, mine, seed
        self._has_stepped = False
        self._changing: list[str] = []  # the buffers that the last step has changed

    def start(self) -> None:
        self._before, self._is_used = self._buffers(), False
        self._after: dict[str, Tensor] = {}
        self._noted = _Noted([], [], {}, {})
        self._digests = {} if self._has_stepped else self._weights()

    @contextmanager
    def running(self, batch: MicroBatch, moment: StepIndex) -> Iterator[None]:
        if self._is_used:
            set_buffers(self._modules, self._before)
        self._is_used = True
        seed_place(self._seed, "model", moment.step - 1, batch.place.slot)
        yield
        if not batch.place.slot:
            self._after = self._buffers()

    def note(self, terms: Sequence[Term]) -> None:
        """Record the loss of each of this rank's micro-batches, and the buffers that have changed.

        They reach the host with the step's one wait, which comes before `finish`.
        """
        after = self._after if self._group.size > 1 else {}
        noted = _Noted(
            [term.total for term in terms],
            [term.weight for term in terms],
            {name: _differs(self._before.get(name), values) for name, values in after.items()},
            {name: after[name] for name in self._changing if name in after},
        )
        self._noted = noted if not terms or terms[0].total.is_cpu else to_host_later(noted)
        if self._digests:
            self._require_same_weights()

    def finish(self, moment: StepIndex) -> tuple[float, float]:
        """Return the sums of the loss and its weights, and make all buffers alike. Collective."""
        self._has_stepped = True
        noted = self._noted
        self._changing = [name for name, differs in noted.differs.items() if differs]
        ours = {name: noted.buffers.get(name, self._after[name]) for name in self._changing}
        # These are `Group.exact_sums`, but with the buffers in the same message.
        mine = (
            exact_parts(list(map(float, noted.totals))),
            exact_parts(list(map(float, noted.weights))),
            {name: _packed(values) for name, values in to_host(ours).items()},
        )
        totals, weights, changes = zip(*self._group.allgather(mine), strict=True)
        changed = {
            name: _unpacked(packed, self._before.get(name))
            for some in changes
            for name, packed in some.items()
            if name not in self._after
        }
        set_buffers(self._modules, self._before | changed | self._strided_after())
        seed_place(self._seed, "update", moment.step)  # for optimizers and callbacks
        return rounded_sum(chain(*totals)), rounded_sum(chain(*weights))

    def _strided_after(self) -> dict[str, Tensor]:
        """Return the buffers that this rank keeps. Other ranks cannot be sent sparse ones."""
        return {name: one for name, one in self._after.items() if one.layout == torch.strided}

    def _buffers(self) -> dict[str, Tensor]:
        """Copy the saved buffers. The others are caches, which a resumed run starts without."""
        saved = saved_buffers(self._modules).items()
        return {name: values.detach().clone() for name, values in saved if values is not None}

    def _weights(self) -> dict[str, int]:
        return {name: digest(values) for name, values in self._modules.named_parameters()}

    def _require_same_weights(self) -> None:
        now = self._weights()
        if names := [n.partition(".")[2] for n, was in self._digests.items() if now.get(n) != was]:
            raise InputError(
                f"The model changes {listing(names, 4)} as it runs, so with slices the result "
                "would depend on which come first. If it sets them from its first batch, call it "
                "on one before training."
            )


def _differs(before: Tensor | None, after: Tensor) -> Tensor | bool:
    if before is None or after.layout != torch.strided:
        return before is None
    if after.is_cpu or after.shape != before.shape:
        return not after.equal(before)
    return (after != before).any()


def _packed(values: Tensor) -> _Packed:
    return values.shape, values.dtype, byte_view(values).numpy()


def _unpacked(packed: _Packed, before: Tensor | None) -> Tensor:
    """Return a buffer on the device that it had `before`, without a wait."""
    shape, dtype, content = packed
    device = torch.device("cpu") if before is None else before.device
    values = torch.empty(shape, dtype=dtype, pin_memory=device.type != "cpu")
    byte_view(values).numpy()[:] = content
    return values.to(device, non_blocking=True)

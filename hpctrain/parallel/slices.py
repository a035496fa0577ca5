"""Keeps what a slice computes, and leaves behind, from depending on the slices beside it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing
from hpctrain.distributed.broadcast import byte_view, digest
from hpctrain.distributed.group import Group
from hpctrain.distributed.ordered_sum import exact_parts, rounded_sum
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_place
from hpctrain.models.state import saved_buffers, set_buffers
from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import Term

_Packed = tuple[torch.Size, torch.dtype, np.ndarray]  # pickling a tensor takes far longer


class Slices:
    """Starts each micro-batch of a step from the step's buffers and from a seed of its own.

    After the step, all ranks keep the buffers that the first micro-batch has left.

    Attributes:
        mine: This rank's slices of a step.
    """

    def __init__(self, group: Group, modules: nn.Module, mine: range, seed: int) -> None:
        self._group, self._modules, self.mine, self._seed = group, modules, mine, seed
        self._has_stepped = False

    def start(self) -> None:
        self._before, self._is_used = self._buffers(), False
        self._after: dict[str, Tensor] = {}
        self._terms: Sequence[Term] = ()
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
        """Record the loss of each of this rank's micro-batches."""
        self._terms = terms
        if self._digests:
            self._require_same_weights()

    def finish(self, moment: StepIndex) -> tuple[float, float]:
        """Return the sums of the loss and its weights, and make all buffers alike. Collective."""
        self._has_stepped = True
        # These are `Group.exact_sums`, but with the buffers in the same message.
        mine = (
            exact_parts([float(term.total) for term in self._terms]),
            exact_parts([float(term.weight) for term in self._terms]),
            _changed(self._before, self._after),
        )
        totals, weights, changes = zip(*self._group.allgather(mine), strict=True)
        changed = {name: _unpacked(*packed) for some in changes for name, packed in some.items()}
        set_buffers(self._modules, self._before | changed)
        seed_place(self._seed, "update", moment.step)  # for optimizers and callbacks
        return rounded_sum(chain(*totals)), rounded_sum(chain(*weights))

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


def _changed(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, _Packed]:
    return {
        name: (values.shape, values.dtype, byte_view(values).numpy())
        for name, values in after.items()
        if name not in before or (values.layout == torch.strided and not values.equal(before[name]))
    }


def _unpacked(shape: torch.Size, dtype: torch.dtype, content: np.ndarray) -> Tensor:
    values = torch.empty(shape, dtype=dtype)
    byte_view(values).numpy()[:] = content
    return values

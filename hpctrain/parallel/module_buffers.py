"""Buffers that follow each rank's own rows, and the one set of them that is validated and saved.

The running statistics of torch's normalization layers are pooled over all ranks. Of any other
buffer, whose meaning is unknown, rank 0's values count, as they do in DistributedDataParallel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import BatchNorm, RunningNorm, uncompiled_name
from hpctrain.distributed.broadcast import broadcast, digest
from hpctrain.distributed.group import Group
from hpctrain.models.scaled import State
from hpctrain.models.state import saved_buffers, set_buffer, set_buffers

_Mark = tuple[torch.Size, int]  # a shape and a checksum


class ModuleBuffers:
    """The modules' buffers on one rank, which can be swapped for buffers common to all ranks.

    Between `pool` and `unpool` all ranks have the same buffers, and their own are put aside.

    Attributes:
        rows: How many rows this rank has trained on, which is its weight in the statistics.
    """

    def __init__(self, group: Group, modules: nn.Module) -> None:
        self._group, self._modules, self.rows = group, modules, 0
        self._own: dict[str, Tensor] | None = None
        self._pooled: dict[str, _Mark] = {}
        self._gathered: list[State] = []
        saved = saved_buffers(modules)
        self._unsaved = {n: (b, _mark(b)) for n, b in modules.named_buffers() if n not in saved}

    def pool(self) -> None:
        """Give all ranks the same buffers, and put this rank's own aside. Collective."""
        if self._own is not None or self._group.size == 1:
            return
        ours, saved = dict(self._modules.named_buffers()), saved_buffers(self._modules)
        names = _differing(self._group.allgather({n: _mark(b) for n, b in ours.items()}))
        common = {}
        if names:
            common = broadcast(self._group, {name: ours.get(name) for name in names})
            common |= self._statistics(names)
        # An unsaved buffer that has another shape here is a cache, made for this rank's rows.
        fitting = {
            name: values
            for name, values in common.items()
            if values is not None
            and (name in saved or (name in ours and ours[name].shape == values.shape))
        }
        own = {name: ours[name].detach().clone() for name in fitting if name in ours}
        set_buffers(self._modules, fitting)
        self._put_aside(own)

    def unpool(self, only_statistics: bool = False) -> None:
        """Give this rank its own buffers back, except those that a callback has changed since."""
        own, self._own = self._own, None
        if not own:
            return
        now, norms = dict(self._modules.named_buffers()), self._norms()
        for name, values in own.items():
            is_wanted = not only_statistics or name.rpartition(".")[0] in norms
            if is_wanted and name in now and _mark(now[name]) == self._pooled[name]:
                set_buffer(self._modules, name, values)

    @contextmanager
    def pooled(self) -> Iterator[None]:
        """Pool the buffers inside, and leave them afterwards as they were before. Collective."""
        was_pooled = self._own is not None
        self.pool()
        try:
            yield
        finally:
            if not was_pooled:
                self.unpool()

    def require_independent_of_rows(self) -> None:
        """Refuse buffers that follow a rank's rows and cannot be pooled. Collective.

        This is for ranks with data of their own, where rank 0's rows are no fair sample.
        """
        norms, saved = self._norms(), saved_buffers(self._modules).items()
        marks = {n: _mark(b) for n, b in saved if b is not None and b.is_floating_point()}
        everyone = [one for one in self._group.allgather(marks if self.rows else {}) if one]
        names = [n for n in _differing(everyone or [{}]) if n.rpartition(".")[0] not in norms]
        if names:
            raise InputError(
                f"The buffers {listing([n.partition('.')[2] for n in names], 4)} follow each "
                "rank's own rows, and only BatchNorm's statistics can be pooled. Compute them from "
                "all rows before training, or give all ranks the same data without per_rank."
            )

    def gather(self) -> None:
        """Bring rank 0 what `state_dict` needs, while the buffers are pooled. Collective."""
        now, own = dict(self._modules.named_buffers()), self._own or {}
        # An unsaved buffer that was replaced is a cache. One that changed in place holds state.
        running = {
            name: own.get(name, buffer)
            for name, (buffer, mark) in self._unsaved.items()
            if now.get(name) is buffer and _mark(own.get(name, buffer)) != mark
        }
        saved = saved_buffers(self._modules)
        kept = running | {name: values for name, values in own.items() if name in saved}
        mine = {uncompiled_name(name): b.detach().cpu().clone() for name, b in kept.items()}
        self._gathered = self._group.gather({"rows": self.rows, "buffers": mine}) or []

    def state_dict(self) -> list[State]:
        """Return each rank's row count and own buffers, which the model's state dict lacks."""
        return self._gathered

    def load_state_dict(self, ranks: Sequence[State]) -> None:
        """Restore each rank's own buffers, once the model's weights have been loaded.

        Another number of ranks goes on from the pooled buffers.
        """
        names = {uncompiled_name(name): name for name, _ in self._modules.named_buffers()}

        def buffers_of(rank: int) -> dict[str, Tensor]:
            return {names[n]: b for n, b in ranks[rank]["buffers"].items() if n in names}

        if ranks:
            set_buffers(
                self._modules, {n: b for n, b in buffers_of(0).items() if n in self._unsaved}
            )
        if len(ranks) == self._group.size:
            self.rows = ranks[self._group.rank]["rows"]
            self._put_aside(buffers_of(self._group.rank))

    def _put_aside(self, own: dict[str, Tensor]) -> None:
        now = dict(self._modules.named_buffers())
        self._own, self._pooled = own, {name: _mark(now[name]) for name in own}

    def _norms(self) -> dict[str, RunningNorm]:
        return {n: one for n, one in self._modules.named_modules() if isinstance(one, RunningNorm)}

    def _statistics(self, differing: Sequence[str]) -> dict[str, Tensor]:
        """Return the mean and variance of all ranks' rows, for each layer that differs by rank."""
        owners = {name.rpartition(".")[0] for name in differing}
        norms = {name: norm for name, norm in self._norms().items() if name in owners}
        mine = {
            name: torch.stack([norm.running_mean, norm.running_var]).cpu().double()
            for name, norm in norms.items()
            if norm.running_mean is not None and norm.running_var is not None
            if self.rows and (norm.num_batches_tracked or not isinstance(norm, BatchNorm))
        }
        everyone, pooled = self._group.allgather((self.rows, mine)), {}
        for name, norm in norms.items():
            if not (parts := [(rows, theirs[name]) for rows, theirs in everyone if name in theirs]):
                continue
            rows = torch.tensor([[rows] for rows, _ in parts], dtype=torch.float64)
            means, variances = torch.stack([moments for _, moments in parts], 1)
            mean = (rows * means).sum(0) / rows.sum()
            if isinstance(norm, BatchNorm):  # InstanceNorm's variance is that within a row
                variances = variances + (means - mean).square()
            pooled[f"{name}.running_mean"] = mean
            pooled[f"{name}.running_var"] = (rows * variances).sum(0) / rows.sum()
        return pooled


def _mark(buffer: Tensor) -> _Mark:
    if nn.parameter.is_lazy(buffer):
        return torch.Size(), 0
    return buffer.shape, digest(buffer)


def _differing(ranks: Sequence[dict[str, _Mark]]) -> list[str]:
    return [name for name, mark in ranks[0].items() if any(r.get(name) != mark for r in ranks)]

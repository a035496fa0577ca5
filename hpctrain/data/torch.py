"""A ShardedDataset for a stock DataLoader. The only part of the reader that imports torch."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from hpctrain.base.errors import InputError, require_at_least
from hpctrain.data.batch import Batch, view
from hpctrain.data.dataset import ShardedDataset
from hpctrain.data.reader.serving import count_steps, slots_of
from hpctrain.data.sizing import ceil_div, share

__all__ = ["TorchDataset"]

# Single rows come from global batches of at least this size, so that blocks still mix.
_ROWS_AT_ONCE = 256

_Values = tuple[Any, ...]  # For each field a tensor, or text.


class TorchDataset(IterableDataset[_Values]):
    """Yields the fields as a tuple: per row, or with `batch_size` per slice of a global batch.

    Ranks come from the data's communicator or else from torch.distributed. Text fields are
    strings, or lists of them. With `batch_size`, give the DataLoader `batch_size=None`.

    Args:
        data: The rows.
        batch_size: The rows of all ranks together. Every rank gets the same number of slices,
            and some may be empty.
        epochs: Passes over the data in one iteration.
        deterministic: Keep the files' order.
        seed: With the epoch, picks the shuffle.
    """

    def __init__(
        self,
        data: ShardedDataset,
        batch_size: int | None = None,
        epochs: int = 1,
        deterministic: bool = True,
        seed: int = 0,
    ) -> None:
        require_at_least(1, batch_size=batch_size, epochs=epochs)
        if not batch_size and any(field.concatenate for field in data.fields.values()):
            raise InputError("Concatenated fields come in batches. Give TorchDataset batch_size.")
        self.data, self.batch_size, self.epochs = data, batch_size, epochs
        self.deterministic, self.seed = deterministic, seed
        self._ranks = data.rank, data.size
        self._epoch = torch.zeros((), dtype=torch.int64)
        self._epoch.share_memory_()  # So that set_epoch reaches persistent workers.

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at this epoch's shuffle."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        if self.batch_size:
            return self.epochs * count_steps(len(self.data), self.batch_size)
        return self.epochs * len(share(len(self.data), *self._rank_and_size()))

    def __iter__(self) -> Iterator[_Values]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        first = int(self._epoch)
        serve = self._slices if self.batch_size else self._rows
        return serve(range(first, first + self.epochs), worker, workers)

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker has no process group to ask."""
        return {**vars(self), "_ranks": self._rank_and_size()}

    def _rank_and_size(self) -> tuple[int, int]:
        if self.data.size == 1 and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._ranks

    def _batches(self, batch_size: int, epoch: int, **options: Any) -> Iterator[Batch]:
        return self.data.batches(batch_size, epoch, not self.deterministic, self.seed, **options)

    def _slices(self, epochs: range, worker: int, workers: int) -> Iterator[_Values]:
        assert self.batch_size is not None
        rank, size = self._rank_and_size()
        readers = 0
        if self.data.streams and workers > 1:
            # A slice needs all of the rank's blocks. Rather than have each worker read them
            # all, one worker serves and has as many threads.
            if worker > 0:
                return
            readers, workers = workers, 1
        batches = chain.from_iterable(
            self._batches(self.batch_size, epoch, rank=rank, size=size, readers=readers)
            for epoch in epochs
        )
        for batch in islice(batches, worker, None, workers):
            yield _fields(batch)

    def _rows(self, epochs: range, worker: int, workers: int) -> Iterator[_Values]:
        rank, size = self._rank_and_size()
        batch_size = size * ceil_div(_ROWS_AT_ONCE, size)
        whole_steps, left_over = divmod(len(self.data), batch_size)
        # The short last batch is divided afresh, so that ranks differ by one row at most.
        last = slots_of(left_over, rank, size, worker, workers)
        mine = {"rank": rank, "size": size, "worker": worker, "workers": workers}
        for epoch in epochs:
            for batch in self._batches(batch_size, epoch, drop_last=True, **mine):
                yield from zip(*_fields(batch), strict=True)
            if last:
                (batch,) = self._batches(batch_size, epoch, start=whole_steps, rank=0, size=1)
                yield from zip(*_fields(view(batch, last.start, last.stop)), strict=True)


def _fields(batch: Batch) -> _Values:
    return tuple(a.tolist() if a.dtype.hasobject else torch.from_numpy(a) for a in batch.values())

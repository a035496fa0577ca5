"""What the loop needs of any data, and the feed for HDF5 shards."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from hpctrain.data import ShardedDataset
from hpctrain.data.batch import view
from hpctrain.data.fields import lengths_name
from hpctrain.data.reader.serving import count_steps
from hpctrain.data.sizing import ceil_div, share
from hpctrain.errors import InputError
from hpctrain.loaders.micro_batch import Conversion, FieldRoles, MicroBatch, on_device
from hpctrain.loaders.randomness import seed_place
from hpctrain.models.scaled import as_tuple


@dataclass(frozen=True)
class Batching:
    """How rows become this rank's parts. `working` ranks share each batch."""

    roles: FieldRoles
    conversion: Conversion
    device: torch.device
    size: int
    rank: int = 0
    working: int = 1
    step_freq: int = 1
    shuffle: bool = False
    seed: int = 0
    drop_last: bool = False
    allow_duplicates: bool = False
    workers: int = 0
    per_rank: bool = False
    transform: Callable[..., Any] | None = None
    collate_fn: Callable[..., Any] | None = None

    @property
    def place(self) -> tuple[int, int]:
        """This rank among those that share the data."""
        return (0, 1) if self.per_rank else (self.rank, self.working)

    @property
    def rows_per_step(self) -> int:
        return self.size * self.step_freq

    @property
    def rows_per_micro_batch(self) -> int:
        return ceil_div(self.size, self.place[1])


class Loader(ABC):
    """Subclasses give raw parts, and this class turns them into tensors on the device.

    Attributes:
        steps_per_epoch: As far as it is known.
        in_lockstep: Whether that number is exact and the same on all ranks.
    """

    def __init__(self, rows: int, batching: Batching) -> None:
        self.rows, self.batching = rows, batching
        self.steps_per_epoch: int | None = count_steps(
            rows, batching.rows_per_step, batching.drop_last
        )
        self.in_lockstep = not batching.per_rank

    def steps(self, epoch: int, start: int) -> Iterator[list[MicroBatch]]:
        """This rank's parts, possibly none, for each step of an epoch. Epochs count from 1."""
        if self.batching.rank >= self.batching.working:
            return iter([[]] * ((self.steps_per_epoch or 0) - start) if self.in_lockstep else ())
        return on_device(self._prepared(epoch, start), self.batching.device)

    def sample(
        self, most: int | None = None, at_once: int = 0, whole: bool = False
    ) -> Iterator[MicroBatch]:
        """This rank's stretch of the first `most` rows, in order, or with `whole` all of them."""
        batching, conversion = self.batching, self.batching.conversion
        if batching.rank >= batching.working and not whole:
            return
        raw = self._sample(
            most, at_once or batching.rows_per_micro_batch, (0, 1) if whole else batching.place
        )
        ready = ([conversion.masked(conversion.tensors(part))] for part in raw if part.rows)
        for (part,) in on_device(ready, batching.device):
            yield part

    def without_inputs(self) -> "Loader":
        """The same rows, for a pass that needs only the targets."""
        return self

    def head(self, rows: int) -> "Loader":
        """A feed whose `sample` ends after that many rows."""
        shorter = copy.copy(self)
        shorter.rows = min(rows, self.rows)
        return shorter

    def fingerprint(self) -> dict[str, Any]:
        return {"rows": self.rows}

    @abstractmethod
    def _steps(self, epoch: int, start: int) -> Iterator[list[MicroBatch]]: ...

    @abstractmethod
    def _sample(
        self, most: int | None, at_once: int, place: tuple[int, int]
    ) -> Iterator[MicroBatch]: ...

    def _stretch(self, most: int | None, place: tuple[int, int]) -> range:
        return share(min(most or self.rows, self.rows), *place)

    def _cuts(self, rows: int) -> list[range]:
        most = self.batching.rows_per_micro_batch
        return [range(start, min(start + most, rows)) for start in range(0, rows, most)]

    def _prepared(self, epoch: int, start: int) -> Iterator[list[MicroBatch]]:
        batching, conversion = self.batching, self.batching.conversion
        for step, raw in enumerate(self._steps(epoch, start), start):
            parts = [conversion.tensors(part) for part in raw]
            if batching.transform:
                seed_place(batching.seed, "transform", epoch, step, batching.rank)
                parts = [conversion.tensors(_transformed(p, batching.transform)) for p in parts]
            yield [conversion.masked(part) for part in parts]


def _transformed(part: MicroBatch, transform: Callable[..., Any]) -> MicroBatch:
    result = transform(part.as_batch())
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("transform must take a batch (inputs, target) and return one.")
    return part._replace(inputs=as_tuple(result[0]), targets=as_tuple(result[1]))


class ShardLoader(Loader):
    def __init__(self, data: ShardedDataset, batching: Batching) -> None:
        super().__init__(len(data), batching)
        self.data = data
        self._stretches: dict[range, ShardedDataset] = {}

    def without_inputs(self) -> Loader:
        roles = replace(self.batching.roles, inputs=())
        lengths = [name for name in map(lengths_name, roles.targets) if name in self.data.shapes]
        data = self.data.subset(0, self.rows, [*roles.targets, *roles.weights, *lengths])
        return ShardLoader(data, replace(self.batching, roles=roles))

    def fingerprint(self) -> dict[str, Any]:
        return self.data.fingerprint()

    def _steps(self, epoch: int, start: int) -> Iterator[list[MicroBatch]]:
        batching, split = self.batching, self.batching.roles.split
        rank, size = batching.place
        for batch in self.data.batches(
            batching.rows_per_step, epoch - 1, batching.shuffle, batching.seed,
            start=start, rank=rank, size=size, readers=batching.workers,
            drop_last=batching.drop_last, allow_duplicates=batching.allow_duplicates,
        ):  # fmt: skip
            rows = len(batch.index)
            if batching.step_freq == 1:
                yield [split(batch, rows)] if rows else []
            else:
                yield [split(view(batch, c.start, c.stop), len(c)) for c in self._cuts(rows)]

    def _sample(
        self, most: int | None, at_once: int, place: tuple[int, int]
    ) -> Iterator[MicroBatch]:
        if not (rows := self._stretch(most, place)):
            return
        # A small stretch stays in memory for the next epoch. Only the latest is kept.
        if rows not in self._stretches:
            self._stretches = {rows: self.data.subset(rows.start, rows.stop)}
        readers = self.batching.workers
        for batch in self._stretches[rows].batches(
            at_once, 0, False, rank=0, size=1, readers=readers
        ):
            yield self.batching.roles.split(batch, len(batch.index))

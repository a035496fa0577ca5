"""What the loop needs of any data, and the loader for files."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hpctrain.data import ShardedDataset
from hpctrain.data.batch import Batch, view
from hpctrain.data.fields import lengths_name
from hpctrain.data.forecasting import cropped
from hpctrain.data.grids import Crop
from hpctrain.data.reader.serving import count_steps
from hpctrain.data.sizing import ceil_div, share
from hpctrain.errors import InputError
from hpctrain.loaders.digits import warn_of_lost_digits
from hpctrain.loaders.micro_batch import (
    Conversion,
    FieldRoles,
    MicroBatch,
    Steps,
    Unsplit,
    on_device,
)
from hpctrain.loaders.randomness import seed_place
from hpctrain.loaders.structures import tensors_in
from hpctrain.loaders.weights import laid_over
from hpctrain.models.scaled import Member, as_tuple


class Place(NamedTuple):
    """One rank among those that share the data."""

    rank: int
    size: int


_ALONE = Place(0, 1)
PROBED_ROWS = 16


@dataclass(frozen=True)
class Batching:
    """How rows become this rank's micro-batches. `working` ranks share each batch.

    Attributes:
        crop: For the steps of training. Samples are whole.
        weight_axes: For `laid_over`, by the targets whose weights follow other axes than the first.
    """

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
    transform: Callable[..., object] | None = None
    collate_fn: Callable[..., object] | None = None
    crop: Crop | None = None
    weight_axes: Mapping[int, Sequence[int | None]] = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return _ALONE if self.per_rank else Place(self.rank, self.working)

    @property
    def rows_per_step(self) -> int:
        return self.size * self.step_freq

    @property
    def rows_per_micro_batch(self) -> int:
        return ceil_div(self.size, self.place.size)


class Loader(ABC):
    """Subclasses give raw micro-batches, and this class turns them into tensors on the device.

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

    def steps(self, epoch: int, start: int) -> Steps:
        """This rank's micro-batches for the steps of an epoch. Epochs count from 1."""
        if self.batching.rank < self.batching.working:
            return on_device(self._prepared(epoch, start), self.batching.device)
        idle_steps = (self.steps_per_epoch or 0) - start if self.in_lockstep else 0
        return ([] for _ in range(idle_steps))

    def sample(
        self, most: int | None = None, at_once: int = 0, whole: bool = False
    ) -> Iterator[MicroBatch]:
        """This rank's stretch of the first `most` rows, in order, or with `whole` all of them."""
        batching, conversion = self.batching, self.batching.conversion
        if batching.rank >= batching.working and not whole:
            return
        place = _ALONE if whole else batching.place
        raw = self._sample(most, at_once or batching.rows_per_micro_batch, place)
        ready = ([conversion.masked(conversion.tensors(one))] for one in raw if one.rows)
        for step in on_device(ready, batching.device):
            yield from step

    @property
    def first_sampled(self) -> int:
        """The row at which this rank's stretch of all rows starts."""
        return self._stretch(None, self.batching.place).start

    def without_inputs(self) -> "Loader":
        """The same rows, for a pass that needs only the targets."""
        return self

    def padded_targets(self) -> list[int]:
        """The positions of those whose weights are 0 past each row's length."""
        return []

    def head(self, rows: int) -> "Loader":
        """A loader whose `sample` ends after that many rows."""
        shorter = copy.copy(self)
        shorter.rows = min(rows, self.rows)
        return shorter

    def changed(self, **batching: Any) -> Self:
        """The same rows through another conversion, or with other roles."""
        other = copy.copy(self)
        other.batching = replace(self.batching, **batching)
        return other

    def converting(self, conversion: Conversion) -> Self:
        return self.changed(conversion=conversion)

    def fingerprint(self) -> dict[str, str | int]:
        """What tells this data from other data. Members that are drawn anew each time cannot."""
        found: dict[str, str | int] = {"rows": self.rows}
        first, second = (_checksums(self._probe()) for _ in range(2))
        for number, (checksum, again) in enumerate(zip(first, second, strict=False), 1):
            if checksum == again:
                found[f"sample of member {number}"] = checksum
        return found

    def _probe(self) -> Iterable[MicroBatch]:
        """A few rows, the same on any ranks."""
        return self._sample(PROBED_ROWS, 1, _ALONE)

    @abstractmethod
    def _steps(self, epoch: int, start: int) -> Steps: ...

    @abstractmethod
    def _sample(self, most: int | None, at_once: int, place: Place) -> Iterator[MicroBatch]: ...

    def _stretch(self, most: int | None, place: Place) -> range:
        return share(min(most or self.rows, self.rows), *place)

    def _cuts(self, rows: int) -> list[range]:
        most = self.batching.rows_per_micro_batch
        return [range(start, min(start + most, rows)) for start in range(0, rows, most)]

    def _prepared(self, epoch: int, start: int) -> Steps:
        batching, conversion = self.batching, self.batching.conversion
        for step, raw in enumerate(self._steps(epoch, start), start):
            batches = [conversion.tensors(batch) for batch in raw]
            if (epoch, step, batching.rank) == (1, 0, 0) and raw:
                warn_of_lost_digits(raw[0], batches[0], batching.roles)
            if transform := batching.transform:
                seed_place(batching.seed, "transform", epoch, step, batching.rank)
                batches = [
                    conversion.tensors(self._transformed(batch, transform)) for batch in batches
                ]
            yield [conversion.masked(batch) for batch in batches]

    def _transformed(self, batch: MicroBatch, transform: Callable[..., object]) -> MicroBatch:
        if isinstance(self.batching.roles, Unsplit):
            return batch.map(transform)
        result = transform(batch.as_batch())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("transform must take a batch (inputs, target) and return one.")
        return batch._replace(inputs=as_tuple(result[0]), targets=as_tuple(result[1]))


def _checksums(batches: Iterable[MicroBatch]) -> list[str]:
    """One for each member, in few digits, since another processor may compute it differently."""
    sums: dict[int, float] = defaultdict(float)
    for number, batch in enumerate(batches):
        arrays: list[Member] = [one for m in batch.members() for one in tensors_in(m) or [m]]
        for index, member in enumerate(arrays):
            if isinstance(member, torch.Tensor) and member.layout == torch.strided:
                member = member.detach().cpu().real.double().numpy()
            if isinstance(member, np.ndarray) and member.dtype.kind in "fiub":
                values = np.nan_to_num(member.ravel().astype(np.float64), posinf=0, neginf=0)
                sums[index] += float(values @ np.sin(np.arange(len(values)) + 0.7 * number + 1))
    return [f"{total:.4g}" for total in sums.values()]


class ShardLoader(Loader):
    """Rows from files, through the reader."""

    def __init__(self, data: ShardedDataset, batching: Batching) -> None:
        super().__init__(len(data), batching)
        self.data = data
        self._stretches: dict[range, ShardedDataset] = {}

    def without_inputs(self) -> Loader:
        roles = replace(self.batching.roles, inputs=())
        lengths = [name for name in map(lengths_name, roles.targets) if name in self.data.shapes]
        data = self.data.subset(0, self.rows, [*roles.targets, *roles.weights, *lengths])
        return ShardLoader(data, replace(self.batching, roles=roles))

    def padded_targets(self) -> list[int]:
        names = enumerate(self.batching.roles.targets)
        return [index for index, name in names if lengths_name(name) in self.data.shapes]

    def fingerprint(self) -> dict[str, str | int]:
        return self.data.fingerprint()

    def _steps(self, epoch: int, start: int) -> Steps:
        batching, split = self.batching, self._split
        if self.data.streams:  # It needs the memory in which an earlier pass left its stretch.
            self._stretches.clear()
        data = cropped(self.data, batching.crop) if batching.crop else self.data
        batches = data.batches(
            batching.rows_per_step,
            epoch - 1,
            batching.shuffle,
            batching.seed,
            start=start,
            rank=batching.place.rank,
            size=batching.place.size,
            readers=batching.workers,
            drop_last=batching.drop_last,
            allow_duplicates=batching.allow_duplicates,
        )
        for batch in batches:
            rows = len(batch.index)
            if batching.step_freq == 1:
                yield [split(batch, rows)] if rows else []
            else:
                yield [split(view(batch, c.start, c.stop), len(c)) for c in self._cuts(rows)]

    def _sample(self, most: int | None, at_once: int, place: Place) -> Iterator[MicroBatch]:
        if not (rows := self._stretch(most, place)):
            return
        # A small stretch stays in memory for the next epoch. Only the latest is kept.
        if rows not in self._stretches:
            self._stretches.clear()  # in place, as this loader's copies share it
            self._stretches[rows] = self.data.subset(rows.start, rows.stop)
        stretch, readers = self._stretches[rows], self.batching.workers
        for batch in stretch.batches(at_once, shuffle=False, rank=0, size=1, readers=readers):
            yield self._split(batch, len(batch.index))

    def _split(self, batch: Batch, rows: int) -> MicroBatch:
        split = self.batching.roles.split(batch, rows)
        if not (axes := self.batching.weight_axes):
            return split
        weights = (laid_over(w, axes[n]) if n in axes else w for n, w in enumerate(split.weights))
        return split._replace(weights=tuple(weights))

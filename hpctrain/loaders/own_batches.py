"""Data objects that make their own batches, and their loader."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from numbers import Integral

import numpy as np
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.data.sizing import ceil_div, share
from hpctrain.loaders.batching import Batching, RankPosition
from hpctrain.loaders.loader import PROBED_ROWS, Loader
from hpctrain.loaders.micro_batch import MicroBatch, SlicePosition, Steps
from hpctrain.loaders.randomness import seed_place
from hpctrain.models.scaled import Value, Values, rows_of

Batches = Iterable[tuple[Values, Value]]


class TestDataBase(ABC):
    """Validation data that makes its own batches of (tuple of inputs, target).

    Attributes:
        n: The number of rows. A subclass sets it, or makes it a property.
    """

    __test__ = False  # keeps pytest from collecting it
    n: int

    @abstractmethod
    def sample(self, batch_size: int, max_n: int | None = None) -> Batches:
        """Return batches of at most `max_n` rows in all, the same on each call."""


class TrainDataBase(TestDataBase):
    """Training data that makes its own batches of (tuple of inputs, target)."""

    @abstractmethod
    def __call__(
        self, batch_size: int, step_freq: int = 1, epoch: int = 1
    ) -> tuple[int | None, Batches]:
        """Return the number of batches, or None, and one epoch's batches. Epochs count from 1."""

    def adjust_n_for(self, batch_size: int, step_freq: int = 1, n: int | None = None) -> int:
        """Return the number of rows to use so that no accumulated update is left incomplete."""
        n = self.n if n is None else n
        return n if step_freq <= 1 else n - n % (batch_size * step_freq)

    def adjust_batches_for(self, batch_size: int, step_freq: int = 1, n: int | None = None) -> int:
        """Return the number of batches that the rows of `adjust_n_for` make."""
        return ceil_div(self.adjust_n_for(batch_size, step_freq, n), batch_size)


class OwnBatchLoader(Loader):
    """Loads this rank's part of the batches that a TestDataBase or TrainDataBase makes."""

    interleaves_ranks = True

    def __init__(self, source: TestDataBase, batching: Batching) -> None:
        if batching.drop_last or batching.allow_duplicates:
            raise InputError(
                f"{type(source).__name__} makes its own batches, so drop_last and "
                "allow_duplicates have no effect. Remove them."
            )
        if batching.concatenate or batching.rows_alone:
            raise InputError(
                f"{type(source).__name__} makes its own batches, which concatenate and loss_shares "
                "cannot take apart. Give a Dataset."
            )
        if not isinstance(rows := getattr(source, "n", None), Integral):
            raise InputError(
                f"{type(source).__name__} needs n, its number of rows, as an attribute or property."
            )
        super().__init__(int(rows), batching)
        self._source, self.in_lockstep = source, False

    def _steps(self, epoch: int, start: int) -> Steps:
        source, size, each = self._source, self.batching.size, self.batching.step_freq
        if not isinstance(source, TrainDataBase):
            raise InputError(f"To train on {type(source).__name__}, derive it from TrainDataBase.")
        self._seed(epoch, -1)
        match source(size, each, epoch):
            case (Integral() | None as number, batches):
                self.steps_per_pass = None if number is None else ceil_div(int(number), each)
            case _:
                raise InputError(
                    f"{type(source).__name__}.__call__ must return (the number of batches or None, "
                    "the batches)."
                )
        # The batches before `start` are drawn too, since the object may count on that.
        drawn = islice(self._drawn(batches, epoch), start * each, None)
        while step := list(islice(drawn, each)):
            yield [mine for mine in self._my_parts(step) if mine.rows]

    def _my_parts(self, step: list[MicroBatch]) -> Iterator[MicroBatch]:
        if not (slices := self.batching.slices):
            yield from (_part_of(batch, self.batching.place) for batch in step)
            return
        for part in self.batching.parts().mine:
            number, within = divmod(part, slices)
            if number < len(step):
                yield _part_of(step[number], RankPosition(within, slices))._replace(
                    place=SlicePosition(part, part)
                )

    def _sample(self, most: int | None, at_once: int, place: RankPosition) -> Iterator[MicroBatch]:
        self._seed(0, -1)
        batches = self._source.sample(self.batching.size, min(most, self.rows) if most else most)
        return (_part_of(batch, place) for batch in self._drawn(batches, 0))

    def _probe(self) -> Iterable[MicroBatch]:
        with suppress(NotImplementedError, TypeError):  # training alone never needed `sample`
            return list(islice(super()._probe(), PROBED_ROWS))
        return []

    def _drawn(self, batches: Batches, epoch: int) -> Iterator[MicroBatch]:
        remaining = iter(batches)
        for number in count():
            self._seed(epoch, number)
            if (batch := next(remaining, None)) is None:
                return
            micro_batch = self.batching.roles.split(batch)
            yield micro_batch._replace(rows=rows_of((micro_batch.targets or micro_batch.inputs)[0]))

    def _seed(self, epoch: int, number: int) -> None:
        """Seed the generators for a batch, alike on all ranks that share it."""
        owner = self.batching.rank if self.batching.per_rank else 0
        seed_place(self.batching.seed, "batches", epoch, number, owner)


def _part_of(batch: MicroBatch, place: RankPosition) -> MicroBatch:
    if place.size == 1:
        return batch
    mine = share(batch.rows, *place)

    def cut(values: Value) -> Value:
        if not isinstance(values, Tensor | np.ndarray) or values.shape[:1] != (batch.rows,):
            raise InputError(
                f"Ranks share a batch by its first axis, so each member needs {batch.rows} rows. "
                "For other batches, give each rank its own and set per_rank=True."
            )
        return values[mine.start : mine.stop]

    return batch.map(cut, len(mine))

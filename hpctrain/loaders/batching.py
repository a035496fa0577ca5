"""Chooses this rank's rows of each step, and cuts them into micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from hpctrain.data.batch import Batch
from hpctrain.data.grids import Crop
from hpctrain.data.order import Epoch
from hpctrain.data.parts import Parts
from hpctrain.data.reader.serving import Supply, serve
from hpctrain.data.sizing import ceil_div, share
from hpctrain.loaders.micro_batch import Conversion, FieldRoles, MicroBatch, SlicePosition
from hpctrain.loaders.randomness import seed_place


class RankPosition(NamedTuple):
    """A rank's number, and the number of ranks that share the data."""

    rank: int
    size: int


ALONE = RankPosition(0, 1)


class Cut(NamedTuple):
    """The rows of one micro-batch, among those that a rank is served for a step."""

    place: SlicePosition
    rows: slice


Placed = TypeVar("Placed", Cut, MicroBatch)


@dataclass(frozen=True)
class Batching:
    """The rules by which rows become this rank's micro-batches.

    Attributes:
        size: The rows of a global batch. A step has `step_freq` of those.
        working: How many ranks share each batch. Any others get no rows.
        crop: The patch that rows are cut to in training. `Loader.sample` gives whole rows.
        weight_axes: The axes for `laid_over`, by the position of each target whose weights do
            not follow its leading axes.
        concatenate: The fields whose rows lie end to end.
        rows_alone: Whether each row of a step is a micro-batch.
        slices: The number of parts that each batch is cut into, if not one for each rank.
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
    concatenate: Sequence[str] = ()
    rows_alone: bool = False
    slices: int | None = None

    @property
    def place(self) -> RankPosition:
        return ALONE if self.per_rank else RankPosition(self.rank, self.working)

    @property
    def rows_per_step(self) -> int:
        return self.size * self.step_freq

    @property
    def is_split(self) -> bool:
        """Whether the rows of a step go through the model in several parts."""
        return self.working > 1 or self.step_freq > 1 or (self.slices or 1) > 1

    @property
    def rows_per_micro_batch(self) -> int:
        return ceil_div(self.size, self.slices or self.place.size)

    @property
    def is_one_micro_batch(self) -> bool:
        """Whether all rows of a rank's step go through the model together."""
        return self.step_freq == 1 and not (self.rows_alone or self.slices)

    def order(self, rows: int, epoch: int) -> Epoch:
        """Return the order of the rows in an epoch. Epochs count from 1."""
        return Epoch(rows, self.rows_per_step, epoch - 1, self.seed, self.shuffle)

    def parts(self, each: int = 1) -> Parts:
        """Return this rank's parts of a step: its slices, or else `each` parts."""
        rank, size = self.place
        if not self.slices:
            return Parts(range(rank * each, (rank + 1) * each), size * each)
        total = self.slices * self.step_freq
        return Parts(share(total, rank, size) if rank < size else range(0), total, self.step_freq)

    def idle_share(self, ranks: int) -> float:
        """Return the share of rank time that is spent idle because slices divide unevenly."""
        total = (self.slices or 0) * self.step_freq
        return 1 - total / (ranks * ceil_div(total, self.working)) if total else 0.0

    def served(self, supply: Supply, order: Epoch, start: int) -> Iterator[Batch]:
        """Return the rows in this rank's slots, for each step of an epoch from `start` on."""
        slots = self.parts().slots
        return serve(supply, order, slots, start, self.drop_last, self.allow_duplicates)

    def cut_steps(
        self,
        supply: Supply,
        order: Epoch,
        start: int,
        element_counts: Callable[[Batch], np.ndarray] | None = None,
    ) -> Iterator[tuple[Batch, list[Cut]]]:
        """Yield rows for each step, with the cuts that make this rank's micro-batches of them.

        If `element_counts` gives the size of each ragged row, every rank gets all rows of the step,
        and the cuts give the ranks about equally many elements.
        """
        if element_counts:
            for batch in serve(supply, order, range, start, self.drop_last, self.allow_duplicates):
                yield batch, self._cuts_by_size(element_counts(batch))
            return
        cuts_of = cache(partial(self._cuts, order.rows))  # All steps but the last are cut alike.
        for batch in self.served(supply, order, start):
            yield batch, cuts_of(len(batch.index))

    def _cuts(self, total: int, served: int) -> list[Cut]:
        """Cut the `served` rows in this rank's slots of a step, out of data with `total` rows."""
        width = self.rows_per_step if self.allow_duplicates else min(self.rows_per_step, total)
        parts = self.parts()
        edges = parts.edges(width)
        first, stop = edges[0], edges[0] + served
        if not self.slices:
            edges = [*range(first, stop, self.rows_per_micro_batch), stop]
        return self._between([min(edge, stop) for edge in edges], parts, first)

    def _cuts_by_size(self, sizes: np.ndarray) -> list[Cut]:
        """Cut this rank's part out of a whole step, whose rows have `sizes` elements."""
        parts = self.parts(self.step_freq)
        return self._between(parts.edges_by_size(sizes), parts, 0)

    def seeded(
        self, purpose: str, epoch: int, step: int, parts: Iterable[Placed]
    ) -> Iterator[Placed]:
        """Yield each part of a step, with the global generators seeded for it."""
        if not self.slices:
            seed_place(self.seed, purpose, epoch, step, self.rank)
        for part in parts:
            if self.slices:
                seed_place(self.seed, purpose, epoch, step, part.place.slot)
            yield part

    def _between(self, edges: list[int], parts: Parts, first_served: int) -> list[Cut]:
        """Return the cuts between the slots `edges`. An empty part has none."""
        cuts = []
        for part, (start, stop) in enumerate(pairwise(edges), parts.mine.start):
            width = 1 if self.rows_alone else max(stop - start, 1)
            for slot in range(start, stop, width):
                cuts.append(
                    Cut(
                        SlicePosition(part, slot),
                        slice(slot - first_served, slot - first_served + width),
                    )
                )
        return cuts

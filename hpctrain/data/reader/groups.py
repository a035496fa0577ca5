"""Rows that must stay on one side of a split, and which of them are held out."""

import heapq
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import TooLittleData
from hpctrain.data.order import Purpose, generator
from hpctrain.data.reader.selection import (
    MOST_HELD_OUT_RUNS,
    Selection,
    hold_out_rows,
    require_share,
)


class Groups(NamedTuple):
    """Runs of positions, each of which belongs to one group.

    Attributes:
        edges: Where each run starts, and where the last ends.
        numbers: Each run's group, counted from 0.
        noun: What a group is, for messages.
    """

    edges: np.ndarray
    numbers: np.ndarray
    noun: str

    @classmethod
    def between(cls, edges: np.ndarray, noun: str) -> "Groups":
        """Make each run between two edges a group of its own."""
        edges = np.unique(edges)
        return cls(edges, np.arange(len(edges) - 1), noun)

    @classmethod
    def by_labels(cls, starts: np.ndarray, labels: np.ndarray, rows: int, noun: str) -> "Groups":
        """Make one group of all runs that have the same label."""
        return cls(np.append(starts, rows), np.unique(labels, return_inverse=True)[1], noun)

    def sizes(self) -> np.ndarray:
        return np.bincount(self.numbers, np.diff(self.edges)).astype(np.int64)

    def positions(self, chosen: np.ndarray) -> Selection:
        """Return the positions of the chosen groups."""
        runs = np.flatnonzero(np.isin(self.numbers, chosen))
        return Selection.covering(self.edges[runs], self.edges[runs + 1])


class HoldOut(NamedTuple):
    """The rule for what is validated on: a `fraction` of the rows, or `fold` of so many `folds`.

    Or else the positions are `chosen` already, of which the files have `marked` some for a side.
    Or the `stored_rows` are, which are frames if the data has windows.
    """

    fraction: float = 0.0
    seed: int = 0
    folds: int | None = None
    fold: int = 0
    groups: Groups | None = None
    chosen: Selection | None = None
    marked: Selection | None = None
    stored_rows: Selection | None = None

    def positions(self, rows: int) -> Selection:
        """Return the positions that are held out among so many rows."""
        if self.chosen is not None:
            return self.chosen
        if not (self.folds or self.groups):
            return hold_out_rows(rows, self.fraction, self.seed)
        run = 1 + rows // (MOST_HELD_OUT_RUNS * (self.folds or 1))
        groups = self.groups or Groups.between(np.append(np.arange(0, rows, run), rows), "row")
        sizes, needed = groups.sizes(), self.folds or 2
        if len(sizes) < needed:
            remedy = "Lower folds" if len(sizes) > 1 else "Split by something else"
            raise TooLittleData(
                f"The data has {len(sizes)} {groups.noun}(s), which cannot make {needed} parts. "
                f"{remedy}, or give validation data of its own."
            )
        order = generator(self.seed, Purpose.SPLIT).permutation(len(sizes))
        choose = self._of_fold if self.folds else self._of_fraction
        return groups.positions(choose(order, sizes))

    def _of_fraction(self, order: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Choose each group in turn that comes closer to the fraction, or else the smallest."""
        require_share(self.fraction)
        chosen, lacking = [], self.fraction * sizes.sum()
        for number, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if size < 2 * lacking:
                chosen.append(number)
                lacking -= size
        return np.array(chosen[: len(order) - 1] or [order[sizes[order].argmin()]])

    def _of_fold(self, order: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Deal each group to the smallest fold, large ones first, and return those of `fold`."""
        order = order[np.argsort(-np.frexp(sizes[order])[1], kind="stable")]
        chosen, loads = [], [(0, fold) for fold in range(self.folds or 0)]
        for number, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            load, fold = loads[0]
            heapq.heapreplace(loads, (load + size, fold))
            if fold == self.fold:
                chosen.append(number)
        return np.array(chosen)

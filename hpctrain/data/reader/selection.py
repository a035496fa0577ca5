"""A part of a data set as ranges of rows, and how a part is held out for validation."""

import numpy as np

from hpctrain.base.errors import InputError, TooLittleData
from hpctrain.data.order import Purpose, generator
from hpctrain.data.sizing import ceil_div, edges_of

# Past this many held-out rows, runs of neighbours are held out. The split then stays small,
# and validating on a large data set does not read all of it.
MOST_HELD_OUT_RUNS = 16384


class Selection:
    """Rising, disjoint ranges of rows. A *position* counts the selected rows alone."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        filled = stops > starts
        self.starts = starts[filled]
        self._edges = edges_of(stops[filled] - self.starts)

    @property
    def stops(self) -> np.ndarray:
        return self.starts + np.diff(self._edges)

    @classmethod
    def first(cls, rows: int) -> "Selection":
        """Select the first so many rows."""
        return cls(np.array([0]), np.array([rows]))

    @classmethod
    def covering(cls, starts: np.ndarray, stops: np.ndarray) -> "Selection":
        """Select the rows of ranges that may overlap and come in any order."""
        order = np.argsort(starts, axis=None, kind="stable")
        starts, reach = starts.ravel()[order], np.maximum.accumulate(stops.ravel()[order])
        is_first = np.append(True, starts[1:] > reach[:-1])[: len(starts)]
        return cls(starts[is_first], reach[np.roll(is_first, -1)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows that are at these positions."""
        if len(self.starts) == 1:
            return positions + self.starts[0]
        ranges = self._edges.searchsorted(positions, "right") - 1
        return positions + (self.starts[ranges] - self._edges[ranges])

    def rows(self) -> np.ndarray:
        """Return every selected row."""
        rows = np.repeat(self.starts - self._edges[:-1], np.diff(self._edges))
        rows += np.arange(len(self))
        return rows

    def positions_of(self, rows: np.ndarray) -> np.ndarray:
        """Return how many selected rows come before each of `rows`."""
        if not len(self):
            return np.zeros_like(rows)
        ranges = np.maximum(self.starts.searchsorted(rows, "right") - 1, 0)
        before = self._edges[ranges]
        return np.clip(before + rows - self.starts[ranges], before, self._edges[ranges + 1])

    def within(self, positions: "Selection") -> "Selection":
        """Select the rows that are at those positions of this selection."""
        if len(self.starts) == 1:  # The general way needs several times the memory.
            return Selection(positions.starts + self.starts[0], positions.stops + self.starts[0])
        cuts = np.union1d(self._edges, np.concatenate([positions.starts, positions.stops]))
        kept = np.diff(positions.positions_of(cuts)) > 0
        starts = self.rows_at(cuts[:-1][kept])
        return Selection(starts, starts + np.diff(cuts)[kept])

    def complement(self, total: int) -> "Selection":
        """Select the other rows below `total`."""
        return Selection(np.append(0, self.stops), np.append(self.starts, total))

    def __or__(self, other: "Selection") -> "Selection":
        starts, stops = np.append(self.starts, other.starts), np.append(self.stops, other.stops)
        return Selection.covering(starts, stops)

    def without(self, other: "Selection") -> "Selection":
        """Select the rows that `other` does not."""
        total = int(max(self.stops.max(initial=0), other.stops.max(initial=0)))
        return (self.complement(total) | other).complement(total)

    def runs_between(self, start: int, stop: int) -> np.ndarray:
        """Return the start and stop of each range, cut to these rows and counted from `start`."""
        first = max(int(self.starts.searchsorted(start, "right")) - 1, 0)
        last = int(self.starts.searchsorted(stop))
        starts = self.starts[first:last]
        runs = np.stack([starts, starts + np.diff(self._edges[first : last + 1])], 1)
        runs = runs.clip(start, stop) - start
        return runs[runs[:, 1] > runs[:, 0]]


def hold_out_rows(rows: int, fraction: float, seed: int) -> Selection:
    """Select a fraction of the rows, spread over all of them."""
    wanted = _held_out_count(rows, fraction, "row")
    run = 1 + wanted // MOST_HELD_OUT_RUNS
    runs = ceil_div(wanted, run)
    starts = _spread_sample(rows // run, min(runs, rows // run), seed) * run
    stops = starts + run
    stops[-1] -= max(0, len(starts) * run - wanted)
    return Selection(starts, stops)


def hold_out_trajectories(edges: np.ndarray, fraction: float, seed: int) -> Selection:
    """Select the rows of a fraction of the trajectories, which lie between `edges`."""
    wanted = _held_out_count(len(edges) - 1, fraction, "trajectory")
    chosen = _spread_sample(len(edges) - 1, wanted, seed)
    return Selection(edges[chosen], edges[chosen + 1])


def hold_out_by_length(edges: np.ndarray, fraction: float, seed: int) -> Selection:
    """Select whole trajectories with about that fraction of the rows, or else the shortest."""
    lengths, room = np.diff(edges), 1.25 * fraction * edges[-1]
    order = generator(seed, Purpose.SPLIT).permutation(len(lengths))
    order = order[lengths[order] <= room]
    chosen = (
        np.sort(order[np.cumsum(lengths[order]) <= room]) if len(order) else lengths.argsort()[:1]
    )
    return Selection(edges[chosen], edges[chosen + 1])


def require_share(fraction: float) -> None:
    if not 0 < fraction < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, not {fraction}.")


def _held_out_count(total: int, fraction: float, unit: str) -> int:
    require_share(fraction)
    if total < 2:
        remedy = "Give validation data of its own, or set valid_fraction to 0."
        if unit == "trajectory":
            remedy += " With series, the end of the trajectory is held out."
        raise TooLittleData(f"The data has {total} {unit}, so none can be held out. {remedy}")
    return min(max(round(total * fraction), 1), total - 1)


def _spread_sample(total: int, count: int, seed: int) -> np.ndarray:
    """Return `count` rising numbers below `total`, one at random from each equal interval."""
    if total // 2 < count < total:  # Intervals of one would leave the seed nothing to choose.
        return np.delete(np.arange(total), _spread_sample(total, total - count, seed))
    edges = np.arange(count + 1) * total // count
    return generator(seed, Purpose.SPLIT).randint(edges[:-1], edges[1:], dtype=np.int64)

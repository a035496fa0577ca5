"""Splits data of which some rows are on their side already, so that none of them changes sides."""

from typing import NamedTuple

import numpy as np

from hpctrain.data.order import Purpose, generator
from hpctrain.data.reader.groups import Groups, HoldOut
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import MOST_HELD_OUT_RUNS, Selection
from hpctrain.data.reader.splitting import has_windows
from hpctrain.data.reader.window_table import WindowTable

# A series is held out in stretches of at least so many windows, since none spans two sides.
_SPANS_PER_STRETCH = 3


class Sides(NamedTuple):
    """The stored rows that an earlier split has dealt with, and those of them that it held out."""

    known: Selection
    held: Selection


def held_out_after(
    earlier: Sides, table: Table | WindowTable, longer: Table | WindowTable, rule: HoldOut
) -> Selection:
    """Select the stored rows that are held out: the earlier ones, and the rule's share of the rest.

    The share is counted on from the earlier rows, so it is reached even one row at a time.
    """
    known, held = earlier
    total = len(table.catalog.stored)
    if rule.chosen is not None:  # What the files say of a row comes first.
        free = known.without(table.selection.within(rule.marked or Selection.first(0)))
        return held.without(free.complement(total)) | table.selection.within(rule.chosen).without(
            free
        )
    if rule.groups and isinstance(table, Table):
        # A group is never cut, even if the earlier sides were those of other rows in such files.
        unused = table.selection.complement(total)
        groups = _groups_of_rows(table, longer, rule, total)
        assert groups
        return _held_groups(groups, Sides(known.without(unused), held.without(unused)), rule)
    if not len(new := known.complement(total)):
        return held
    is_series = isinstance(table, WindowTable) and table.catalog.series
    if is_series and not (rule.groups or rule.folds):
        return _with_end_of_series(held, new, rule.fraction, total, _stretch(table, longer))
    if (groups := _groups_of_rows(table, longer, rule, total)) is None:
        order = generator(rule.seed, Purpose.SPLIT, len(known))
        run = 1 + int(len(new) * (rule.fraction or 1 / (rule.folds or 1))) // MOST_HELD_OUT_RUNS
        runs = Groups.between(np.append(np.arange(0, len(new), run), len(new)), "row")
        chosen = order.permutation(_turns(len(known) // run, len(runs.numbers), rule))
        return held | new.within(runs.positions(np.flatnonzero(chosen)))
    return held | _held_groups(groups, earlier, rule).without(known)


def _held_groups(groups: Groups, earlier: Sides, rule: HoldOut) -> Selection:
    """Select the groups that were held out, and the rule's share of those that are new."""
    in_known, in_held = (
        np.bincount(groups.numbers, np.diff(rows.positions_of(groups.edges))) for rows in earlier
    )
    is_held = 2 * in_held > in_known  # New rows of an earlier group join it.
    fresh = np.flatnonzero(in_known == 0)
    turns = _turns(len(in_known) - len(fresh), len(fresh), rule)
    is_held[fresh] = generator(rule.seed, Purpose.SPLIT, len(earlier.known)).permutation(turns)
    return groups.positions(np.flatnonzero(is_held))


def _with_end_of_series(
    held: Selection, new: Selection, fraction: float, total: int, stretch: int
) -> Selection:
    """Hold out the newest steps, once validation lacks enough for half a stretch.

    A stretch that earlier files have begun is completed first, since its windows lie within it.
    """
    start, stop = new.starts[-1:], new.stops[-1:]
    begun = held.starts[held.stops == start]
    held |= Selection(start[: len(begun)], np.minimum(begun + stretch, stop[: len(begun)]))
    lacking = min(round(fraction * total) - len(held), round(fraction * len(new)) + stretch)
    if 2 * lacking < stretch:
        return held
    return held | new.within(Selection.first(len(new)).without(Selection.first(len(new) - lacking)))


def _stretch(table: Table | WindowTable, longer: Table | WindowTable) -> int:
    assert isinstance(table, WindowTable) and isinstance(longer, WindowTable)
    return _SPANS_PER_STRETCH * max(table.catalog.span, longer.catalog.span, table.catalog.stride)


def _turns(before: int, count: int, rule: HoldOut) -> np.ndarray:
    """Return which of `count` more groups are held out, after `before` earlier ones."""
    numbers = before + np.arange(count + 1)
    if rule.folds:
        return numbers[:-1] % rule.folds == rule.fold
    return np.diff(np.round(numbers * rule.fraction)) > 0


def _groups_of_rows(
    table: Table | WindowTable, longer: Table | WindowTable, rule: HoldOut, total: int
) -> Groups | None:
    """Return the runs of stored rows that go to one side together, or None if each goes alone."""
    if rule.groups:
        starts = table.selection.rows_at(rule.groups.edges[1:-1])
        if isinstance(table, WindowTable):
            starts = table.catalog.starts(starts)
        return rule.groups._replace(edges=np.concatenate([[0], starts, [total]]))
    if not (isinstance(table, WindowTable) and has_windows(table)):
        return None
    if not table.catalog.series:
        return Groups.between(table.catalog.segment_edges, "trajectory")
    edges = np.append(np.arange(0, total, _stretch(table, longer)), total)
    return Groups.between(edges, "stretch")

"""Chooses the rows that are held out. Windows are split by frames, so none is on both sides."""

import numpy as np

from hpctrain.base.errors import TooLittleData
from hpctrain.data.periods import Period
from hpctrain.data.reader.groups import Groups, HoldOut
from hpctrain.data.reader.period_rows import frames_in
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import (
    Selection,
    hold_out_by_length,
    hold_out_trajectories,
    require_share,
)
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.data.sizing import share


def split_positions(
    table: Table | WindowTable, longer: Table | WindowTable, rule: HoldOut
) -> tuple[Selection, Selection]:
    """Return the positions for training in `table`, and those for validation in `longer`.

    Both tables have the same frames, but their windows may differ in length.
    """
    if isinstance(table, WindowTable) and has_windows(table):
        assert isinstance(longer, WindowTable)
        frames = _held_out_frames(table, rule)
        others = _positions_inside(table, frames.complement(len(table.catalog.stored)), "training")
        return others, _positions_inside(longer, frames, "validation")
    if (rows := rule.stored_rows) is None:
        held_out = rule.positions(len(table))
    else:
        held_out = Selection(*map(table.selection.positions_of, (rows.starts, rows.stops)))
    return held_out.complement(len(table)), held_out


def held_out_rows(table: Table | WindowTable, rule: HoldOut) -> Selection:
    """Select the stored rows that the rule holds out."""
    if isinstance(table, WindowTable) and has_windows(table):
        return _held_out_frames(table, rule)
    return table.selection.within(split_positions(table, table, rule)[1])


def has_windows(table: WindowTable) -> bool:
    """Return whether the rows are windows over time, and not just plain rows to be cropped."""
    return any(field.steps for field in table.catalog.fields.values())


def positions_outside(table: Table | WindowTable, period: Period) -> Selection:
    """Select the positions of the rows or windows that lie wholly outside the period."""
    stored = table.catalog.stored
    rows = frames_in(stored, period).complement(len(stored))
    if isinstance(table, WindowTable):
        rows = table.catalog.inside(rows)
    found = Selection(*map(table.selection.positions_of, (rows.starts, rows.stops)))
    if not len(found):
        raise TooLittleData(f"{period} leaves nothing to train on. Shorten it, or give more data.")
    return found


def warning_of_fraction(table: Table | WindowTable, kept: int, rule: HoldOut) -> str | None:
    """Return a warning if the rows `kept` for training are far from the fraction asked for."""
    found = 1 - kept / len(table)
    if not (rule.fraction and _is_far_off(found, rule.fraction)):
        return None
    words = f"valid_fraction is {rule.fraction:g}, but {found:.0%} of the"
    if rule.groups:
        return f"{words} rows are held out, since each {rule.groups.noun} is kept whole."
    if isinstance(table, WindowTable) and table.catalog.span > 1 and not table.catalog.series:
        return (
            f"{words} windows are held out, since trajectories are kept whole. If they are pieces "
            "of one, set series."
        )
    return None


def frames_under(table: WindowTable, positions: Selection) -> Selection:
    """Select the frames from the first of those windows to the last, within each trajectory."""
    windows, rows = table.catalog, table.selection.within(positions)
    cuts = np.union1d(rows.positions_of(windows.trajectory_edges), rows.positions_of(rows.starts))
    firsts, lasts = (windows.starts(rows.rows_at(ends)) for ends in (cuts[:-1], cuts[1:] - 1))
    return Selection.covering(firsts, lasts + windows.span)


def _held_out_frames(table: WindowTable, rule: HoldOut) -> Selection:
    if rule.stored_rows is not None:
        return Selection.covering(rule.stored_rows.starts, rule.stored_rows.stops)
    if not (rule.folds or rule.groups):
        return _fraction_of_frames(table, rule.fraction, rule.seed)
    if rule.folds and table.catalog.series and not rule.groups:
        block = share(len(table), rule.fold, rule.folds)
        return frames_under(table, Selection(np.array([block.start]), np.array([block.stop])))
    edges = table.selection.positions_of(table.catalog.trajectory_edges)
    rule = rule._replace(groups=rule.groups or Groups.between(edges, "trajectory"))
    return frames_under(table, rule.positions(len(table)))


def _fraction_of_frames(table: WindowTable, fraction: float, seed: int) -> Selection:
    """Select the frames at the end of a series, or else those of whole trajectories."""
    windows, selection = table.catalog, table.selection
    if windows.series:
        require_share(fraction)
        first, last = windows.starts(selection.rows_at(np.array([0, len(table) - 1])))
        end = min(last + windows.span + windows.stride - 1, len(windows.stored))
        return Selection(np.array([end - max(1, round((end - first) * fraction))]), np.array([end]))
    edges = np.unique(selection.positions_of(windows.trajectory_edges))
    chosen = hold_out_trajectories(edges, fraction, seed)
    if _is_far_off(len(chosen) / len(table), fraction) and table.blocks.rules.splits_by_length:
        by_length = hold_out_by_length(edges, fraction, seed)
        chosen = min(chosen, by_length, key=lambda rows: abs(len(rows) / len(table) - fraction))
    segments = windows.trajectory_edges.searchsorted(selection.rows_at(chosen.starts), "right") - 1
    return Selection(windows.segment_edges[segments], windows.segment_edges[segments + 1])


def _positions_inside(table: WindowTable, frames: Selection, part: str) -> Selection:
    """Select the positions of the table's windows that lie wholly in these frames."""
    rows, selection = table.catalog.inside(frames), table.selection
    found = Selection(selection.positions_of(rows.starts), selection.positions_of(rows.stops))
    if not len(found):
        raise TooLittleData(
            f"The split leaves {len(frames):,} steps for {part}, and no window of "
            f"{table.catalog.span} fits in them. Change valid_fraction or folds, or "
            "shorten the window or the rollout."
        )
    return found


def _is_far_off(found: float, fraction: float) -> bool:
    return not fraction / 3 <= found <= 2 * fraction

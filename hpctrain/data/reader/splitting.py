"""Which windows are held out for validation. The steps are split, so none is on both sides."""

import numpy as np

from hpctrain.data.reader.selection import (
    Selection,
    hold_out_by_length,
    hold_out_trajectories,
    require_share,
)
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.errors import InputError


def held_out_steps(table: WindowTable, fraction: float, seed: int) -> Selection:
    """The end of a series, or else whole trajectories."""
    windows, selection = table.catalog, table.selection
    if windows.series:
        require_share(fraction)
        first, last = windows.starts(selection.rows_at(np.array([0, len(table) - 1])))
        end = min(last + windows.span + windows.stride - 1, len(windows.stored))
        return Selection(np.array([end - max(1, round((end - first) * fraction))]), np.array([end]))
    edges = np.unique(selection.positions_of(windows.trajectory_edges))
    chosen = hold_out_trajectories(edges, fraction, seed)
    if is_far_off(len(chosen) / len(table), fraction) and table.blocks.version > 1:
        by_length = hold_out_by_length(edges, fraction, seed)
        chosen = min(chosen, by_length, key=lambda rows: abs(len(rows) / len(table) - fraction))
    stretches = windows.trajectory_edges.searchsorted(selection.rows_at(chosen.starts), "right") - 1
    return Selection(windows.stretch_edges[stretches], windows.stretch_edges[stretches + 1])


def positions_inside(table: WindowTable, steps: Selection, part: str) -> Selection:
    """Those of the table's windows that lie wholly in these steps."""
    rows, selection = table.catalog.inside(steps), table.selection
    found = Selection(selection.positions_of(rows.starts), selection.positions_of(rows.stops))
    if not len(found):
        raise InputError(
            f"valid_fraction leaves {len(steps):,} steps for {part}, and no window of "
            f"{table.catalog.span} fits in them. Change it, or shorten the window or the rollout."
        )
    return found


def is_far_off(share: float, fraction: float) -> bool:
    return not fraction / 3 <= share <= 2 * fraction

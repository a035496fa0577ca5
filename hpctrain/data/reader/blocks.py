"""How the memory budget is spent: the size of blocks and rounds, and the number of lanes."""

from dataclasses import dataclass

import numpy as np

from hpctrain.base.units import format_size
from hpctrain.data.order import CURRENT_RULES, OrderRules
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sizing import ceil_div, edges_of

DEFAULT_BUDGET = "256MiB"

_BLOCK_BYTES = 2**20
_MOST_BLOCKS = 2**23  # Blocks grow beyond this count, so that an epoch's plan stays small.
_BLOCKS_PER_ROUND = 128
_FEWEST_BLOCKS_PER_ROUND = 8
_MOST_CUTS_OF_A_CHUNK = 4
_OVERLAPS_PER_BLOCK = 8
_MOST_SLOTS_PER_LANE = 64
_LARGE_BATCH = 4096
_BLOCKS_IN_PASSING = 4  # As stored, decoded and converted.
_WASTEFUL_REPEATS = 4
_BOOKKEEPING_PER_ROW = 24  # Its number, and its place in the shuffle.
_BYTES_PER_PLANNED_BLOCK = 64
_FEW_BLOCKS = 2**14  # Their plan is too small to matter.
_TOLERATED_EXCESS = 1.25


@dataclass(frozen=True)
class Blocks:
    """The read plan of a table: runs of rows that are read in one go, each within one group.

    Attributes:
        edges: The position at which each block starts, and at which the last ends.
        row_bytes: What one row counts against the budget.
        round_rows: The rows that are read at a time, if the data streams.
        fits_in_memory: Whether the rows alone fit the budget.
        is_kept: Whether they also fit the room that other data leaves, and so are read once.
        chunk_rows: The most rows that must be decoded to read one.
        cuts_chunks: Whether chunks are too large for the budget, so that a block is part of one.
        counts_text: Whether text is counted as long as it is, and not as short.
        joins_trajectories: Whether a block may hold several, because they are so many.
        rules: The rules of the order's version.
        warning: Why reading will be slow, if it will.
    """

    edges: np.ndarray
    row_bytes: int
    round_rows: int
    fits_in_memory: bool
    is_kept: bool
    chunk_rows: int
    cuts_chunks: bool
    counts_text: bool
    joins_trajectories: bool
    rules: OrderRules
    warning: str | None

    @classmethod
    def plan(
        cls,
        catalog: Catalog | Windows,
        selection: Selection,
        budget: int,
        room: int | None = None,
        rules: OrderRules = CURRENT_RULES,
    ) -> "Blocks":
        """Cut the selected rows into blocks.

        A third of the budget is served, a third is read ahead, and a third holds leftovers.

        The budget shapes the blocks. The buffers take only `room`, if that is given.
        Version 1 of the order may exceed the budget, but runs that began in it must go on.
        """
        outputs = catalog.outputs.values()
        assumed = _BOOKKEEPING_PER_ROW + sum(output.row_bytes for output in outputs)
        measured = _BOOKKEEPING_PER_ROW + sum(output.measured_row_bytes for output in outputs)
        # The order that `assumed` gives is that of version 1, so it stands unless it is far out.
        held = min(len(selection) * assumed, budget) * measured / assumed
        counts_text = rules.measures_text and held > _TOLERATED_EXCESS * budget
        row_bytes = measured if counts_text else assumed
        chunk_rows, heaviest = _chunk_rows(catalog)
        overlap = 0  # The rows' worth of frames that a block of windows shares with the next.
        if isinstance(catalog, Windows) and rules.shares_frames:
            row_bytes = _BOOKKEEPING_PER_ROW + catalog.row_bytes()
            chunk_rows = -(-chunk_rows // catalog.stride)
            overlap = (catalog.span - 1) // catalog.stride
        round_rows = max(1, budget // 3 // row_bytes)
        wanted = min(_BLOCK_BYTES // row_bytes, round_rows // _BLOCKS_PER_ROUND)
        wanted = max(wanted, ceil_div(len(catalog), _MOST_BLOCKS), 1)

        if overlap:  # It is read twice, in whole chunks, so it must be a small part of a block.
            shared = ceil_div(overlap, most := int(chunk_rows.max())) * most
            wanted = max(wanted, min(_OVERLAPS_PER_BLOCK * shared, round_rows // 2))

        # Very large chunks would leave too few blocks to mix, so they are decoded a few times.
        largest = max(1, round_rows // _FEWEST_BLOCKS_PER_ROUND, wanted if overlap else 0)
        cuts = np.minimum(-(-chunk_rows // largest), _MOST_CUTS_OF_A_CHUNK)
        block_rows = -(-chunk_rows // cuts) * np.maximum(wanted // chunk_rows, 1)
        most_trajectories = max(_FEW_BLOCKS, budget // _BYTES_PER_PLANNED_BLOCK)
        trajectories = int(catalog.trajectories.sum())
        are_many = trajectories > max(most_trajectories, len(catalog.groups))
        joins_trajectories = rules.joins_trajectories and are_many
        edges = selection.positions_of(_block_edges(catalog, block_rows, joins_trajectories))
        edges = edges[np.append(True, edges[1:] > edges[:-1])]

        fits_in_memory = len(selection) * row_bytes <= budget
        warning = None
        if not fits_in_memory and cuts.max() > 1:
            worst = int(chunk_rows.argmax())
            file, group = catalog.groups[worst]
            needed = int(chunk_rows[worst]) * row_bytes * 3 * _FEWEST_BLOCKS_PER_ROUND
            warning = (
                f"In {file.path}, {group.columns[heaviest[worst]].storage.path!r} has chunks of "
                f"{chunk_rows[worst]:,} rows, so shuffled reading will be slow and mix poorly. "
                f"Raise memory_budget to {format_size(needed * 1.01)}, or rechunk the files with "
                "`hpctrain pack`."
            )
        room = room or budget
        return cls(
            edges,
            row_bytes,
            round_rows=max(1, room // 3 // row_bytes),
            fits_in_memory=fits_in_memory,
            is_kept=len(selection) * row_bytes <= room,
            chunk_rows=int(chunk_rows.max()),
            cuts_chunks=bool(cuts.max() > 1),
            counts_text=counts_text,
            joins_trajectories=joins_trajectories,
            rules=rules,
            warning=warning,
        )

    @property
    def typical_rows(self) -> int:
        return max(1, ceil_div(int(self.edges[-1]), max(1, len(self.edges) - 1)))

    @property
    def is_chunked(self) -> bool:
        """Whether reading part of a block costs as much as reading whole chunks."""
        return self.chunk_rows > 1

    @property
    def fewest_lanes(self) -> int:
        """The lanes that leave each about two blocks: a power of two, which divides well."""
        lanes = min(self.round_rows // (2 * self.typical_rows), 8 * _BLOCKS_PER_ROUND)
        return 1 << max(0, lanes.bit_length() - 1)

    def default_lanes(self, batch_size: int) -> int:
        """Return the lanes for a batch size.

        A large batch may be that of many ranks, which should each have a lane of their own.
        """
        lanes = self.fewest_lanes
        # A rank holds a whole step of each lane that it has a slot in.
        breaks_budget = batch_size // lanes >= 3 * (self.round_rows + 1)
        # Ranks would decode chunks that are cut more than once in any case.
        is_large = batch_size > _LARGE_BATCH and not self.cuts_chunks
        if not self.rules.adds_lanes or not (is_large or breaks_budget):
            return lanes
        # Where a step takes a whole block, lanes may be narrower at no cost to few ranks.
        slots = min(_MOST_SLOTS_PER_LANE, 1 << (self.typical_rows - 1).bit_length())
        return max(lanes, ceil_div(batch_size, slots))

    def spare_rows(self, held: int) -> int:
        """Return the rows of leftovers that fit beside `held` rows: at least a round's worth."""
        in_passing = _BLOCKS_IN_PASSING * self.typical_rows
        return max(self.round_rows, 3 * self.round_rows - held - in_passing)

    def crowding(self, ranks: int, lanes: int) -> str | None:
        """Return a warning if so many ranks share a lane that they read the data many times."""
        if self.fits_in_memory or ranks < _WASTEFUL_REPEATS * lanes:
            return None
        return (
            f"{ranks:,} ranks share {lanes:,} lanes, so a shuffled epoch reads the data about "
            f"{ranks / lanes:.0f} times. Set lanes to {ranks} or a multiple of it."
        )

    def thrashing(self, lanes: int, rows_at_once: int) -> str | None:
        """Return a warning if one rank has so many lanes that it decodes chunks many times."""
        repeats = ceil_div(min(self.chunk_rows, self.typical_rows), rows_at_once)
        if repeats < _WASTEFUL_REPEATS or lanes <= self.fewest_lanes:
            return None
        return (
            f"One rank reads {lanes:,} lanes and cannot hold a chunk for each, so it decodes the "
            f"data about {repeats} times. Set lanes to {self.fewest_lanes} for each rank, or "
            "raise memory_budget."
        )


def _chunk_rows(catalog: Catalog | Windows) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's rows per chunk in its costliest column, and that column's number."""
    row_bytes = {o.column: o.row_bytes for o in reversed(catalog.outputs.values())}
    rows = catalog.chunk_rows
    heaviest = ((rows - 1) * [row_bytes[place] for place in range(rows.shape[1])]).argmax(axis=1)
    return rows[np.arange(len(rows)), heaviest], heaviest


def _block_edges(
    catalog: Catalog | Windows, block_rows: np.ndarray, joins_trajectories: bool
) -> np.ndarray:
    if joins_trajectories:
        starts = catalog.group_edges
    else:
        starts = catalog.trajectory_edges
        block_rows = np.repeat(block_rows, catalog.trajectories)
    counts = -(-np.diff(starts) // block_rows)
    edges = np.arange(counts.sum())
    edges *= np.repeat(block_rows, counts)
    edges += np.repeat(starts[:-1] - edges_of(counts)[:-1] * block_rows, counts)
    return np.append(edges, starts[-1])

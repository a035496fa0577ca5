"""Planning one rank's epoch of 10^10 rows, and how much many ranks read. No file is involved."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.base.units import parse_size
from hpctrain.data.fields import Field
from hpctrain.data.order import Epoch, InLanes
from hpctrain.data.reader.blocks import DEFAULT_BUDGET, Blocks
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.read_ahead import ReadAhead
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import slots_of
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.hdf5.source import HDF5
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.source import Stamp
from hpctrain.data.sources.storage import Storage
from tests.benchmarks.measure import Ratio, interleave, seconds

ROWS_PER_SHARD, ROWS_PER_RANK, CHUNK_ROWS = 100_000, 64, 4096
FLOAT = np.dtype("f4")


def scanned(number, is_chunked):
    """What the scan of a shard of 32 floats a row would give. Neighbours differ in their rows."""
    rows = ROWS_PER_SHARD + (number // 2 % 1000) * (1 if number % 2 else -1)
    layout = {"chunks": (CHUNK_ROWS, 32), "filters": (1,)} if is_chunked else {"offset": 2048}
    column = Column(Storage("x", (rows, 32), FLOAT, True, **layout), 0, None, rows, (32,), FLOAT)
    return ScannedFile(HDF5, (Stamp(f"/data/{number}.h5", 0, 0),), (RowGroup((column,), rows, 1),))


def blocks_of(shards, is_chunked=False):
    catalog = Catalog([scanned(n, is_chunked) for n in range(shards)], {"x": Field("x")})
    return catalog, Blocks.plan(catalog, Selection.first(len(catalog)), parse_size(DEFAULT_BUDGET))


def reads_of(catalog, blocks, rank, ranks):
    """Works out every batch of the rank's epoch, and gives each read's start and stop."""
    epoch = Epoch(len(catalog), ROWS_PER_RANK * ranks)
    slots, lanes = slots_of(epoch.batch_size, rank, ranks), blocks.default_lanes(epoch.batch_size)
    order = InLanes(epoch, slots, blocks.round_rows, blocks.edges, lanes)
    rounds, leftovers = map(order.round, range(order.count)), ReadAhead(blocks, order)
    runs = [p.run for plan in rounds for p in leftovers.pieces(plan.reads) if p.is_new]
    return np.array([(run.start, run.stop) for run in runs]).T


def plan(shards):
    reads_of(*blocks_of(shards), rank=2049, ranks=4096)


def peak_megabytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def reading(catalog, blocks, ranks):
    """From the first, a middle and the last rank. A chunk that a read touches counts whole."""
    read, smallest, chunk, edges = [], [], blocks.chunk_rows, catalog.file_edges
    for rank in (0, ranks // 2, ranks - 1):
        starts, stops = reads_of(catalog, blocks, rank, ranks)
        files = edges.searchsorted(starts, "right") - 1
        firsts = starts - (starts - edges[files]) % chunk
        lasts = np.minimum(stops + (edges[files] - stops) % chunk, edges[files + 1])
        read.append(int((lasts - firsts).sum()))
        # The rank's part of the data, and each shard, must begin and end somewhere.
        smallest.append(int((stops - starts)[1:-1][(stops < edges[files + 1])[1:-1]].min()))
    name = f"{ranks:,} ranks, {'gzip' if blocks.is_chunked else 'contiguous'}:"
    share = [len(catalog) / ranks]
    yield Ratio(f"{name} read against stored", read, share, "rows a rank", at_most=1.2)
    if ranks > 64:
        least = [min(smallest)], [CHUNK_ROWS]
        yield Ratio(f"{name} smallest read against a chunk", *least, "rows", at_least=1)


def run(folder: Path) -> list[Ratio]:
    plans = {shards: partial(plan, shards) for shards in (100_000, 10_000)}
    times = interleave({str(n): partial(seconds, work) for n, work in plans.items()}).values()
    large, small = ([peak_megabytes(work)] for work in plans.values())
    layouts = [blocks_of(10_000, is_chunked) for is_chunked in (False, True)]
    return [
        Ratio("Planning 10^10 rows against 10^9: time", *times, "s", at_most=20),
        Ratio("Planning 10^10 rows against 10^9: memory", large, small, "MB", at_most=20),
        Ratio("Planning 10^10 rows: memory against 1 GB", large, [1000], "MB", at_most=1),
        *(r for layout in layouts for ranks in (64, 512, 4096) for r in reading(*layout, ranks)),
    ]

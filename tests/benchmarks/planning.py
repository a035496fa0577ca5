"""Planning one rank's epoch of 10^10 rows, and how much many ranks read. No file is involved."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.data.fields import Field
from hpctrain.data.order import Epoch, InLanes
from hpctrain.data.reader.blocks import DEFAULT_BUDGET, Blocks
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import slots_of
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.hdf5.source import HDF5
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.source import Stamp, Storage
from hpctrain.units import parse_size
from tests.benchmarks.measure import Ratio, interleave, seconds

ROWS_PER_SHARD, ROWS_PER_RANK = 100_000, 64
FLOAT = np.dtype("f4")


def scanned(number):
    """What the scan of a shard of 32 floats a row would give. Neighbours differ in their rows."""
    rows = ROWS_PER_SHARD + (number // 2 % 1000) * (1 if number % 2 else -1)
    column = Column(Storage("x", (rows, 32), FLOAT, True, 2048), 0, None, rows, (32,), FLOAT)
    return ScannedFile(HDF5, (Stamp(f"/data/{number}.h5", 0, 0),), (RowGroup((column,), rows, 1),))


def blocks_of(shards):
    catalog = Catalog([scanned(number) for number in range(shards)], {"x": Field("x")})
    return catalog, Blocks.plan(catalog, Selection.first(len(catalog)), parse_size(DEFAULT_BUDGET))


def rows_read(catalog, blocks, rank, ranks, lanes=None):
    """Works out every read and every batch of the rank's epoch."""
    epoch = Epoch(len(catalog), ROWS_PER_RANK * ranks)
    slots = slots_of(epoch.batch_size, rank, ranks)
    order = InLanes(epoch, slots, blocks.round_rows, blocks.edges, lanes or blocks.default_lanes)
    rounds = map(order.round, range(order.count))
    return sum(read.stop - read.start for plan in rounds for read in plan.reads)


def plan(shards):
    rows_read(*blocks_of(shards), rank=2049, ranks=4096)


def peak_megabytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def amplification(catalog, blocks, ranks, lanes):
    """From the first, a middle and the last rank."""
    read = [rows_read(catalog, blocks, rank, ranks, lanes) for rank in (0, ranks // 2, ranks - 1)]
    name = f"Read by {ranks:,} ranks in {lanes or blocks.default_lanes:,} lanes against stored"
    return Ratio(name, read, [len(catalog) / ranks], "rows a rank")


def run(folder: Path) -> list[Ratio]:
    plans = {shards: partial(plan, shards) for shards in (100_000, 10_000)}
    times = interleave({str(n): partial(seconds, work) for n, work in plans.items()}).values()
    large, small = ([peak_megabytes(work)] for work in plans.values())
    catalog, blocks = blocks_of(10_000)
    return [
        Ratio("Planning 10^10 rows against 10^9: time", *times, "s", at_most=20),
        Ratio("Planning 10^10 rows against 10^9: memory", large, small, "MB", at_most=20),
        Ratio("Planning 10^10 rows: memory against 1 GB", large, [1000], "MB", at_most=1),
        *(amplification(catalog, blocks, ranks, None) for ranks in (64, 512, 4096)),
        *(amplification(catalog, blocks, ranks, ranks) for ranks in (512, 4096)),
    ]

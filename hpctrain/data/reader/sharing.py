"""Data that fits the budget: each block is read by one rank, and each node holds one copy."""

import math
import mmap
from functools import partial

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all
from hpctrain.data.batch import Batch, aligned, view
from hpctrain.data.reader.node_memory import node_memory
from hpctrain.data.reader.reading import Table
from hpctrain.data.sizing import ceil_div, edges_of, share

_SENT_AT_ONCE = 2**25
_PAGE = mmap.PAGESIZE

# The row shape and type of each field, and under None those of the rows' numbers.
_Kinds = dict[str | None, tuple[tuple[int, ...], np.dtype]]
_Arrays = dict[str | None, np.ndarray]


def read_together(table: Table, comm: Communicator) -> Batch:
    """Every row on every rank, read-only. Each has its own text and ragged rows. Collective."""
    kinds: _Kinds = {name: (o.shape, o.dtype) for name, o in table.outputs.items()}
    kinds[None] = (), np.dtype(np.int64)
    texts = [name for name, (_, dtype) in kinds.items() if dtype.hasobject]
    pages = [
        0 if name in texts else ceil_div(len(table) * math.prod(shape) * dtype.itemsize, _PAGE)
        for name, (shape, dtype) in kinds.items()
    ]
    offsets = (edges_of(np.array(pages)) * _PAGE).tolist()
    memory, owners = node_memory(comm, offsets[-1])
    arrays = run_on_all(comm, partial(_laid_out, kinds, len(table), memory, offsets))
    rows = Batch({name: arrays[name] for name in table.outputs}, arrays[None])

    sent = texts if len(set(owners)) == 1 else list(kinds)
    writes_numbers = owners.index(owners[comm.rank]) == comm.rank
    for turn in _turns(table) if sent else [table.blocks.edges]:
        blocks = share(len(turn) - 1, comm.rank, comm.size)
        start, stop = int(turn[blocks.start]), int(turn[blocks.stop])
        run_on_all(comm, partial(table.read_into, view(rows, start, stop), start))
        parts = comm.allgather((start, {name: arrays[name][start:stop] for name in sent}))
        for rank, (first, part) in enumerate(parts):
            is_missing = writes_numbers and owners[rank] != owners[comm.rank]
            for name in sent if is_missing else texts:
                arrays[name][first : first + len(part[name])] = part[name]
    comm.allgather(None)  # Nobody reads before the last rows are written.
    for array in arrays.values():
        array.flags.writeable = False
    return rows


def _laid_out(kinds: _Kinds, rows: int, memory: mmap.mmap | None, offsets: list[int]) -> _Arrays:
    arrays: _Arrays = {}
    for (name, (shape, dtype)), offset in zip(kinds.items(), offsets, strict=False):
        if memory is None or dtype.hasobject:
            arrays[name] = aligned((rows, *shape), dtype)
        else:
            arrays[name] = np.ndarray((rows, *shape), dtype, memory, offset)
    return arrays


def _turns(table: Table) -> list[np.ndarray]:
    """The edges of a few blocks at a time. A turn is in memory as sent and as received."""
    blocks, turn_bytes = table.blocks, min(_SENT_AT_ONCE, table.scratch_bytes // 2)
    each = max(1, turn_bytes // (blocks.row_bytes * blocks.typical_rows))
    return [blocks.edges[n : n + each + 1] for n in range(0, len(blocks.edges) - 1, each)]

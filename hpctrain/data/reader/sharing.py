"""Data that fits the budget: each block is read by one rank, and each node holds one copy.

A node's copy is a file without a name, which the other ranks reach through its owner's entry in
/proc. So the kernel frees it with its last user, however they end.
"""

import math
import mmap
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all
from hpctrain.data.batch import Batch, aligned, view
from hpctrain.data.reader.reading import Table
from hpctrain.data.sizing import ceil_div, edges_of, share

_SENT_AT_ONCE = 2**25
_PAGE = mmap.PAGESIZE

# The row shape and type of each field, and under None those of the rows' numbers.
_Kinds = dict[str | None, tuple[tuple[int, ...], np.dtype]]
_Arrays = dict[str | None, np.ndarray]


def read_together(table: Table, comm: Communicator, head: Batch | None = None) -> Batch:
    """Give every rank all rows, read-only. Text and ragged rows are not shared. Collective.

    `head` holds the rows of the first blocks, if all ranks have those already.
    """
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
    edges = table.blocks.edges
    if head is not None:
        edges = edges[edges >= len(head.index)]
        for name in kinds if writes_numbers else texts:
            arrays[name][: edges[0]] = head.index if name is None else head[name]
    for turn in _turns(table, edges) if sent else [edges]:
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


def _turns(table: Table, edges: np.ndarray) -> list[np.ndarray]:
    """Return the edges of a few blocks at a time. A turn is in memory as sent and as received."""
    blocks, turn_bytes = table.blocks, min(_SENT_AT_ONCE, table.scratch_bytes // 2)
    each = max(1, turn_bytes // (blocks.row_bytes * blocks.typical_rows))
    return [edges[n : n + each + 1] for n in range(0, len(edges) - 1, each)]


class NodeMemory(NamedTuple):
    """A rank's map of its node's memory, and for each rank the rank that owns its memory."""

    memory: mmap.mmap | None  # None if this rank shares with nobody, and must allocate its own.
    owners: list[int]


class _Offer(NamedTuple):
    path: str
    file: tuple[int, int]  # Its device and inode.


def node_memory(comm: Communicator, size: int) -> NodeMemory:
    """Allocate `size` bytes that the ranks of a node share, if the system allows. Collective."""
    nodes = comm.allgather(node := _this_node())
    owner, memory = nodes.index(node), None
    with ExitStack() as cleanup:
        offer = None
        if owner == comm.rank and nodes.count(node) > 1 and size:
            with suppress(OSError):
                offer = _offer(size, cleanup)
        if offer := comm.allgather(offer)[owner]:
            with suppress(OSError):
                memory = _mapped(offer, size)
        owners = comm.allgather(comm.rank if memory is None else owner)
    return NodeMemory(memory, owners)


def _this_node() -> tuple[object, ...]:
    """Return a key that is equal for processes that can see each other in /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return socket.gethostname(), boot, Path("/proc/self/ns/pid").stat().st_ino, os.getuid()
    except OSError:
        return (os.urandom(16),)


def _offer(size: int, cleanup: ExitStack) -> _Offer:
    if hasattr(os, "memfd_create"):  # The size of /dev/shm does not limit this.
        file = cleanup.enter_context(os.fdopen(os.memfd_create("hpctrain"), "r+b"))
    else:  # Pythons that were built for old systems, such as conda's
        file = cleanup.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))  # noqa: SIM115
    # A lack of room is then an error here, and not a SIGBUS at the first write.
    os.posix_fallocate(file.fileno(), 0, size)
    status = os.fstat(file.fileno())
    return _Offer(f"/proc/{os.getpid()}/fd/{file.fileno()}", (status.st_dev, status.st_ino))


def _mapped(offer: _Offer, size: int) -> mmap.mmap | None:
    path = Path(offer.path)
    status = path.stat()
    if (status.st_dev, status.st_ino) != offer.file:  # A container may show another's /proc.
        return None
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), size)

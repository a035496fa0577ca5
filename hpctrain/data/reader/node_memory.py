"""Memory that the ranks of one node share.

It is a file without a name, which the others reach through its owner's entry in /proc. So the
kernel frees it with its last user, however they end.
"""

import mmap
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from hpctrain.base.collectives import Communicator


class NodeMemory(NamedTuple):
    """What one rank has got, and whose memory each rank has."""

    memory: mmap.mmap | None  # None if this rank shares with nobody, and must allocate its own.
    owners: list[int]


class _Offer(NamedTuple):
    path: str
    file: tuple[int, int]  # Its device and inode.


def node_memory(comm: Communicator, size: int) -> NodeMemory:
    """So many bytes for each node, where the system allows it. Collective."""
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
    """The same for processes that may see each other in /proc."""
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

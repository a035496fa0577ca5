"""Rows as the trainer cuts them up. Like `comparing`, this is an inner door of the reader."""

from hpctrain.base.collectives import Communicator
from hpctrain.data.dataset import ShardedDataset
from hpctrain.data.order import Epoch
from hpctrain.data.ragged import Elements
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.data.reader.serving import Supply


def supply_of(data: ShardedDataset, epoch: Epoch, readers: int, rank: int, ranks: int) -> Supply:
    """Its batches hold the rows of concatenated fields apart, so that they can still be cut."""
    return data.reader.supply(epoch, readers, ranks, warns=rank == 0)


def pin_values(
    data: ShardedDataset, comm: Communicator, this_pass: ChecksumPass | None = None
) -> None:
    """Read the data into memory, or take its checksums. A touch is then harmless. Collective."""
    data.reader.pin_values(comm, this_pass or ChecksumPass())


def ragged_fields(data: ShardedDataset) -> dict[str, Elements]:
    return data.reader.table.concatenated


def is_cut_by_size(data: ShardedDataset) -> bool:
    """Whether every rank can look at the whole of a global batch of ragged rows."""
    return data.reader.is_cut_by_size

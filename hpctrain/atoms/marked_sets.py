"""Finds the structures that their files put into a set, as n2p2's `begin set=test` does."""

import h5py
import numpy as np

from hpctrain.data import ShardedDataset


def marked_sets(data: ShardedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row whether it is marked for training, and whether for testing."""
    table = data.reader.table
    edges = table.catalog.file_edges
    marks = np.full(edges[-1], b"", "S6")  # which is too long for a word to be cut to "train"
    for file, start, stop in zip(table.catalog.files, edges, edges[1:], strict=False):
        if h5py.is_hdf5(file.path):
            with h5py.File(file.path, locking=False) as shard:
                stored = shard.get("set")
                is_text = isinstance(stored, h5py.Dataset) and stored.dtype.kind in "OS"
                if is_text and stored.shape == (stop - start,):
                    marks[start:stop] = stored[:]
    marks = np.char.lower(marks[table.selection.rows()])
    return marks == b"train", marks == b"test"

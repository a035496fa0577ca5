"""AnnData's sparse matrices, stored by rows (CSR) or by columns (CSC), as dense arrays."""

from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.conventions import numbers_in, text_in
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.storage import Box, Storage

_ENTRIES_AT_ONCE = 2**13


class Sparse(NamedTuple):
    """A sparse matrix. Line i along `axis` has the entries from `indptr[i]` to `indptr[i + 1]`."""

    axis: int
    data: Storage
    indices: Storage
    indptr: Storage

    def read(self, file: Source, shape: tuple[int, ...], box: Box, out: np.ndarray) -> None:
        """Fill `out` with the box of a matrix of that shape. Entries at one place add up."""
        lines, wanted = box[self.axis], box[1 - self.axis]
        edges = file.read(self.indptr, (range(lines.start, lines.stop + 1),)).astype(np.int64)
        if (np.diff(edges, prepend=0, append=self.data.shape[0]) < 0).any():
            raise ValueError("its indptr does not rise through its entries")
        out[...] = 0
        by_line = out.T if self.axis else out
        # Whole chunks at a time, so that none is decoded over and over.
        step = max(_ENTRIES_AT_ONCE, *self.data.chunks or (1,))
        for corner in range(edges[0] - edges[0] % step, edges[-1], step):
            entries = range(max(corner, edges[0]), min(corner + step, edges[-1]))
            places = file.read(self.indices, (entries,)).astype(np.int64)
            if ((places < 0) | (places >= shape[1 - self.axis])).any():
                raise ValueError("its indices lie outside its shape")
            kept = np.flatnonzero((places >= wanted.start) & (places < wanted.stop))
            if len(kept):
                line = edges.searchsorted(kept + entries.start, "right") - 1
                values = file.read(self.data, (entries,))[kept]
                np.add.at(by_line, (line, places[kept] - wanted.start), values)


def sparse_axis(node: h5py.HLObject) -> int | None:
    """Return 0 for a CSR matrix, 1 for a CSC matrix, and None for anything else."""
    if not isinstance(node, h5py.Group):
        return None
    kind = text_in(node.attrs, "encoding-type") or text_in(node.attrs, "h5sparse_format")
    return {"csr": 0, "csc": 1}.get(kind.removesuffix("_matrix"))


def sparse_shape(group: h5py.Group) -> tuple[int, ...]:
    """The shape of the dense matrix."""
    given = numbers_in(group.attrs, "shape" if "shape" in group.attrs else "h5sparse_shape")
    return tuple(int(length) for length in given)


def sparse_storage(group: h5py.Group, path: str, describe: Callable[[str], Storage]) -> Storage:
    """Return the storage of the matrix as one array. `describe` gives that of its datasets."""
    shape, axis = sparse_shape(group), sparse_axis(group) or 0
    data, indices, indptr = map(describe, ("data", "indices", "indptr"))
    if len(shape) != 2 or indptr.shape != (shape[axis] + 1,) or data.shape != indices.shape:
        raise InputError("is a sparse matrix whose parts do not fit its shape. Write it again.")
    # Any row of a CSC matrix takes a pass over all of it, as if each column were one chunk.
    chunks = (max(1, shape[0]), 1) if axis else None
    layout = Sparse(axis, data, indices, indptr)
    outsider = data.outsider or indices.outsider or indptr.outsider
    return Storage(path, shape, data.dtype, False, chunks=chunks, outsider=outsider, layout=layout)

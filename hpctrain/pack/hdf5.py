"""HDF5 files as a source, through the same reader that training uses."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py

from hpctrain.data.dataset import ShardedDataset
from hpctrain.data.fields import Field
from hpctrain.data.sources.hdf5.files import open_file
from hpctrain.data.sources.paths import find_files, natural_key
from hpctrain.errors import listing
from hpctrain.pack.source import Block, Choice, Column, Source


class HDF5Source(Source):
    noun = "field"

    def __init__(self, paths: list[Path], row_axis: int) -> None:
        self._files = find_files(paths)
        super().__init__(listing(paths, most=2), sum(Path(f).stat().st_size for f in self._files))
        self._row_axis = row_axis
        self._scanned: set[str] = set()
        root = h5py.Group(h5py.h5g.open(open_file(self._files[0]), b"/"))
        for name in sorted(root, key=natural_key):
            if isinstance(dataset := root.get(name), h5py.Dataset) and dataset.shape:
                self.columns[name] = Column(dataset.dtype)  # Only `find` knows what is read.

    def find(self, word: str) -> list[str]:
        """Any field that the reader knows, in whose paths * stands for groups."""
        if word not in self._scanned:
            data = self._open([word])
            self.columns[word] = Column(data.dtypes[word], data.shapes[word])
            self._scanned.add(word)
            if len(data.shapes) > 1:
                self.notes.append(f"Rows of {word} are padded, and their lengths are not kept.")
        return [word]

    def blocks(self, choice: Choice) -> Iterator[Block]:
        data = self._open(name for names in choice.values() for name in names)
        for batch in data.batches(self._block_rows(choice), shuffle=False):
            yield Block(self._join(choice, batch.__getitem__), (batch.index[-1] + 1) / len(data))

    def _open(self, names: Iterable[str]) -> ShardedDataset:
        fields = [Field(name, row_axis=self._row_axis) for name in names]
        with warnings.catch_warnings(action="ignore"):  # Slow chunks are why the user is here.
            return ShardedDataset(self._files, fields)

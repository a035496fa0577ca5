"""Predictions for rows of different lengths. Outputs for each element lie end to end."""

import numpy as np

from hpctrain.base.description import OutputArray, OutputDescription
from hpctrain.base.errors import InputError, RunError
from hpctrain.data import ShardedDataset
from hpctrain.data.fields import lengths_name
from hpctrain.data.sizing import edges_of
from hpctrain.data.sources.hdf5.arrays import LENGTHS_ATTRIBUTE
from hpctrain.workflows.hdf5_store import HDF5Store
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.predicting import output_name
from hpctrain.workflows.prediction_writer import Plan, PredictionWriter

_ROWS_AT_ONCE = 256


class RaggedWriter(PredictionWriter):
    """Writes outputs that have an entry for each row, or for each element of a ragged input.

    Only an output's lengths show which it is, and first rows of one element leave that open. So
    each possible reading gets a dataset, until a batch rules it out.
    """

    _store: HDF5Store

    def __init__(self, store: HDF5Store, plan: Plan, data: ShardedDataset) -> None:
        super().__init__(store, plan, OutputDescription())
        self._data: ShardedDataset | None = data
        self._edges = [np.arange(plan.rows + 1)]  # where each row starts, by each reading
        self._readings: dict[str, list[int]] = {}

    def publish(self) -> None:
        with naming(self._store.out, RunError):
            for name, (reading, *others) in self._readings.items():
                self._store.file.move(f"{name} {reading}", name)
                for other in others:
                    del self._store.file[f"{name} {other}"]
                if reading:
                    lengths = output_name(reading - 1, "lengths")
                    if lengths not in self._store.file:
                        self._store.file[lengths] = np.diff(self._edges[reading])
                    self._store.file[name].attrs[LENGTHS_ATTRIBUTE] = lengths
        super().publish()

    def _add_outputs(self) -> None:
        assert self._data is not None
        self._read_lengths(self._data)
        for name, bare, *_ in self._outputs:
            self._readings[name] = list(range(len(self._edges)))
            for reading, edges in enumerate(self._edges):
                shape = (edges[-1], *bare.shape[1:])
                self._store.add({f"{name} {reading}": bare._replace(shape=shape)})

    def _put(self, output: OutputArray, rows: slice, values: np.ndarray, application: int) -> None:
        name = output.name
        for reading in list(self._readings[name]):
            start, stop = self._edges[reading][[rows.start, rows.stop]]
            if stop - start == len(values):
                self._store.file[f"{name} {reading}"][start:stop] = values
            else:
                self._readings[name].remove(reading)
                del self._store.file[f"{name} {reading}"]
        if not self._readings[name]:
            raise InputError(
                f"The model's {name} is for rows in one batch and elements in another."
            )

    def _read_lengths(self, data: ShardedDataset) -> None:
        self._data = None
        for name in map(lengths_name, data.reader.table.concatenated):
            batches = data.subset(0, len(data), [name]).batches(
                _ROWS_AT_ONCE, 0, False, rank=0, size=1
            )
            edges = edges_of(np.concatenate([batch[name] for batch in batches]))
            if not any(np.array_equal(edges, known) for known in self._edges[1:]):
                self._edges.append(edges)

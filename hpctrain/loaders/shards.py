"""The loader for files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from hpctrain.base.collectives import Communicator
from hpctrain.data import ShardedDataset
from hpctrain.data.batch import Batch, view
from hpctrain.data.comparing import Meanings, matched, metadata_of, shared_files
from hpctrain.data.fields import lengths_name, rows_name
from hpctrain.data.forecasting import cropped, each_frame, narrowed_in_time, read_windows
from hpctrain.data.ragged import concatenated, sizes_of
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.data.reader.digests import Fingerprint
from hpctrain.data.sizing import in_lists
from hpctrain.loaders.batching import Batching, RankPosition
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import (
    MicroBatch,
    Steps,
    one_each,
)
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.schema import FieldSchema, Schema, StoredMetadata
from hpctrain.loaders.weights import laid_over

_BURST_STEPS, _BURST_BYTES = 32, 1 << 17


class ShardLoader(Loader):
    """Loads rows from files, through the reader."""

    reads_files = True
    declares_fields = True

    def __init__(self, data: ShardedDataset, batching: Batching) -> None:
        self._ragged = data.reader.table.concatenated
        super().__init__(len(data), replace(batching, concatenate=tuple(self._ragged)))
        self.data = data
        self._stretches: dict[range, ShardedDataset] = {}

    @property
    def streams(self) -> bool:
        return self.data.streams

    @property
    def catalog(self) -> Catalog:
        """All stored rows of the files, of which this loader may have a part, or windows."""
        return self.data.reader.table.catalog.stored

    def with_first_frames(self, of_inputs: int, of_others: int) -> Loader:
        fields, frames = self.data.fields, {}
        for name, field in fields.items():
            count = of_inputs if name in self.batching.roles.inputs else of_others
            frames[name] = field.steps[:count] if field.steps else None
        if all(frames[name] == field.steps for name, field in fields.items()):
            return self
        return ShardLoader(narrowed_in_time(self.data, frames), self.batching).head(self.rows)

    def with_single_frames(self) -> Loader:
        if not any(field.steps for field in self.data.fields.values()):
            return self
        weight_axes = {}
        for target, (_, frame_axis, *others) in self.batching.weight_axes.items():
            shift = 0 if frame_axis is None else 1  # The weights lose their axis of frames.
            weight_axes[target] = (0, *(None if axis is None else axis - shift for axis in others))
        frames = each_frame(self.data.subset(0, self.rows))
        return ShardLoader(frames, replace(self.batching, weight_axes=weight_axes))

    def read_frames(self, rows: range, frames: Mapping[str, range | None]) -> dict[str, np.ndarray]:
        return read_windows(self.data, rows, frames)

    def without_inputs(self) -> Loader:
        roles = replace(self.batching.roles, inputs=())
        lengths = [name for name in map(lengths_name, roles.targets) if name in self.data.shapes]
        lengths += [
            rows_name(name) for name in (*roles.targets, *roles.weights) if name in self._ragged
        ]
        data = self.data.subset(0, self.rows, [*roles.targets, *roles.weights, *lengths])
        return ShardLoader(data, replace(self.batching, roles=roles))

    def matched_to(self, known: StoredMetadata, origin: str, comm: Communicator) -> Loader:
        if not known:
            return self
        data = matched(self.data, self.by_field(known), origin, comm)
        return self if data is self.data else ShardLoader(data, self.batching)

    def by_field(self, known: StoredMetadata) -> Meanings:
        """Return what is known of each place, under the names of the data's fields."""
        schema = self.schema
        places = schema.by_place()
        expected = {field.name: known[place] for place, field in places.items() if place in known}
        # A weight field that all targets share goes with the first of them.
        given = schema.weights[: len(self.batching.roles.weights)]
        for weights, target in zip(given, schema.targets, strict=False):
            if not (weights and any(weights.metadata) and target.name in expected):
                continue
            alike = weights.metadata._replace(attributes=target.metadata.attributes)
            if alike == target.metadata:  # It is reordered with its target.
                expected[weights.name] = expected[target.name]
        return expected

    def files_shared_with(self, other: Loader) -> list[str]:
        return shared_files(self.data, other.data) if isinstance(other, ShardLoader) else []

    def padded_targets(self) -> list[int]:
        return [index for index, target in enumerate(self.schema.targets) if target.is_padded]

    def fingerprint(self) -> Fingerprint:
        return self.data.fingerprint()

    def _describe(self) -> Schema:
        roles, data = self.batching.roles, self.data
        fields, shapes, stored = data.fields, data.shapes, data.dtypes
        weights = one_each(roles.weights, len(roles.targets))
        dtypes = MicroBatch(roles.inputs, roles.targets, weights, 0).map(stored.__getitem__)

        def describe(name: str, dtype: torch.dtype) -> FieldSchema:
            return FieldSchema(
                name,
                shapes[name],
                dtype,
                metadata_of(data, name),
                frames=fields[name].steps,
                is_constant=fields[name].constant,
                is_padded=lengths_name(name) in shapes and name not in self._ragged,
                path=fields[name].path,
            )

        return self._schema_of(self.batching.conversion.dtypes(dtypes), describe)

    def _pin_values(self, comm: Communicator, this_pass: ChecksumPass) -> None:
        self.data.reader.pin_values(comm, this_pass)

    def _prepared(self, epoch: int, start: int) -> Steps:
        steps = super()._prepared(epoch, start)
        return steps if self.batching.transform or self._ragged else _in_bursts(steps)

    def _steps(self, epoch: int, start: int) -> Steps:
        batching, split = self.batching, self._split
        if self.data.streams:  # Streaming needs the memory that an earlier `sample` still holds.
            self._stretches.clear()
        data = cropped(self.data, batching.crop) if batching.crop else self.data
        order = batching.order(self.rows, epoch)
        rank, ranks = batching.place
        supply = data.reader.supply(order, batching.workers, ranks, warns=rank == 0)
        if batching.is_one_micro_batch and not self._ragged:
            for batch in batching.served(supply, order, start):
                yield [split(batch)] if len(batch.index) else []
            return
        sizes = self._element_counts if data.reader.is_cut_by_size else None
        for batch, cuts in batching.cut_steps(supply, order, start, sizes):
            parts = (
                concatenated(view(batch, c.rows.start, c.rows.stop), self._ragged) for c in cuts
            )
            yield [split(one)._replace(place=c.place) for one, c in zip(parts, cuts, strict=True)]

    def _sample(self, most: int | None, at_once: int, place: RankPosition) -> Iterator[MicroBatch]:
        if not (rows := self._stretch(most, place)):
            return
        # A small stretch stays in memory for the next epoch. Only the latest is kept.
        if rows not in self._stretches:
            self._stretches.clear()  # in place, as this loader's copies share it
            self._stretches[rows] = self.data.subset(rows.start, rows.stop)
        stretch, readers = self._stretches[rows], self.batching.workers
        for batch in stretch.batches(at_once, shuffle=False, rank=0, size=1, readers=readers):
            yield self._split(batch)

    def _element_counts(self, batch: Batch) -> np.ndarray:
        return sizes_of(batch, self._ragged)

    def _split(self, batch: Batch) -> MicroBatch:
        split = self.batching.roles.split(batch, len(batch.index))
        if not (axes := self.batching.weight_axes):
            return split
        weights = (laid_over(w, axes[n]) if n in axes else w for n, w in enumerate(split.weights))
        return split._replace(weights=tuple(weights))


def _in_bursts(steps: Steps) -> Steps:
    """Prepare small steps several at a time.

    After a step of the model, the loader's code has left the processor's caches and is far slower.
    """
    if (first := next(steps, None)) is None:
        return
    size = sum(tensor.nbytes for tensor in tensors_in([batch.members() for batch in first]))
    yield first
    del first
    at_once = min(_BURST_STEPS, _BURST_BYTES // size) if size else 1
    yield from chain.from_iterable(in_lists(steps, at_once)) if at_once > 1 else steps

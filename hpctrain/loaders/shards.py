"""The loader for files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from hpctrain.base.collectives import Communicator
from hpctrain.data import ShardedDataset
from hpctrain.data.batch import Batch, view
from hpctrain.data.feeding import is_cut_by_size, pin_values, ragged_fields, supply_of
from hpctrain.data.fields import lengths_name, rows_name
from hpctrain.data.forecasting import cropped
from hpctrain.data.ragged import concatenated, sizes_of
from hpctrain.data.reader.digests import Fingerprint
from hpctrain.data.reader.serving import serve
from hpctrain.data.sizing import in_lists
from hpctrain.loaders.batching import Batching, Place
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import (
    MicroBatch,
    Steps,
)
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.weights import laid_over

_BURST_STEPS, _BURST_BYTES = 32, 1 << 17


class ShardLoader(Loader):
    """Rows from files, through the reader."""

    def __init__(self, data: ShardedDataset, batching: Batching) -> None:
        self._ragged = ragged_fields(data)
        super().__init__(len(data), replace(batching, concatenate=tuple(self._ragged)))
        self.data = data
        self._stretches: dict[range, ShardedDataset] = {}

    def without_inputs(self) -> Loader:
        roles = replace(self.batching.roles, inputs=())
        lengths = [name for name in map(lengths_name, roles.targets) if name in self.data.shapes]
        lengths += [
            rows_name(name) for name in (*roles.targets, *roles.weights) if name in self._ragged
        ]
        data = self.data.subset(0, self.rows, [*roles.targets, *roles.weights, *lengths])
        return ShardLoader(data, replace(self.batching, roles=roles))

    def padded_targets(self) -> list[int]:
        shapes, names = self.data.shapes, enumerate(self.batching.roles.targets)
        return [n for n, name in names if lengths_name(name) in shapes and name not in self._ragged]

    def fingerprint(self) -> Fingerprint:
        return self.data.fingerprint()

    def _pin_values(self, comm: Communicator) -> None:
        pin_values(self.data, comm)

    def _prepared(self, epoch: int, start: int) -> Steps:
        steps = super()._prepared(epoch, start)
        return steps if self.batching.transform or self._ragged else _in_bursts(steps)

    def _steps(self, epoch: int, start: int) -> Steps:
        batching, split = self.batching, self._split
        if self.data.streams:  # It needs the memory in which an earlier pass left its stretch.
            self._stretches.clear()
        data = cropped(self.data, batching.crop) if batching.crop else self.data
        order, by_size = batching.order(self.rows, epoch), is_cut_by_size(data)
        batches = serve(
            supply_of(data, order, batching.workers, *batching.place),
            order,
            range if by_size else batching.parts().slots,
            start,
            batching.drop_last,
            batching.allow_duplicates,
        )
        if batching.is_one_micro_batch and not self._ragged:
            yield from ([split(batch)] if len(batch.index) else [] for batch in batches)
            return
        for batch in batches:
            if by_size:
                cuts = batching.cuts_by_size(sizes_of(batch, self._ragged))
            else:
                cuts = batching.cuts(self.rows, len(batch.index))
            parts = (
                concatenated(view(batch, c.rows.start, c.rows.stop), self._ragged) for c in cuts
            )
            yield [split(one)._replace(place=c.place) for one, c in zip(parts, cuts, strict=True)]

    def _sample(self, most: int | None, at_once: int, place: Place) -> Iterator[MicroBatch]:
        if not (rows := self._stretch(most, place)):
            return
        # A small stretch stays in memory for the next epoch. Only the latest is kept.
        if rows not in self._stretches:
            self._stretches.clear()  # in place, as this loader's copies share it
            self._stretches[rows] = self.data.subset(rows.start, rows.stop)
        stretch, readers = self._stretches[rows], self.batching.workers
        for batch in stretch.batches(at_once, shuffle=False, rank=0, size=1, readers=readers):
            yield self._split(batch)

    def _split(self, batch: Batch) -> MicroBatch:
        split = self.batching.roles.split(batch, len(batch.index))
        if not (axes := self.batching.weight_axes):
            return split
        weights = (laid_over(w, axes[n]) if n in axes else w for n, w in enumerate(split.weights))
        return split._replace(weights=tuple(weights))


def _in_bursts(steps: Steps) -> Steps:
    """Between two steps of a model, the loader's code has left the caches and is far slower."""
    if (first := next(steps, None)) is None:
        return
    size = sum(tensor.nbytes for tensor in tensors_in([batch.members() for batch in first]))
    yield first
    del first
    at_once = min(_BURST_STEPS, _BURST_BYTES // size) if size else 1
    yield from chain.from_iterable(in_lists(steps, at_once)) if at_once > 1 else steps

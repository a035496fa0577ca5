"""Loaders for data that is indexed by row: arrays in memory, and map-style torch Datasets."""

import hashlib
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, TypeGuard

import deflate
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError
from hpctrain.cluster import signals
from hpctrain.data.batch import Batch
from hpctrain.data.reader.digests import Fingerprint
from hpctrain.data.reader.serving import from_memory
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.loaders.batching import Batching, Cut, RankPosition
from hpctrain.loaders.contents import Part, parts_of
from hpctrain.loaders.loader import PROBED_ROWS, Loader
from hpctrain.loaders.matching import column_orders
from hpctrain.loaders.micro_batch import MicroBatch, SlicePosition, Steps, unmasked
from hpctrain.loaders.ragged import RaggedRows, collated
from hpctrain.loaders.schema import FieldSchema, Schema, StoredMetadata, place_of
from hpctrain.models.scaled import Value

_MOST_BYTES_CHECKED = 1 << 30  # A larger array may well be a memory-mapped file.


class StepRows(NamedTuple):
    """The row numbers of one step, their cuts into micro-batches, and the step's position."""

    rows: np.ndarray
    cuts: list[Cut]
    epoch: int
    step: int


class IndexedLoader(Loader):
    """Loads rows by their numbers, in the order that a ShardedDataset in memory gives."""

    _sizes: np.ndarray | None = None  # the elements of each row, if they differ and are known

    def __init__(self, rows: int, batching: Batching, chosen: np.ndarray | None) -> None:
        self._numbers = np.arange(rows) if chosen is None else chosen
        super().__init__(len(self._numbers), batching)

    @abstractmethod
    def _fetch(self, requests: Iterable[StepRows]) -> Steps:
        """Return the micro-batches of each of these steps."""

    def _steps(self, epoch: int, start: int) -> Steps:
        if not self.rows:
            return iter(())
        supply = partial(from_memory, Batch({}, self._numbers))
        order, sizes = self.batching.order(self.rows, epoch), self._sizes
        counts = None if sizes is None else lambda batch: sizes[batch.index]
        steps = enumerate(self.batching.cut_steps(supply, order, start, counts), start)
        return self._fetch(StepRows(batch.index, cuts, epoch, n) for n, (batch, cuts) in steps)

    def _sample(self, most: int | None, at_once: int, place: RankPosition) -> Iterator[MicroBatch]:
        rows = self._stretch(most, place)
        numbers = self._numbers[rows.start : rows.stop]
        starts, whole = range(0, len(numbers), at_once), [Cut(SlicePosition(), slice(None))]
        for step in self._fetch(StepRows(numbers[i : i + at_once], whole, 0, i) for i in starts):
            yield from step


class Arrays(NamedTuple):
    """All rows in memory, and the column names of each data frame by its place."""

    whole: MicroBatch
    columns: dict[str, tuple[str, ...]]


class ArrayLoader(IndexedLoader):
    """Loads rows from arrays, tensors or data frames in memory."""

    declares_fields = True

    def __init__(self, arrays: Arrays, batching: Batching, chosen: np.ndarray | None) -> None:
        super().__init__(arrays.whole.rows, batching, chosen)
        self._arrays, self._columns = arrays
        members = self._arrays.members()
        self._has_gpu_arrays = any(isinstance(one, Tensor) and not one.is_cpu for one in members)

    def matched_to(self, known: StoredMetadata, origin: str, comm: Communicator) -> Self:
        loader = self
        for place, order in column_orders(self.schema, known, origin).items():
            loader = loader._reordered(place, order)
        return loader

    def _reordered(self, place: str, order: Sequence[int]) -> Self:
        """Return a loader with one member's columns, and any weights of them, in this order."""
        picks, names, arrays = list(order), self._columns[place], self._arrays
        inputs, targets, weights = map(list, (arrays.inputs, arrays.targets, arrays.weights))
        for index, values in enumerate(inputs):
            if place == place_of("input", index):
                inputs[index] = values[:, picks]
        for index, values in enumerate(targets):
            if place == place_of("target", index):
                targets[index] = values[:, picks]
                if weights[index] is not None and weights[index].shape == values.shape:
                    weights[index] = weights[index][:, picks]
        other = self.changed()
        other._arrays = MicroBatch(tuple(inputs), tuple(targets), tuple(weights), arrays.rows)
        other._columns = self._columns | {place: tuple(names[pick] for pick in picks)}
        return other

    def _describe(self) -> Schema:
        def describe(name: str, values: torch.Tensor) -> FieldSchema:
            return FieldSchema(name, tuple(values.shape[1:]), values.dtype)

        def with_columns(role: str, fields: Sequence[FieldSchema]) -> tuple[FieldSchema, ...]:
            columns = [self._columns.get(place_of(role, index), ()) for index in range(len(fields))]
            pairs = zip(fields, columns, strict=True)
            return tuple(replace(field, metadata=FieldMetadata(names)) for field, names in pairs)

        no_rows = self.batching.conversion.tensors(self._rows(self._numbers[:0]))
        found = self._schema_of(no_rows, describe)
        inputs, targets = with_columns("input", found.inputs), with_columns("target", found.targets)
        return Schema(inputs, targets, found.weights)

    def _checksum_parts(self) -> list[Part]:
        return [part for values in self._arrays.members() for part in parts_of(values)]

    def _sampled_fingerprint(self) -> Fingerprint:
        digest = hashlib.blake2b(digest_size=8)
        sample = self._rows(self._numbers[:: max(1, self.rows // 64)])
        for values in sample.members():
            digest.update(_as_bytes(values))
        found: Fingerprint = {
            "rows": self.rows,
            "sample of the values": digest.hexdigest(),
        }
        for number, values in enumerate(self._arrays.members(), 1):
            if values.nbytes <= _MOST_BYTES_CHECKED and _is_contiguous_array(values):
                found[f"checksum of member {number}"] = deflate.crc32(values.view(np.uint8).data)
        return found

    def _fetch(self, requests: Iterable[StepRows]) -> Steps:
        return ([self._rows(one.rows[rows], place) for place, rows in one.cuts] for one in requests)

    def _rows(self, numbers: np.ndarray, place: SlicePosition | None = None) -> MicroBatch:
        arrays = self._arrays._replace(place=place) if place else self._arrays
        if self._has_gpu_arrays:
            return arrays.map(partial(_picked, numbers), len(numbers))
        return arrays.map(lambda values: values[numbers], len(numbers))


def _picked(numbers: np.ndarray, values: np.ndarray | Tensor) -> np.ndarray | Tensor:
    if isinstance(values, np.ndarray) or values.is_cpu:
        return values[numbers]
    # Indices on the host would make it wait.
    return values[torch.tensor(numbers).pin_memory().to(values.device, non_blocking=True)]


def whole_arrays(given: MicroBatch) -> Arrays:
    """Return the members as arrays or tensors, which must have equally many rows."""
    arrays = given.map(_as_array)
    counts = [len(values) if values.ndim else "none" for values in arrays.members()]
    if len(set(counts)) > 1 or not isinstance(counts[0], int):
        found = ", ".join(map(str, counts))
        raise InputError(f"The arrays must have equally many rows, and they have {found}.")
    columns = {
        place_of(role, index): tuple(names)
        for role, members in (("input", given.inputs), ("target", given.targets))
        for index, member in enumerate(members)
        if (names := list(getattr(member, "columns", ())))
        and all(isinstance(n, str) for n in names)
    }
    return Arrays(arrays._replace(rows=counts[0]), columns)


def _as_array(values: Value) -> np.ndarray | Tensor:
    """Return a numpy view where one is possible, since numpy picks rows faster than torch."""
    if not isinstance(values, Tensor):
        return np.asarray(unmasked(values))
    values = values.detach().resolve_conj()
    return values.numpy() if values.is_cpu and values.dtype != torch.bfloat16 else values


def _is_contiguous_array(values: np.ndarray | Tensor) -> TypeGuard[np.ndarray]:
    return (
        isinstance(values, np.ndarray) and values.flags.c_contiguous and not values.dtype.hasobject
    )


def _as_bytes(values: np.ndarray | Tensor) -> bytes:
    return (values.cpu().float().numpy() if isinstance(values, Tensor) else values).tobytes()


class DatasetLoader(IndexedLoader):
    """Loads the items of a map-style Dataset, which worker processes may fetch."""

    def __init__(self, dataset: Value, batching: Batching, chosen: np.ndarray | None) -> None:
        super().__init__(len(dataset), batching, chosen)
        self._dataset = dataset
        self._sizes = dataset.sizes if isinstance(dataset, RaggedRows) else None

    def _checksum_parts(self) -> list[Part]:
        dataset = self._dataset
        return parts_of(dataset.members if isinstance(dataset, RaggedRows) else dataset)

    def _fetch(self, requests: Iterable[StepRows]) -> Steps:
        whole_steps = _WholeSteps(self._dataset, self.batching)
        if not self.batching.workers:
            return map(whole_steps.__getitem__, requests)
        workers = DataLoader(
            whole_steps,
            batch_size=None,
            sampler=requests,
            num_workers=self.batching.workers,
            collate_fn=list,
            worker_init_fn=signals.ignore,
            # Python 3.14's default would pickle the data set, and run the user's script again.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        return iter(workers)

    def _probe(self) -> Iterable[MicroBatch]:
        numbers = self._numbers[:: max(1, self.rows // PROBED_ROWS)][:PROBED_ROWS]
        cuts = [Cut(SlicePosition(0, i), slice(i, i + 1)) for i in range(len(numbers))]
        (batches,) = self._fetch([StepRows(numbers, cuts, 0, 0)])
        return batches


class _WholeSteps(Dataset[list[MicroBatch]]):
    """A dataset whose items are whole steps, with the same seeds in any worker process."""

    def __init__(self, dataset: Value, batching: Batching) -> None:
        self._dataset, self._batching = dataset, batching
        self._collate = batching.collate_fn or _stack
        if batching.concatenate:
            self._collate = partial(collated, batching.roles, batching.concatenate, _stack)

    def __getitem__(self, request: StepRows) -> list[MicroBatch]:
        cuts = self._batching.seeded("items", request.epoch, request.step, request.cuts)
        return [self._micro_batch(request.rows[rows])._replace(place=place) for place, rows in cuts]

    def _micro_batch(self, rows: np.ndarray) -> MicroBatch:
        items = [self._dataset[row] for row in rows.tolist()]
        return self._batching.roles.split(self._collate(items), len(items))


def _stack(items: list[Value]) -> Value:
    try:
        return default_collate(list(map(_unmasked_item, items)))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The dataset's items do not stack ({error}). Give a collate_fn, or set concatenate."
        ) from None


def _unmasked_item(item: Value) -> Value:
    if type(item) in (tuple, list):
        return type(item)(map(_unmasked_item, item))
    if type(item) is dict:
        return {name: _unmasked_item(member) for name, member in item.items()}
    return unmasked(item)

"""The loader for DeepChem's data sets. It unpickles only what the job cannot do without."""

import sys
from ast import literal_eval
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.units import parse_size
from hpctrain.data.batch import Batch, join, take
from hpctrain.data.order import Epoch, cut, rounds_of
from hpctrain.data.reader.serving import from_memory
from hpctrain.data.sizing import edges_of
from hpctrain.distributed.group import Group
from hpctrain.integrations.deepchem.model import DatasetArrays, DeepChemModel, is_of_deepchem
from hpctrain.loaders.batching import Batching, RankPosition
from hpctrain.loaders.contents import Part, file_part, parts_of
from hpctrain.loaders.foreign import ForeignData
from hpctrain.loaders.loader import PROBED_ROWS, Loader
from hpctrain.loaders.micro_batch import MicroBatch, Steps, Unsplit
from hpctrain.settings.run_spec import RunSpec

_MOST_LANES = 64


def open_dataset(dataset: Any, spec: RunSpec, objective: object, group: Group) -> ForeignData:
    """Open a DeepChem data set for `objective`, which gets its batches if it is not None."""
    settings = spec.settings
    if settings.concatenate:
        raise InputError("concatenate does not take a DeepChem data set. Give a collate_fn.")
    is_for_model = isinstance(objective, DeepChemModel)
    # A member may hold pickled objects only if some code can take them.
    objects = ["X", "y", "w"] if is_for_model or spec.collate_fn else []
    if isinstance(objective, DeepChemModel) and objective.may_use_ids:
        objects.append("ids")
    budget, lanes = parse_size(settings.memory_budget), settings.lanes
    return group.run_on_all(lambda: DeepChemShards(dataset, budget, lanes, objects, is_for_model))


class DeepChemShards(ForeignData):
    """A DiskDataset's shards, or any other data set as one shard.

    DeepChem's `get_shard` unpickles whatever a shard holds. Here only the members that are named
    in `objects` may be pickles, and the ids are not read unless they are named.

    Attributes:
        edges: The first row of each shard, and then the number of rows.
        lanes: How many shards a batch mixes. Each lane has two in memory.
    """

    def __init__(
        self,
        dataset: Any,
        budget: int,
        lanes: int | None,
        objects: Container[str],
        is_for_model: bool,
    ) -> None:
        self._dataset, self._is_on_disk = dataset, is_of_deepchem(dataset, "DiskDataset")
        self._objects, self._is_for_model = objects, is_for_model
        self._only: Batch | None = None
        entries = self._entries = dataset.metadata_df.to_dict("records") if self._is_on_disk else []
        sizes = [self._rows_of(*numbered) for numbered in enumerate(entries)]
        self.edges = edges_of(np.array(sizes if self._is_on_disk else [len(dataset)], np.int64))
        largest = max((Path(dataset.data_dir, e["X"]).stat().st_size for e in entries), default=1)
        self.lanes = lanes or max(1, min(budget // (2 * largest), len(entries), _MOST_LANES))

    def __len__(self) -> int:
        return int(self.edges[-1])

    def loader(self, batching: Batching, chosen: np.ndarray | None) -> Loader:
        roles = batching.roles
        if roles.targets:
            roles = replace(roles, weights=roles.weights or ("w",))
        if self._is_for_model:
            roles = Unsplit(roles.inputs, roles.targets, roles.weights)
        return DeepChemLoader(self, replace(batching, roles=roles), chosen)

    def read(self, number: int) -> Batch:
        """Return the rows of one shard."""
        if self._only is not None:
            return self._only
        data, index = self._dataset, np.arange(*self.edges[number : number + 2])
        arrays = self._arrays(number) if self._is_on_disk else (data.X, data.y, data.w, data.ids)
        if len(arrays[0]) != len(index):
            raise InputError(
                f"Shard {number} of {data.data_dir} has {len(arrays[0])} rows, and its metadata "
                f"says {len(index)}. Mend that with reshard."
            )
        named = zip(DatasetArrays._fields, arrays, strict=True)
        shard = Batch({name: a for name, a in named if a is not None and len(a)}, index)
        if len(self.edges) == 2:
            self._only = shard
        return shard

    def checksum_parts(self) -> list[Part]:
        data, names = (
            self._dataset,
            [n for n in DatasetArrays._fields if n != "ids" or n in self._objects],
        )
        if self._is_on_disk:
            files = (self._file(number, n) for number in range(len(self._entries)) for n in names)
            return [file_part(path) for path in files if path and path.exists()]
        if is_of_deepchem(data, "NumpyDataset"):
            return parts_of({name: getattr(data, name) for name in names})
        return []

    def _arrays(self, number: int) -> tuple[Any, ...]:
        """Return what `get_shard` would, without unpickling. A subclass's own is called."""
        if not self._dataset.get_shard.__module__.startswith("deepchem."):
            return self._dataset.get_shard(number)
        x, y = self._load(number, "X"), self._load(number, "y")
        if (weights := self._file(number, "w")) and not weights.exists():
            w = None if y is None else np.ones((len(y), 1)[: y.ndim], np.float32)
        else:
            w = self._load(number, "w")
        ids = self._load(number, "ids") if "ids" in self._objects else None
        return x, y, w, None if ids is None else ids.astype(object)

    def _file(self, number: int, name: str) -> Path | None:
        file = self._entries[number][name]
        return Path(self._dataset.data_dir, file) if isinstance(file, str) else None

    def _load(self, number: int, name: str) -> np.ndarray | None:
        if not (path := self._file(number, name)):
            return None
        with file_errors(f"Cannot read {path}"):
            if name in self._objects:
                return np.array(sys.modules["deepchem.utils.data_utils"].load_from_disk(str(path)))
            try:
                return np.load(path, allow_pickle=False)
            except (ValueError, EOFError):
                raise InputError(
                    f"The data set's {name} holds objects, or {path} is damaged. Objects are "
                    "unpickled only for a DeepChem model, or a collate_fn for lists of (x, y, w)."
                ) from None

    def _rows_of(self, number: int, entry: dict[str, Any]) -> int:
        """Count a shard's rows. Older data sets do not list them, so those are read."""
        shape = entry.get("ids_shape")
        if isinstance(shape, str | tuple) and "np." not in str(shape):
            return literal_eval(str(shape))[0]
        values = self._load(number, "X")
        return 0 if values is None else len(values)


class DeepChemLoader(Loader):
    """Loads the rows of a DeepChem data set.

    Shards are walked in lanes, as the reader's blocks are, so a rank reads only those of its lanes.
    With `Unsplit` roles and no `collate_fn`, a batch is `DatasetArrays`, for a DeepChem model.
    """

    def __init__(
        self, shards: DeepChemShards, batching: Batching, chosen: np.ndarray | None
    ) -> None:
        self._shards = shards
        self._numbers = np.arange(len(shards)) if chosen is None else chosen
        self._edges = np.unique(self._numbers.searchsorted(shards.edges))
        super().__init__(len(self._numbers), batching)

    def _steps(self, epoch: int, start: int) -> Steps:
        batching = self.batching
        steps = batching.cut_steps(self._supply, batching.order(self.rows, epoch), start)
        for step, (batch, unseeded) in enumerate(steps, start):
            cuts = batching.seeded("items", epoch, step, unseeded)
            slots = np.arange(len(batch.index))
            yield [
                self._micro_batch(take(batch, slots[rows]))._replace(place=n) for n, rows in cuts
            ]

    def _sample(self, most: int | None, at_once: int, place: RankPosition) -> Iterator[MicroBatch]:
        return map(self._micro_batch, self._in_order(self._stretch(most, place), at_once))

    def _checksum_parts(self) -> list[Part]:
        return self._shards.checksum_parts()

    def _probe(self) -> Iterable[MicroBatch]:
        batches = islice(self._in_order(range(self.rows), PROBED_ROWS), 1)
        return [MicroBatch(tuple(batch.values()), (), (), len(batch.index)) for batch in batches]

    def _in_order(self, positions: range, at_once: int) -> Iterator[Batch]:
        for _, start, stop in cut(self._edges.data, positions.start, positions.stop):
            shard = self._shard_at(start)
            # Batches end at multiples of their size, wherever a rank's rows begin.
            for first in range(start - start % at_once, stop, at_once):
                numbers = self._numbers[max(first, start) : min(first + at_once, stop)]
                yield self._taken(shard, numbers)

    def _supply(self, epoch: Epoch, slots: range, steps: range) -> Iterator[Batch]:
        if not slots:
            yield from (Batch({}, self._numbers[:0]) for _ in steps)
        elif len(self._edges) == 2:
            shard = self._shard_at(0)
            for batch in from_memory(Batch({}, self._numbers), epoch, slots, steps):
                yield self._taken(shard, batch.index)
        else:
            yield from self._in_rounds(epoch, slots, steps)

    def _in_rounds(self, epoch: Epoch, slots: range, steps: range) -> Iterator[Batch]:
        lanes, edges = self._shards.lanes, self._edges
        round_rows = lanes * int(np.diff(edges).max())
        order = rounds_of(epoch, slots, round_rows, edges, lanes)
        held: dict[int, Batch] = {}  # each lane's latest shard, which its next round may go on in
        for plan in order.walk(steps):
            parts = []
            for start, stop, lane, _ in plan.reads:
                wanted = self._numbers[start:stop]
                near = (s for s in held.values() if s.index[0] <= wanted[0] <= s.index[-1])
                held[lane] = next(near, None) or self._shard_at(start)
                parts.append(self._taken(held[lane], wanted))
            pool = join(parts) if parts else Batch({}, self._numbers[:0])
            del parts
            for step, picks in zip(plan.steps, plan.picks, strict=True):
                yield take(pool, picks[: epoch.filled(step, slots)])

    def _shard_at(self, position: int) -> Batch:
        number = self._shards.edges.searchsorted(self._numbers[position], "right") - 1
        return self._shards.read(int(number))

    def _taken(self, shard: Batch, numbers: np.ndarray) -> Batch:
        return take(shard, numbers - shard.index[0])

    def _micro_batch(self, batch: Batch) -> MicroBatch:
        roles, collate, count = self.batching.roles, self.batching.collate_fn, len(batch.index)
        rows = DatasetArrays(batch["X"], batch.get("y"), batch.get("w"), batch.get("ids"))
        if collate:
            members = [member for member in rows[:3] if member is not None]
            return roles.split(collate(list(zip(*members, strict=True))), count)
        if isinstance(roles, Unsplit):
            return roles.split(rows, count)
        if rows.X.dtype.hasobject:
            raise InputError(
                f"The data set's X holds objects of type {type(rows.X.flat[0]).__name__}. Give a "
                "DeepChem model that takes them, or a collate_fn for lists of (x, y, w)."
            )
        if not roles.targets:
            return MicroBatch((rows.X,), (), (), count)
        if rows.y is None:
            raise InputError("The data set has no labels y.")
        return MicroBatch((rows.X,), (rows.y,), (rows.w,), count)

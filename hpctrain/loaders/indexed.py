"""Feeds for data that is indexed by row: arrays in memory, and map-style torch Datasets."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from hpctrain.cluster import signals
from hpctrain.data.batch import Batch
from hpctrain.data.order import Epoch
from hpctrain.data.reader.serving import from_memory, serve
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Batching, Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_place

# The row numbers of each part of a step, and that step's place in the run.
Request = tuple[list[np.ndarray], tuple[int, ...]]


class IndexedLoader(Loader):
    """Takes rows in the order that a ShardedDataset in memory gives."""

    def __init__(self, rows: int, batching: Batching, chosen: np.ndarray | None) -> None:
        self._numbers = np.arange(rows) if chosen is None else chosen
        super().__init__(len(self._numbers), batching)

    @abstractmethod
    def _fetch(self, requests: Iterable[Request]) -> Iterator[list[MicroBatch]]: ...

    def _steps(self, epoch: int, start: int) -> Iterator[list[MicroBatch]]:
        batching, numbers = self.batching, Batch({}, self._numbers)
        if not self.rows:
            return iter(())
        order = Epoch(self.rows, batching.rows_per_step, epoch - 1, batching.seed, batching.shuffle)
        batches = serve(
            lambda *where: from_memory(numbers, *where),
            order, batching.place, start, batching.drop_last, batching.allow_duplicates,
        )  # fmt: skip
        return self._fetch(
            ([b.index[c.start : c.stop] for c in self._cuts(len(b.index))], (epoch, step))
            for step, b in enumerate(batches, start)
        )

    def _sample(
        self, most: int | None, at_once: int, place: tuple[int, int]
    ) -> Iterator[MicroBatch]:
        rows = self._stretch(most, place)
        numbers = self._numbers[rows.start : rows.stop]
        requests = (([numbers[i : i + at_once]], (0, i)) for i in range(0, len(numbers), at_once))
        return (part for (part,) in self._fetch(requests))


class ArrayLoader(IndexedLoader):
    def __init__(self, arrays: MicroBatch, batching: Batching, chosen: np.ndarray | None) -> None:
        super().__init__(arrays.rows, batching, chosen)
        self._arrays = arrays

    def fingerprint(self) -> dict[str, Any]:
        digest = hashlib.blake2b(digest_size=8)
        sample = self._rows(self._numbers[:: max(1, self.rows // 64)])
        sample.map(lambda values: digest.update(_as_bytes(values)))
        return {"rows": self.rows, "sample of the values": digest.hexdigest()}

    def _fetch(self, requests: Iterable[Request]) -> Iterator[list[MicroBatch]]:
        return ([self._rows(numbers) for numbers in parts] for parts, _ in requests)

    def _rows(self, numbers: np.ndarray) -> MicroBatch:
        return self._arrays.map(lambda values: values[numbers], len(numbers))


def whole_arrays(part: MicroBatch) -> MicroBatch:
    """The members as arrays or tensors, which must have equally many rows."""
    part = part.map(lambda v: _plain_tensor(v) if isinstance(v, Tensor) else np.asarray(v))
    counts = [v.shape[:1] for values in part[:3] for v in values if v is not None]
    if len({tuple(count) for count in counts}) > 1 or not counts[0]:
        found = ", ".join(str(count[0]) if count else "none" for count in counts)
        raise InputError(f"The arrays must have equally many rows, and they have {found}.")
    return part._replace(rows=counts[0][0])


def _plain_tensor(values: Tensor) -> Any:
    """numpy picks rows faster, and shares the memory."""
    values = values.detach().resolve_conj()
    return values.numpy() if values.is_cpu and values.dtype != torch.bfloat16 else values


def _as_bytes(values: Any) -> bytes:
    return (values.cpu().float().numpy() if isinstance(values, Tensor) else values).tobytes()


class DatasetLoader(IndexedLoader):
    def __init__(self, dataset: Any, batching: Batching, chosen: np.ndarray | None) -> None:
        super().__init__(len(dataset), batching, chosen)
        self._steps_of_dataset = _Steps(dataset, batching)

    def _fetch(self, requests: Iterable[Request]) -> Iterator[list[MicroBatch]]:
        steps: Any = self._steps_of_dataset
        if not self.batching.workers:
            return map(steps.__getitem__, requests)
        workers = DataLoader(
            steps, batch_size=None, sampler=requests, num_workers=self.batching.workers,
            collate_fn=list, worker_init_fn=signals.ignore,
        )  # fmt: skip
        return iter(workers)


class _Steps:
    """A dataset whose items are whole steps, seeded by their place and not by who loads them."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset, self._roles = dataset, batching.roles
        self._collate = batching.collate_fn or _stack
        self._seed, self._rank = batching.seed, batching.rank

    def __getitem__(self, request: Request) -> list[MicroBatch]:
        parts, place = request
        seed_place(self._seed, "items", *place, self._rank)
        return [
            self._roles.split(self._collate([self._dataset[i] for i in rows.tolist()]), len(rows))
            for rows in parts
        ]


def _stack(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The dataset's items do not stack ({error}). Give a collate_fn."
        ) from None

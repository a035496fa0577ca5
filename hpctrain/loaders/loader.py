"""The base class of all loaders, through which the engine uses data of any form."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from hpctrain.base.collectives import Alone, Communicator, run_on_all
from hpctrain.base.errors import InputError
from hpctrain.data.fields import rows_name
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.data.reader.digests import DIGEST_KEY, Fingerprint, digest
from hpctrain.data.reader.serving import count_steps
from hpctrain.data.sizing import ceil_div, share
from hpctrain.loaders.batching import ALONE, Batching, RankPosition
from hpctrain.loaders.micro_batch import (
    Conversion,
    MicroBatch,
    Steps,
    Unsplit,
    on_device,
    one_each,
    prepare_next,
)
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.loaders.schema import VARIES, FieldSchema, Schema, StoredMetadata, place_of
from hpctrain.models.scaled import Value, Values, as_tuple

PROBED_ROWS = 16


class Loader(ABC):
    """Describes one data set, and gives this rank its micro-batches as tensors on the device.

    A subclass implements `_steps` and `_sample`, which give micro-batches as the data holds them.

    Attributes:
        rows: The number of rows, of all ranks together unless each has its own data.
        steps_per_pass: The number of steps in a pass over the data, or None if it is not known.
        in_lockstep: Whether that number is exact and the same on all ranks.
        reads_files: Whether the rows come through the reader, where no code of the user's can
            change them.
        declares_fields: Whether the schema is known without reading a row.
        interleaves_ranks: Whether `sample` gives each rank a part of every batch, in place of one
            run of consecutive rows.
    """

    reads_files = False
    declares_fields = False
    interleaves_ranks = False
    _digest: str | None = None
    _stretch_unit = 1  # Each rank's stretch starts at a multiple of this.

    def __init__(self, rows: int, batching: Batching) -> None:
        self.rows, self.batching = rows, batching
        self.steps_per_pass: int | None = count_steps(
            rows, batching.rows_per_step, batching.drop_last
        )
        self.in_lockstep = not batching.per_rank

    @cached_property
    def schema(self) -> Schema:
        """The description of the rows. Asking for it is not collective, and draws no number."""
        return self._describe()

    @property
    def streams(self) -> bool:
        """Whether the reader has no room to keep the rows, and reads them in each epoch."""
        return False

    def steps(self, epoch: int, start: int) -> Steps:
        """Return this rank's micro-batches for each step from `start` on. Epochs count from 1."""
        if self.batching.rank < self.batching.working:
            return on_device(self._prepared(epoch, start), self.batching.device)
        idle_steps = (self.steps_per_pass or 0) - start if self.in_lockstep else 0
        return ([] for _ in range(idle_steps))

    def sample(
        self, most: int | None = None, at_once: int = 0, whole: bool = False, ahead: bool = False
    ) -> Iterator[MicroBatch]:
        """Yield this rank's stretch of the first `most` rows, in order and without a transform.

        A stretch is a run of consecutive rows. With `whole`, this rank gets all of them. `at_once`
        is the number of rows in a micro-batch, if it is not to be that of training. For a caller
        that waits for its GPU after each batch, `ahead` starts the next one's copy before.
        """
        batching, conversion = self.batching, self.batching.conversion
        if batching.rank >= batching.working and not whole:
            return
        place = ALONE if whole else batching.place
        at_once = at_once or max(batching.rows_per_micro_batch, self._stretch_unit)
        raw = self._sample(most, at_once, place)
        ready = ([conversion.masked(conversion.tensors(one))] for one in raw if one.rows)
        for step in (steps := on_device(ready, batching.device)):
            if ahead:
                prepare_next(steps)
            yield from step

    def stretches(self) -> dict[int, "Loader"]:
        """Return a loader for each stretch of a pass that is this rank's, by its number.

        There is one stretch for each rank, or with `slices` one for each slice.
        """
        batching = self.batching
        if batching.rank >= batching.working:
            return {}
        if not (slices := batching.slices):
            return {batching.rank: self}
        mine = share(slices, batching.rank, batching.working)
        return {n: self.changed(rank=n, working=slices, slices=None) for n in mine}

    @property
    def first_sampled(self) -> int:
        """The row at which this rank's stretch of all rows starts."""
        return self._stretch(None, self.batching.place).start

    def in_whole_batches(self) -> Self:
        """Return a loader whose `sample` gives the ranks whole global batches.

        The batches are then the same on any number of ranks.
        """
        other = copy.copy(self)
        other._stretch_unit = self.batching.size
        return other

    def without_inputs(self) -> "Loader":
        """Return a loader of the same rows for a pass that needs only the targets."""
        return self

    def with_first_frames(self, of_inputs: int, of_others: int) -> "Loader":
        """Return a loader of the same windows, cut to so many frames of inputs and other fields."""
        return self

    def with_single_frames(self) -> "Loader":
        """Return a loader whose rows are the frames that the windows use, each of them once."""
        return self

    def read_frames(self, rows: range, frames: Mapping[str, range | None]) -> dict[str, np.ndarray]:
        """Read these frames of the named fields, which must have `frames` in the schema."""
        raise NotImplementedError("Only files have frames.")

    def matched_to(self, known: StoredMetadata, origin: str, comm: Communicator) -> "Loader":
        """Return a loader with its columns in the `known` order, or refuse data that disagrees.

        `origin` says where `known` comes from, as in "the training data". Collective.
        """
        return self

    def files_shared_with(self, other: "Loader") -> list[str]:
        """Return the files of which both loaders have the same rows."""
        return []

    def padded_targets(self) -> list[int]:
        """Return the positions of the targets whose weights are 0 past each row's length."""
        return []

    @property
    def is_ragged(self) -> bool:
        """Whether some fields are concatenated."""
        return bool(self.batching.concatenate)

    def head(self, rows: int) -> "Loader":
        """Return a loader whose `sample` ends after that many rows."""
        shorter = copy.copy(self)
        shorter.rows = min(rows, self.rows)
        return shorter

    def changed(self, **batching: Any) -> Self:
        """Return a loader of the same rows, with these attributes of its `Batching` replaced."""
        other = copy.copy(self)
        other.batching = replace(self.batching, **batching)
        vars(other).pop("schema", None)
        return other

    def on_host(self) -> Self:
        """Return a loader of the same rows that sends nothing to a GPU."""
        is_there = self.batching.device.type == "cpu"
        return self if is_there else self.changed(device=torch.device("cpu"))

    def converting(self, conversion: Conversion) -> Self:
        """Return a loader of the same rows through another conversion."""
        return self.changed(conversion=conversion)

    def pin_values(self, comm: Communicator, this_pass: ChecksumPass) -> None:
        """Take a checksum of all values, so that a later change is noticed. Collective."""
        if self.batching.per_rank:
            run_on_all(comm, lambda: self._pin_values(Alone(), this_pass))
        else:
            self._pin_values(comm, this_pass)

    def fingerprint(self) -> Fingerprint:
        """Return what tells this data from other data. Call `pin_values` to share the work."""
        if self._digest is None:
            self._pin_values(Alone(), ChecksumPass())
        found = self._sampled_fingerprint()
        return found | {DIGEST_KEY: self._digest} if self._digest else found

    def _describe(self) -> Schema:
        """Describe the first row. A loader that knows its fields overrides this."""
        concatenated = self.batching.concatenate
        with borrowing_generators():
            first = next((batch for batch in self._sample(1, 1, ALONE) if batch.rows), None)
        if first is None:
            return Schema()
        first = self.batching.conversion.tensors(first)
        ragged = {*concatenated, *map(rows_name, concatenated)}

        def describe(name: str, values: Value) -> FieldSchema:
            shape = tuple(getattr(values, "shape", ())[1:])
            dtype = values.dtype if isinstance(values, torch.Tensor) else None
            if name in ragged:
                shape = (VARIES, *shape)
            return FieldSchema(name, shape, dtype)

        return self._schema_of(first, describe)

    def _schema_of(
        self, members: MicroBatch, describe: Callable[[str, Value], FieldSchema]
    ) -> Schema:
        """Build a schema by calling `describe` with each member and its name."""
        roles = self.batching.roles

        def described(role: str, names: Values, values: Values) -> Values:
            if len(names) != len(values) or None in names or isinstance(roles, Unsplit):
                names = tuple(place_of(role, index) for index in range(len(values)))
            pairs = zip(names, values, strict=True)
            return tuple(None if one is None else describe(name, one) for name, one in pairs)

        return Schema(
            described("input", roles.inputs, members.inputs),
            described("target", roles.targets, members.targets),
            described("weight", one_each(roles.weights, len(members.targets)), members.weights),
        )

    def _pin_values(self, comm: Communicator, this_pass: ChecksumPass) -> None:
        parts = self._checksum_parts()
        mine = share(len(parts), comm.rank, comm.size)
        sums = run_on_all(comm, lambda: [parts[n]() for n in mine if not this_pass.should_stop()])
        sums = [one for theirs in comm.allgather(sums) for one in theirs]
        if len(sums) < len(parts):
            this_pass.was_stopped = True
        else:
            self._digest = digest(sums) if sums else ""

    def _checksum_parts(self) -> Sequence[Callable[[], int]]:
        """Return functions that each checksum some values. Data that code makes has none."""
        return []

    def _sampled_fingerprint(self) -> Fingerprint:
        """Return the number of rows, and a checksum over a few for each member that repeats."""
        found: Fingerprint = {"rows": self.rows}
        first, second = (_checksums(self._probe()) for _ in range(2))
        for number, (checksum, again) in enumerate(zip(first, second, strict=False), 1):
            if checksum == again:
                found[f"sample of member {number}"] = checksum
        return found

    def _probe(self) -> Iterable[MicroBatch]:
        """Return a few rows, which do not depend on the number of ranks."""
        return self._sample(PROBED_ROWS, 1, ALONE)

    @abstractmethod
    def _steps(self, epoch: int, start: int) -> Steps:
        """Return this rank's micro-batches for each step, before their conversion."""

    @abstractmethod
    def _sample(self, most: int | None, at_once: int, place: RankPosition) -> Iterator[MicroBatch]:
        """Return the micro-batches of `sample` for the rank `place`, before their conversion."""

    def _stretch(self, most: int | None, place: RankPosition) -> range:
        rows, unit = min(most or self.rows, self.rows), self._stretch_unit
        units = share(ceil_div(rows, unit), *place)
        return range(rows)[units.start * unit : units.stop * unit]

    def _prepared(self, epoch: int, start: int) -> Steps:
        batching, conversion = self.batching, self.batching.conversion
        for step, raw in enumerate(self._steps(epoch, start), start):
            batches = list(map(conversion.tensors, raw))
            if transform := batching.transform:
                seeded = batching.seeded("transform", epoch, step, batches)
                batches = [
                    conversion.tensors(self.apply_transform(one, transform)) for one in seeded
                ]
            yield list(map(conversion.masked, batches))

    def apply_transform(self, batch: MicroBatch, transform: Callable[..., object]) -> MicroBatch:
        """Return the batch after the user's transform, which sees it as (inputs, target)."""
        if isinstance(self.batching.roles, Unsplit):
            return batch.map(transform)
        result = transform(batch.as_batch())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("transform must take a batch (inputs, target) and return one.")
        return batch._replace(inputs=as_tuple(result[0]), targets=as_tuple(result[1]))


def _checksums(batches: Iterable[MicroBatch]) -> list[str]:
    """Return a checksum of each member, in few digits, as processors may round differently."""
    sums: dict[int, float] = defaultdict(float)
    for number, batch in enumerate(batches):
        arrays: list[Value] = [one for m in batch.members() for one in tensors_in(m) or [m]]
        for index, member in enumerate(arrays):
            if isinstance(member, torch.Tensor) and member.layout == torch.strided:
                member = member.detach().cpu().real.double().numpy()
            if isinstance(member, np.ndarray) and member.dtype.kind in "fiub":
                values = np.nan_to_num(member.ravel().astype(np.float64), posinf=0, neginf=0)
                sums[index] += float(values @ np.sin(np.arange(len(values)) + 0.7 * number + 1))
    return [f"{total:.4g}" for total in sums.values()]

"""The gradient exchange in buckets, which are sent while the backward pass goes on."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import plural
from hpctrain.base.torch_compat import changes_of
from hpctrain.distributed.backends import PIECE_BYTES_PER_RANK, Backend
from hpctrain.parallel.buffer import real_size, type_for
from hpctrain.parallel.exchange import GradientExchange
from hpctrain.parallel.parallel import Number
from hpctrain.parallel.readiness import Readiness
from hpctrain.parallel.routes import ChannelPair, Route, Traffic
from hpctrain.parallel.slice_sums import Slicing

_BUCKET_BYTES = 512 << 10  # on the wire
_GPU_BUCKET_BYTES = 25 << 20  # as in DistributedDataParallel
_SMALLEST_MESSAGE = 32 << 10
_MOST_BUCKETS = 64
_LONGEST_PAUSE = 256  # steps


class Bucketing(NamedTuple):
    """The size of the gradient buckets, whether they overlap, and their type on the wire.

    Attributes:
        size: The bytes of one bucket.
        overlaps: Whether transfers run while the model computes.
        compression: The half-precision type in which gradients are sent, if any.
    """

    size: int
    overlaps: bool
    compression: torch.dtype | None = None

    @classmethod
    def choose(
        cls,
        parameters: Sequence[Tensor],
        backend: Backend,
        size: int | None = None,
        compression: str | None = None,
    ) -> "Bucketing":
        """Choose the bucket size, and whether transfers overlap with the backward pass.

        Within a node, the CPUs that compute also do the sums, so overlap gains nothing there.
        A `size` that is given asks for overlap wherever it is possible.
        """
        group, total = backend.group, buffer_bytes(parameters)
        dtype = getattr(torch, compression) if compression else None
        on_gpus = any(not parameter.is_cpu for parameter in parameters)
        if size is None and not (backend.reaches_gpus if on_gpus else group.spans_nodes):
            return cls(PIECE_BYTES_PER_RANK * group.size, False, dtype)
        least = _GPU_BUCKET_BYTES if on_gpus else _BUCKET_BYTES * (2 if dtype else 1)
        size = size or max(least, _SMALLEST_MESSAGE * group.size, total // _MOST_BUCKETS)
        # A GPU's backward pass runs on a thread of its own, from which buckets would call MPI.
        may_send = not on_gpus or backend.name == "torch" or group.allows_threads
        return cls(size, total > size and group.size > 1 and may_send, dtype)


def buffer_bytes(parameters: Sequence[Tensor]) -> int:
    """Return the size of the parameters' gradients in the buffer, without padding."""
    return sum(map(real_size, parameters)) * type_for(parameters).itemsize


class BucketExchange(GradientExchange):
    """Sums the gradients bucket by bucket, and sends each bucket as soon as it is complete.

    The buffer is cut evenly, in the parameters' order, so no sum depends on any timing.

    All ranks start the buckets in one order: that in which rank 0 has seen them become complete.
    A rank without a gradient starts the same ones with zeros. If a gradient changes after it has
    been sent, a flag among the stats says so, and all ranks send everything again.

    `name` keeps apart the exchanges of one program that may be under way at once.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        backend: Backend,
        stats: int,
        bucketing: Bucketing,
        name: str = "training",
        slicing: Slicing | None = None,
    ) -> None:
        self._bucketing, self._name = bucketing, name
        self._factor, self._traffic = 1.0, Traffic()
        self._pause = self._next_pause = 0
        super().__init__(parameters, backend, stats + 1, slicing)
        if bucketing.overlaps:
            self.seconds_alone = self._group.bcast(min(self._time_alone(), self._time_alone()))

    def before_backward(self, is_last: bool) -> None:
        if self._readiness:
            self._readiness.is_counting = is_last

    def collect(self, factor: float = 1.0) -> None:
        if self._readiness:
            self._readiness.is_counting = False
        if self._taken and (factor != self._factor or self._has_changed()):
            self._is_stale = True
        self._factor = factor
        while self._sent < len(self._order):
            self._send_next()

    def destinations(self) -> dict[Tensor, Tensor]:
        return {} if self._readiness else super().destinations()

    def count_as_written(self) -> None:
        super().count_as_written()
        for route in self._routes[::-1]:
            self._traffic.start(route)

    def finish(self, stats: Sequence[Number], also: Tensor | None = None) -> list[float]:
        self._group.wait("the gradient exchange", self._traffic.advance, True)
        self._buffer.write_tail([self._is_stale, *stats], self._used())
        self._sum_tail()
        is_stale, *numbers = self._read(also)
        if self._readiness:
            self._learn(self._readiness, bool(is_stale))
        self._begin_round()
        if not is_stale:
            return numbers
        self.collect(self._factor)
        return self.finish(stats, also)

    def _connect(self, parameters: list[Tensor]) -> None:
        granule = self._allocate(parameters, self._group.size)
        group, buffer = self._group, self._buffer
        channels = (
            self._backend.channel(f"{self._name} {way}", buffer.values.device)
            for way in ("inward", "outward")
        )
        self._channels = ChannelPair(
            next(channels), next(channels), group.size, group.rank, self._bucketing.compression
        )
        granules = len(buffer.values) // granule
        count = max(1, -(-buffer.values.nbytes // self._bucketing.size))
        width = self._width = max(1, -(-granules // count)) * granule
        self._buckets = buffer.values.split(width) if granules else ()
        self._buckets_of = [
            range(span.start // width, -(-span.stop // width)) if span else range(0)
            for span in buffer.spans
        ]
        self._members: list[list[int]] = [[] for _ in self._buckets]
        for number, buckets in enumerate(self._buckets_of):
            for bucket in buckets:
                self._members[bucket].append(number)
        self._routes = list(map(self._route, self._buckets))
        self._order, self._is_ordered = list(reversed(range(len(self._buckets)))), False
        self._readiness = None
        if self._bucketing.overlaps:
            self._readiness = Readiness(
                parameters, self._buckets_of, len(self._buckets), self._on_gradient
            )
        self._all_reduce = self._backend.all_reduce(buffer.tail)
        self.description = self._described()
        self._begin_round()

    def _described(self) -> str:
        count = len(self._buckets)
        words = [f"{count} {plural('bucket', count)}"]
        if self._bucketing.overlaps:
            words.append("overlapped")
        if self.is_sharded:
            words.append("sharded")
        if dtype := self._bucketing.compression:
            words.append(f"in {str(dtype).removeprefix('torch.')}")
        return ", ".join(words)

    def _route(self, values: Tensor) -> Route:
        if self._slices:
            return self._slices.to_all(self._channels, values)
        return self._channels.to_all(values)

    def _sum_tail(self) -> None:
        self._all_reduce()
        self._measure()

    def _begin_round(self) -> None:
        self._sent, self._is_stale = 0, False
        self._taken: dict[int, object] = {}  # by parameter, what tells whether its gradient changes

    def _on_gradient(self) -> None:
        order, readiness = self._order, self._readiness
        if self._pause or not readiness:
            return
        with torch.no_grad():
            while self._sent < len(order) and readiness.is_complete(order[self._sent]):
                self._send_next(is_early=True)

    def _send_next(self, is_early: bool = False) -> None:
        bucket = self._order[self._sent]
        numbers = [number for number in self._members[bucket] if number not in self._taken]
        marks = {number: self._mark(number) if is_early else None for number in numbers}
        self._buffer.take(numbers, self._factor)
        self._taken |= marks
        self._traffic.start(self._routes[bucket])
        self._sent += 1
        if is_early:
            self._traffic.advance(wait=False)

    def _mark(self, number: int) -> object:
        gradient = self.parameters[number].grad
        return id(gradient), gradient is not None and changes_of(gradient)

    def _has_changed(self) -> bool:
        return any(mark and mark != self._mark(number) for number, mark in self._taken.items())

    def _learn(self, readiness: Readiness, was_stale: bool) -> None:
        """Adapt to the step that has ended, and learn the order in which buckets are complete.

        Each time that a bucket was sent too early, sending early pauses for twice as many steps.
        """
        if was_stale:
            readiness.attach()
            self._is_ordered = False
            self._pause = self._next_pause + 1  # the second sending counts as one
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        elif self._pause:
            self._pause -= 1
        else:
            self._next_pause //= 2
        if not self._is_ordered and (order := self._group.bcast(readiness.order())):
            self._order, self._is_ordered = order, True
        readiness.end_step()

    def _time_alone(self) -> float:
        self._group.add_up(np.zeros(1))  # so that all ranks start together
        started = perf_counter()
        for route in self._routes:
            self._traffic.start(route)
        self._group.wait("the gradient exchange", self._traffic.advance, True)
        self._whole()
        self._buffer.squares.item()  # a GPU has only queued it
        return perf_counter() - started

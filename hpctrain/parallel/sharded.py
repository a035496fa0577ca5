"""The exchange in which each rank gets the sums of its shard, updates it, and sends the weights.

This moves as many bytes as an all-reduce. But a rank does only a part of the optimizer's work, and
the second half of the bytes can travel during the next forward pass.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.distributed.backends import Backend, Transfer
from hpctrain.parallel.buckets import BucketExchange, Bucketing
from hpctrain.parallel.buffer import sum_squares
from hpctrain.parallel.optimizer_shards import OptimizerShard
from hpctrain.parallel.routes import Route, Traffic
from hpctrain.parallel.slice_sums import Slicing
from hpctrain.parallel.weight_prefetch import WeightPrefetch

LARGE_BYTES = 32 << 20  # of trained weights, from which their copies are worth sparing
_UPDATED_FIRST = 6  # one in so many buckets


class ShardedExchange(BucketExchange):
    """Divides the update among the ranks, and lets the new weights arrive during the next step.

    After an update the parameters have no `.grad`. The optimizers hold state only from
    `gather_state` until the next update.
    """

    is_sharded = True

    def __init__(
        self,
        parameters: Sequence[Tensor],
        backend: Backend,
        stats: int,
        bucketing: Bucketing,
        optimizers: Sequence[Optimizer],
        may_run_ahead: bool,
        slicing: Slicing | None = None,
    ) -> None:
        self._optimizers, self._may_run_ahead = optimizers, may_run_ahead and bucketing.overlaps
        self._shard: OptimizerShard | None = None
        self._coming: deque[tuple[int, Transfer]] = deque()
        self._has_gradients = True
        self._stages: list[list[int]] = []
        super().__init__(parameters, backend, stats, bucketing, slicing=slicing)

    @property
    def runs_ahead(self) -> bool:  # type: ignore[override]
        return self._prefetch.runs_ahead

    def start(self) -> None:
        if self._has_gradients:  # otherwise there are none, and a late parameter would wait
            super().start()
            self._prefetch.accept_changes()
        self._has_gradients = True
        self._prefetch.begin_forward_pass()

    def before_backward(self, is_last: bool) -> None:
        self._prefetch.end_forward_pass()
        super().before_backward(is_last)

    def collect(self, factor: float = 1.0) -> None:
        self.wait_for_weights()
        super().collect(factor)

    def were_weights_changed(self) -> bool:
        return self._prefetch.were_changed()

    def update(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        assert self._shard
        if not self._stages:
            # The first layers' weights keep the link busy while the others are updated.
            order = self._order[::-1]
            first = -(-len(order) // _UPDATED_FIRST) if self._bucketing.overlaps else len(order)
            self._stages = [stage for stage in (order[:first], order[first:]) if stage]
        self._shard.prepare()
        for stage in self._stages:
            self._shard.step(set(stage), self._users, factor)
            self._coming.extend((bucket, self._spreads[bucket]()) for bucket in stage)
        super().start()
        self._has_gradients = False
        self._lacking = [len(buckets) for buckets in self._buckets_of]
        numbers = [number for number, buckets in enumerate(self._buckets_of) if buckets]
        self._prefetch.expect(numbers, self._may_run_ahead)

    def wait_for_weights(self) -> None:
        self._prefetch.wait_for_weights()
        while self._coming:  # such as a bucket that holds only padding
            self._receive()
        self._has_gradients = True  # as far as is known, since others may now use the model

    def gather_state(self, everywhere: bool) -> None:
        self.wait_for_weights()
        if self._shard:
            self._shard.gather_state(everywhere)

    def state_in_shares(self) -> AbstractContextManager[None]:
        assert self._shard
        self.wait_for_weights()
        return self._shard.state_in_shares()

    def read_state(self) -> None:
        assert self._shard
        self._shard.read_state()

    def _connect(self, parameters: list[Tensor]) -> None:
        if self._shard:
            self.gather_state(everywhere=True)
        self._squares_of_shares: list[Tensor] = []
        # Buckets that nothing would overlap take turns, and so need room to receive only one.
        self._traffic = Traffic(takes_turns=not self._bucketing.overlaps)
        self._incoming: Tensor | None = None
        super()._connect(parameters)
        outward, buffer = self._channels.outward, self._buffer
        self._spreads = list(map(outward.all_gather, self._buckets))
        shares = map(outward.share, self._buckets)
        runs = [range(one.storage_offset(), one.storage_offset() + len(one)) for one in shares]
        self._shard = OptimizerShard(self._group, self._optimizers, buffer, runs)
        self._stages = []
        self._prefetch = WeightPrefetch(parameters, buffer.views, self._receive)

    def _route(self, values: Tensor) -> Route:
        if self._slices:
            return self._slices.to_shares(self._channels, values)
        if self._incoming is None and self._traffic.takes_turns:
            self._incoming = torch.empty_like(values)  # No bucket is larger than the first.
        to_shares = self._channels.to_shares(values, self._incoming)
        share = self._channels.inward.share(values)
        self._squares_of_shares.append(squares := values.new_zeros(()))

        def route() -> Iterator[Transfer]:
            yield from to_shares()
            sum_squares(share, squares)

        return route

    def _sum_tail(self) -> None:
        if self._squares_of_shares:
            self._buffer.squares.copy_(torch.stack(self._squares_of_shares).sum())
        self._all_reduce()

    def _whole(self) -> Tensor:
        for transfer in [spread() for spread in self._spreads]:
            self._group.wait("the gradient exchange", transfer.wait)
        return self._buffer.values

    def _receive(self) -> list[int]:
        """Wait for the next bucket of weights, and return the parameters that it completes."""
        bucket, transfer = self._coming.popleft()
        started = perf_counter()
        self._group.wait("the exchange of weights", transfer.wait)
        self.seconds_waited += perf_counter() - started
        for number in self._members[bucket]:
            self._lacking[number] -= 1
        return [number for number in self._members[bucket] if not self._lacking[number]]

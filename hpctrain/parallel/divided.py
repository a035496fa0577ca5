"""The exchange in which each rank updates some whole parameters, and holds only their state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.torch_compat import changes_of, copy_each, map_tensors
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.shares import Share, whole
from hpctrain.optim.soap import Soap
from hpctrain.parallel.buckets import BucketExchange, Bucketing
from hpctrain.parallel.slice_sums import Slicing


def deal(
    parameters: Sequence[Tensor], optimizers: Sequence[Soap], ranks: int
) -> tuple[dict[Tensor, int], list[int]]:
    """Return the rank that updates each parameter, and the cost of each rank's work."""
    trained, owners, loads = set(parameters), dict[Tensor, int](), [0] * ranks
    bundles = [bundle for optimizer in optimizers for bundle in optimizer.bundles()]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        if share := sum(one.numel() for one in bundle.parameters if one in trained):
            rank = loads.index(min(loads))
            owners |= dict.fromkeys(bundle.parameters, rank)
            loads[rank] += bundle.cost * share // sum(map(Tensor.numel, bundle.parameters))
    return owners, loads


class DividedExchange(BucketExchange):
    """Divides the work of an optimizer that needs each tensor whole.

    All ranks get all gradients. The new weights then travel as a second sum through the same
    buffer, to which only their owner adds anything. After an update the parameters have no `.grad`.
    """

    is_sharded = True

    def __init__(
        self,
        parameters: Sequence[Tensor],
        backend: Backend,
        stats: int,
        bucketing: Bucketing,
        optimizers: Sequence[Soap],
        slicing: Slicing | None = None,
    ) -> None:
        self._optimizers = optimizers
        self._owners: dict[Tensor, int] = {}
        self._changes: list[int] | None = None
        super().__init__(parameters, backend, stats, bucketing, slicing=slicing)

    def start(self) -> None:
        super().start()
        self._changes = list(map(changes_of, self.parameters))

    def were_weights_changed(self) -> bool:
        return self._changes not in (None, list(map(changes_of, self.parameters)))

    def update(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        self.deliver(factor)
        for soap in self._optimizers:
            soap.gradient_scale()  # All ranks must settle it alike, from all the gradients.
        self._forget_others()
        for parameter in self._of_others:
            parameter.grad = None
        for optimizer in optimizers:
            optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        self._spread_weights()
        self._changes = None

    def gather_state(self, everywhere: bool) -> None:
        gather = self._group.allgather if everywhere else self._group.gather
        for optimizer in self._optimizers:
            for parameter, owner in self._owners.items():
                state = optimizer.state.get(parameter) if owner == self._group.rank else None
                # One at a time, so that the messages stay small.
                found = gather(state and map_tensors(lambda one: one.to("cpu", copy=True), state))
                if found and found[owner] and owner != self._group.rank:
                    optimizer.state[parameter] = found[owner]

    @contextmanager
    def state_in_shares(self) -> Iterator[None]:
        self._forget_others()
        kept = [optimizer.state for optimizer in self._optimizers]
        for optimizer, own in zip(self._optimizers, kept, strict=True):
            outlines = [map_tensors(_as_share, own.get(p, {})) for p in self._owners]
            everyone = self._group.allgather([_without_values(one) for one in outlines])
            optimizer.state = own.copy()
            for number, (parameter, owner) in enumerate(self._owners.items()):
                if state := (outlines if owner == self._group.rank else everyone[owner])[number]:
                    optimizer.state[parameter] = state
        try:
            yield
        finally:
            for optimizer, own in zip(self._optimizers, kept, strict=True):
                optimizer.state = own

    def read_state(self) -> None:
        self._forget_others()
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                state.update({key: whole(value) for key, value in state.items()})

    def _connect(self, parameters: list[Tensor]) -> None:
        self.gather_state(everywhere=True)
        super()._connect(parameters)
        self._spreads = list(map(self._channels.outward.all_reduce, self._buckets))
        self._owners, _ = deal(parameters, self._optimizers, self._group.size)
        self._of_others = [one for one, owner in self._owners.items() if owner != self._group.rank]
        places = zip(parameters, self._buffer.views, strict=True)
        self._places = {one: place for one, place in places if one in self._owners}
        self._own = [one for one in self._places if self._owners[one] == self._group.rank]

    def _forget_others(self) -> None:
        for optimizer in self._optimizers:
            for parameter in self._of_others:
                optimizer.state.pop(parameter, None)

    def _spread_weights(self) -> None:
        self._buffer.values.zero_()
        copy_each([self._places[one] for one in self._own], self._own)
        for transfer in [spread() for spread in self._spreads]:
            self._group.wait("the exchange of weights", transfer.wait)
        # Owners take the sums too, in which a negative zero has lost its sign.
        copy_each(list(self._places), list(self._places.values()))


def _as_share(values: Tensor) -> Any:
    return Share(values.shape, values.dtype, [(0, values.reshape(-1))])


def _without_values(state: dict[str, Any]) -> dict[str, Any]:
    shares = {key: one for key, one in state.items() if isinstance(one, Share)}
    return state | {key: Share(one.shape, one.dtype, []) for key, one in shares.items()}

"""The collectives that take one bucket of gradients to its sums, in full or in half precision."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.distributed.backends import Channel, Transfer, add_rows
from hpctrain.parallel.buffer import ALIGNMENT

# Starts one transfer after another, and is resumed when each has ended.
Route = Callable[[], Iterator[Transfer]]

_LARGEST_EXPONENT = 14  # of a scaled value. float16 ends below 2**16.
_WIDEST_SCALING = 120  # which float32 can hold as a power, and bfloat16 as a whole number


class ChannelPair(NamedTuple):
    """The channel on which ranks receive their shares, and the one on which they spread them."""

    inward: Channel
    outward: Channel
    ranks: int
    rank: int
    compression: torch.dtype | None

    def to_shares(self, values: Tensor, room: Tensor | None = None) -> Route:
        """Return the route that gives each rank the sums of its own share of `values`.

        It may overwrite `room`, in place of memory of its own.
        """
        if self.compression is None:
            start = self.inward.reduce_scatter(values, room)
            return lambda: iter([start()])
        shares = values.view(self.ranks, -1)
        outgoing, incoming = _Packed(shares, self.compression), _Packed(shares, self.compression)
        swap = self.inward.all_to_all(outgoing.content, incoming.content)

        def route() -> Iterator[Transfer]:
            outgoing.pack(shares)
            yield swap()
            incoming.add_up(shares[self.rank])

        return route

    def to_all(self, values: Tensor) -> Route:
        """Return the route that gives every rank all sums of `values`, with the same bits."""
        if self.compression is None:
            start = self.inward.all_reduce(values)
            return lambda: iter([start()])
        if self.ranks == 2:
            return self._swapped(values, self.compression)
        to_shares, shares = self.to_shares(values), values.view(self.ranks, -1)
        packed = _Packed(shares, self.compression)
        spread = self.outward.all_gather(packed.content)

        def route() -> Iterator[Transfer]:
            yield from to_shares()
            packed.pack(shares[self.rank], self.rank)
            yield spread()
            packed.unpack(shares)

        return route

    def _swapped(self, values: Tensor, compression: torch.dtype) -> Route:
        """Return the route on which two ranks swap all values: the same bytes, in one transfer."""
        packed = _Packed(values.expand(2, -1), compression)
        swap = self.inward.all_gather(packed.content)

        def route() -> Iterator[Transfer]:
            packed.pack(values, self.rank)
            yield swap()
            packed.add_up(values)

        return route


class Traffic:
    """The routes under way. Each moves on only after those before it, to keep a channel's order.

    With `takes_turns`, a route begins only in `advance`, once the one before it has ended.
    """

    def __init__(self, takes_turns: bool = False) -> None:
        self.takes_turns = takes_turns
        self._queued: deque[Route] = deque()
        self._legs: list[deque[tuple[Transfer, Iterator[Transfer]]]] = [deque(), deque(), deque()]

    def is_idle(self) -> bool:
        return not (self._queued or any(self._legs))

    def start(self, route: Route) -> None:
        if self.takes_turns:
            self._queued.append(route)
            return
        transfers = route()
        self._legs[0].append((next(transfers), transfers))

    def advance(self, wait: bool) -> None:
        """Move the routes on as far as is possible now, or with `wait` to their end."""
        while wait and self._queued:
            for transfer in self._queued.popleft()():
                transfer.wait()
        for leg, following in zip(self._legs, self._legs[1:], strict=False):
            while leg and (wait or leg[0][0].is_done()):
                transfer, transfers = leg.popleft()
                transfer.wait()
                if (another := next(transfers, None)) is not None:
                    following.append((another, transfers))


class _Packed:
    """Rows in half precision, each with the power of two that fits it into that range.

    So nothing overflows, however large the gradients are, and sums are taken in full precision.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        rows, width = like.shape
        packed = torch.zeros(rows, width + ALIGNMENT, dtype=dtype, device=like.device)
        self._values, self._exponents = packed[:, :width], packed[:, width : width + 1]
        self.content = packed.view(torch.uint8).view(-1)

    def pack(self, values: Tensor, rows: int | slice = slice(None)) -> None:
        lowest, highest = values.aminmax()
        exponent = torch.maximum(highest, -lowest).frexp().exponent.sub_(_LARGEST_EXPONENT)
        exponent = exponent.clamp_(-_WIDEST_SCALING, _WIDEST_SCALING).to(values.dtype)
        self._exponents[rows] = exponent
        self._values[rows] = values.mul_(exponent.neg().exp2())

    def unpack(self, into: Tensor) -> None:
        into.copy_(self._values).mul_(self._exponents.to(into.dtype).exp2())

    def add_up(self, into: Tensor) -> None:
        rows = self._values.to(into.dtype).mul_(self._exponents.to(into.dtype).exp2())
        add_rows(rows, into)

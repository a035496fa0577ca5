"""Backends, whose sums block, and their channels, whose transfers run beside the model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.distributed.group import Group

# MPI sums a large buffer over twice as fast in pieces, whose scratch space stays in the cache.
# They grow with the ranks, as does the latency that each one pays.
PIECE_BYTES_PER_RANK = 2 << 20

# Sums one tensor, always the same, in place.
AllReduce = Callable[[], object]


class Transfer(NamedTuple):
    """A collective under way. Its result is in place once `wait` has returned."""

    is_done: Callable[[], bool]
    wait: Callable[[], object]

    def then(self, action: Callable[[], object]) -> "Transfer":
        return Transfer(self.is_done, lambda: (self.wait(), action()))


# Starts one collective, always on the same tensors.
Start = Callable[[], Transfer]


class Channel(ABC):
    """Collectives that all ranks start in one order, whatever they do on other channels.

    The tensors are flat. Where one has a share for each rank, those are equal and in rank order.
    """

    def __init__(self, group: Group) -> None:
        self._group = group

    @abstractmethod
    def all_reduce(self, flat: Tensor) -> Start:
        """Prepare the sum of `flat` over the ranks, in place."""

    @abstractmethod
    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        """Prepare to send each rank its share of `outgoing`, and to receive into `incoming`."""

    @abstractmethod
    def all_gather(self, flat: Tensor) -> Start:
        """Prepare to fill in the other ranks' shares of `flat`."""

    def reduce_scatter(self, flat: Tensor, room: Tensor | None = None) -> Start:
        """Prepare the sum over the ranks of this rank's share of `flat`. It may write in `room`."""
        incoming = torch.empty_like(flat) if room is None else room[: len(flat)]
        swap = self.all_to_all(flat, incoming)
        add = partial(add_rows, incoming.view(self._group.size, -1), self.share(flat))
        return lambda: swap().then(add)

    def share(self, flat: Tensor) -> Tensor:
        return flat.view(self._group.size, -1)[self._group.rank]


class Backend:
    """The library through which ranks sum tensors. This base class serves a single rank.

    Subclasses supply `_all_reduce` and `_channel`.
    """

    reaches_gpus = False

    def __init__(self, name: str, group: Group) -> None:
        self.name, self.group = name, group

    def all_reduce(self, flat: Tensor) -> AllReduce:
        """Return a function that sums `flat` over the ranks. Making and calling it are collective.

        On a GPU it may only queue the sum.
        """
        if self.group.size == 1:
            return lambda: None
        if flat.is_cpu:
            return partial(self.group.wait, "the gradient exchange", self._in_pieces(flat))
        if self.reaches_gpus:
            return partial(self.group.wait, "the gradient exchange", self._all_reduce(flat))
        on_host = _on_host(flat)
        sum_on_host = self.all_reduce(on_host)
        return lambda: (on_host.copy_(flat), sum_on_host(), flat.copy_(on_host, non_blocking=True))

    def small_all_reduce(self, flat: Tensor) -> AllReduce:
        """Return an `all_reduce` for a few float64 numbers, which the group sums sooner."""
        if self.group.size == 1 or not flat.is_cpu:
            return self.all_reduce(flat)
        return partial(self.group.add_up, flat.numpy())

    def channel(self, name: str, device: torch.device) -> Channel:
        """Return a channel for tensors on `device`. Each name keeps its own order. Collective."""
        if device.type == "cpu" or self.reaches_gpus:
            return self._channel(name, device)
        return _ThroughHost(self.group, self._channel(name, torch.device("cpu")))

    def keep(self) -> None:
        """Stay usable after `close`, until the program ends."""

    def close(self) -> None:
        """Stop whatever would go on running beside the caller's code. Collective."""

    def _in_pieces(self, flat: Tensor) -> AllReduce:
        pieces = flat.split(PIECE_BYTES_PER_RANK * self.group.size // flat.element_size())
        sums = [self._all_reduce(piece) for piece in pieces]
        return sums[0] if len(sums) == 1 else lambda: [sum_piece() for sum_piece in sums]

    def _all_reduce(self, flat: Tensor) -> AllReduce:
        raise NotImplementedError

    def _channel(self, name: str, device: torch.device) -> Channel:
        raise NotImplementedError


def add_rows(rows: Tensor, into: Tensor) -> None:
    if len(rows) == 2:  # where torch's sum takes four times as long
        torch.add(rows[0], rows[1], out=into)
    else:
        torch.sum(rows, 0, out=into)


def poll(is_done: Callable[[], bool]) -> None:
    """Wait for `is_done`, and leave the core and the interpreter lock to other threads."""
    while not is_done():
        os.sched_yield()


class _ThroughHost(Channel):
    """A channel that copies GPU tensors through the host, for a backend that cannot reach them."""

    def __init__(self, group: Group, on_host: Channel) -> None:
        super().__init__(group)
        self._on_host = on_host

    def all_reduce(self, flat: Tensor) -> Start:
        return self._staged(self._on_host.all_reduce, flat)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Start:
        return self._staged(self._on_host.all_to_all, outgoing, incoming)

    def all_gather(self, flat: Tensor) -> Start:
        return self._staged(self._on_host.all_gather, flat)

    def _staged(self, collective: Callable[..., Start], *tensors: Tensor) -> Start:
        """Run a collective on host copies. It reads the first tensor, and writes the last."""
        copies = [_on_host(tensor) for tensor in tensors]
        start = collective(*copies)

        def staged() -> Transfer:
            copies[0].copy_(tensors[0])
            return start().then(partial(tensors[-1].copy_, copies[-1]))

        return staged


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)

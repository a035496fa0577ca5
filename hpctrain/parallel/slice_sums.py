"""The sum of the slices' gradients, in one order whoever has computed them.

A rank adds up the whole subtrees among its own slices. Of those nodes it sends every rank a share,
and each finishes the tree for its share.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.distributed.backends import Transfer
from hpctrain.distributed.group import Group
from hpctrain.distributed.ordered_sum import Node, Tree, cover, most_nodes
from hpctrain.loaders.to_host import to_host_later
from hpctrain.parallel.routes import ChannelPair, Route

BLOCK = 1024  # values, which have one norm. Shares consist of whole blocks.
# A kernel may round the values after its last full vectors differently. With this alignment, those
# are the same in a rank's piece of a parameter as in the whole.
PARAMETER_ALIGNMENT = 64


class Slicing(NamedTuple):
    """The number of slices in a step, and the slices that each rank computes."""

    total: int
    of_ranks: Sequence[range]


class SliceSums:
    """Adds up the gradients of a step's slices in the order of one binary tree.

    `values` holds each slice's gradient in turn, and in the end the last one's. Sending leaves the
    earlier slices' gradients as they are, so that it can be repeated.
    """

    def __init__(self, slicing: Slicing, group: Group, values: Tensor) -> None:
        self._total, self._group, self._values = slicing.total, group, values
        self._mine = mine = slicing.of_ranks[group.rank]
        self._covers = [cover(slices, slicing.total) for slices in slicing.of_ranks]
        depth = most_nodes(mine[:-1], self._total)
        self._stack = [torch.zeros_like(values) for _ in range(depth)]
        self._earlier = len(cover(mine[:-1], self._total))
        # How many of the earlier slices' nodes the last slice does not merge with.
        self._apart = len(self._covers[group.rank][:-1])
        self._norms: list[Tensor] = []  # on the host
        self.start()

    def start(self) -> None:
        self._tree = Tree(self._total, Tensor.add_)
        self._leaves = iter(self._mine)

    def keep(self) -> None:
        """Add `values` to the tree, as the gradient of a slice that is not this rank's last."""
        self._tree.add_leaf(next(self._leaves), self._values)
        if (node := self._tree.nodes[-1]).value is self._values:
            place = self._stack[len(self._tree.nodes) - 1]
            self._tree.nodes[-1] = node._replace(value=place.copy_(self._values))

    def finish_alone(self) -> None:
        """Leave the whole sum in `values`, on a rank that has all the slices."""
        self._add_earlier(self._values)
        self._norms = [to_host_later(_block_norms(self._values))]

    def to_shares(self, channels: ChannelPair, values: Tensor) -> Route:
        """Return the route that gives each rank the ordered sums of its share of a bucket."""
        outgoing = [_part_like(values, node) for node in self._stack[: self._apart]]
        outgoing += [values] * (max(map(len, self._covers)) - len(outgoing))
        incoming = [torch.empty_like(values) for _ in outgoing]
        swaps = list(map(channels.inward.all_to_all, outgoing, incoming))
        share = channels.inward.share(values)
        additions = self._additions([one.view(channels.ranks, -1) for one in incoming], share)
        norms = torch.zeros(len(share) // BLOCK, dtype=share.dtype, pin_memory=not share.is_cpu)
        self._norms.append(norms)

        def route() -> Iterator[Transfer]:
            self._add_earlier(values)
            yield _together([swap() for swap in swaps])
            for left, right, total in additions:
                torch.add(left, right, out=total)
            norms.copy_(_block_norms(share), non_blocking=True)

        return route

    def to_all(self, channels: ChannelPair, values: Tensor) -> Route:
        to_shares, spread = self.to_shares(channels, values), channels.outward.all_gather(values)

        def route() -> Iterator[Transfer]:
            yield from to_shares()
            yield spread()

        return route

    def squares(self) -> float:
        """Return the squared norm of the summed gradients, after the step's wait. Collective."""
        mine = torch.cat(self._norms).double().square().tolist() if self._norms else []
        return self._group.exact_sums([mine])[0]

    def _add_earlier(self, values: Tensor) -> None:
        for node in reversed(self._stack[self._apart : self._earlier]):
            values.add_(_part_like(values, node))

    def _additions(self, received: list[Tensor], share: Tensor) -> list[tuple[Tensor, ...]]:
        """Return the tree's remaining additions as (left, right, out). The last writes `share`."""
        additions: list[tuple[Tensor, ...]] = []

        def note(left: Tensor, right: Tensor) -> Tensor:
            additions.append((left, right, left))
            return left

        tree = Tree(self._total, note)
        for rank, nodes in enumerate(self._covers):
            tree.add(Node(one.start, one.stop, received[n][rank]) for n, one in enumerate(nodes))
        if not additions:  # One rank has them all. Adding -0 changes no bit.
            return [(tree.nodes[0].value, share.new_tensor(-0.0), share)]
        return [*additions[:-1], (*additions[-1][:2], share)]


def _part_like(bucket: Tensor, whole: Tensor) -> Tensor:
    return whole[bucket.storage_offset() :][: len(bucket)]


def _together(transfers: list[Transfer]) -> Transfer:
    return Transfer(
        lambda: all(one.is_done() for one in transfers), lambda: [one.wait() for one in transfers]
    )


def _block_norms(values: Tensor) -> Tensor:
    blocks = values.view(-1, BLOCK)
    if values.is_cpu:
        return torch.linalg.vector_norm(blocks, dim=1)
    blocks = blocks.square()  # A GPU's own reduction picks its order by the number of blocks.
    while blocks.shape[1] > 1:
        blocks = torch.add(*blocks.chunk(2, 1))
    return blocks[:, 0].sqrt()

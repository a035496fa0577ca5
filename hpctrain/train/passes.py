"""A pass over all rows, in which each rank takes its stretches."""

from collections.abc import Callable
from typing import TypeVar

from hpctrain.distributed.group import Group
from hpctrain.distributed.ordered_sum import Tree
from hpctrain.loaders.loader import Loader

T = TypeVar("T")
Result = TypeVar("Result")


def over_all_rows(
    loader: Loader,
    group: Group,
    of_stretch: Callable[[int, Loader], T],
    merged: Callable[[T, T], T],
    finished: Callable[[T], Result],
) -> Result:
    """`of_stretch` gets each one's number and loader, and rank 0 calls `finished`. Collective."""
    count = loader.batching.slices or loader.batching.working
    mine, whole = Tree(count, merged), Tree(count, merged)

    def take_mine() -> None:
        for number, stretch in loader.stretches().items():
            mine.add_leaf(number, of_stretch(number, stretch))

    def finish() -> Result:
        whole.add(node for nodes in gathered or () for node in nodes)
        return finished(whole.nodes[0].value)

    group.run_on_all(take_mine)
    gathered = group.gather(mine.nodes)
    return group.run_on_root(finish)

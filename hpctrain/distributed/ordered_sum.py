"""Sums whose bits do not depend on which rank holds which of their parts."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Node(NamedTuple, Generic[T]):
    """The sum of the leaves from `start` to before `stop`."""

    start: int
    stop: int
    value: T


class Tree(Generic[T]):
    """Merges neighbours in the order of a binary tree over all leaves, and never in another.

    A range of leaves thus becomes at most 2 log2(leaves) nodes, and all of them become one.

    Attributes:
        nodes: The nodes that still lack their sibling, from left to right.
    """

    def __init__(self, leaves: int, merged: Callable[[T, T], T]) -> None:
        self._leaves, self._merged = leaves, merged
        self.nodes: list[Node[T]] = []

    def add_leaf(self, leaf: int, value: T) -> None:
        self.add([Node(leaf, leaf + 1, value)])

    def add(self, nodes: Iterable[Node[T]]) -> None:
        """Add nodes, of which each starts where the one before has stopped."""
        for node in nodes:
            while self.nodes and self._are_siblings(self.nodes[-1], node):
                left = self.nodes.pop()
                node = Node(left.start, node.stop, self._merged(left.value, node.value))
            self.nodes.append(node)

    def _are_siblings(self, left: Node[T], right: Node[T]) -> bool:
        width = left.stop - left.start
        return left.start % (2 * width) == 0 and right.stop == min(left.stop + width, self._leaves)


def cover(span: range, leaves: int) -> list[Node[None]]:
    """Return the nodes that a range of leaves merges into."""
    tree = Tree[None](leaves, lambda *_: None)
    for leaf in span:
        tree.add_leaf(leaf, None)
    return tree.nodes


def most_nodes(span: range, leaves: int) -> int:
    """Return how many nodes a tree holds at most, while a range of leaves is added to it."""
    tree, most = Tree[None](leaves, lambda *_: None), 0
    for leaf in span:
        tree.add_leaf(leaf, None)
        most = max(most, len(tree.nodes))
    return most


def exact_parts(numbers: Sequence[float]) -> list[float]:
    """Return a few numbers that have exactly the same sum as `numbers`."""
    parts: list[float] = []
    while rest := rounded_sum([*numbers, *(-part for part in parts)]):
        parts.append(rest)
        if not math.isfinite(rest):
            break
    return parts


def rounded_sum(numbers: Iterable[float]) -> float:
    """Return the exact sum rounded once, which is the same in any order."""
    try:
        return math.fsum(numbers)
    except (OverflowError, ValueError):  # such as infinities of both signs
        return math.nan

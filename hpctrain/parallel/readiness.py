"""Learns from one backward pass when each bucket of gradients is complete in the next."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

_STEPS_REMEMBERED = 32


class Readiness:
    """Counts how often autograd adds to each bucket, which may be any number of times.

    The result is a guess. A caller must handle gradients that change after they seemed complete.

    Args:
        buckets_of: For each parameter, the buckets that hold a part of it.
        on_gradient: A method to call after each gradient, as long as its object lives.

    Attributes:
        is_counting: Whether a backward pass counts at all.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        buckets_of: Sequence[range],
        buckets: int,
        on_gradient: Callable[[], None],
    ) -> None:
        self.is_counting = False
        self._parameters, self._buckets_of = parameters, buckets_of
        self._on_gradient = weakref.WeakMethod(on_gradient)
        self._counts, self._most = [0] * buckets, [0] * buckets
        self._recent: deque[list[int]] = deque(maxlen=_STEPS_REMEMBERED)
        self._latest: dict[int, None] = {}  # the buckets, by their last gradient
        self._nodes: list[object] = [None] * len(parameters)
        self.attach()

    def attach(self) -> None:
        """Hook the nodes that add to `.grad`, which users' own hooks and copies never meet."""
        for number, parameter in enumerate(self._parameters):
            node = get_gradient_edge(parameter).node if parameter.requires_grad else None
            if node is not None and node is not self._nodes[number]:
                self._nodes[number] = node  # it lives only as long as something holds it
                node.register_hook(partial(_count, weakref.ref(self), number))

    def is_complete(self, bucket: int) -> bool:
        return self._counts[bucket] >= (self._most[bucket] if any(self._most) else math.inf)

    def order(self) -> list[int] | None:
        """Return the order in which the buckets have become complete, or None if none has."""
        unused = [bucket for bucket in range(len(self._counts)) if bucket not in self._latest]
        return [*self._latest, *unused] if self._latest else None

    def end_step(self) -> None:
        if any(self._counts):
            self._recent.append(self._counts)
            self._most = list(map(max, zip(*self._recent, strict=True)))
        self._counts, self._latest = [0] * len(self._counts), {}

    def count(self, parameter: int) -> None:
        if not self.is_counting:
            return
        for bucket in reversed(self._buckets_of[parameter]):
            self._counts[bucket] += 1
            self._latest[bucket] = self._latest.pop(bucket, None)
        if on_gradient := self._on_gradient():
            on_gradient()


def _count(reference: "weakref.ref[Readiness]", parameter: int, *_: object) -> None:
    if readiness := reference():
        readiness.count(parameter)

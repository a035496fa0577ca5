"""Copies to a GPU that run while it computes."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
CopyTensor = Callable[[Tensor], Tensor]


class CopyAhead(Iterator[T]):
    """Gives the host's `items` on the GPU, in order, and ready for the current stream.

    The copies have a stream of their own, and the host waits for none of them. `move` rebuilds an
    item, with each tensor passed through the function that it is given.
    """

    def __init__(
        self, items: Iterator[T], move: Callable[[T, CopyTensor], T], device: torch.device
    ) -> None:
        self._items, self._move, self._device = items, move, device
        self._module, self._copying = torch.get_device_module(device), _copying_stream(device)
        self._ahead: list[T] = []
        self._ending: BaseException | None = None

    def prepare(self) -> None:
        """Read the next item, and start its copies. An error waits until that item is asked for."""
        if self._ahead or self._ending:
            return
        try:
            self._ahead.append(self._move(next(self._items), self._copy))
        except (Exception, SystemExit) as ending:
            self._ending = ending

    def __next__(self) -> T:
        self.prepare()
        if ending := self._ending:
            self._ending = None
            raise ending
        self._module.current_stream(self._device).wait_stream(self._copying)
        return self._ahead.pop()

    def _copy(self, tensor: Tensor) -> Tensor:
        if not (type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(self._device)
        # `pin_memory` would keep the strides, and fail for an expanded tensor.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with self._module.stream(self._copying):
            copied = pinned.to(self._device, non_blocking=True)
        copied.record_stream(self._module.current_stream(self._device))
        return copied


@cache
def _copying_stream(device: torch.device) -> Any:
    """Return the same stream for every pass, since torch keeps freed memory for each stream."""
    return torch.get_device_module(device).Stream(device)

"""Copies to a GPU that run while it computes."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
CopyTensor = Callable[[Tensor], Tensor]


def copy_ahead(
    items: Iterator[T], move: Callable[[T, CopyTensor], T], device: torch.device
) -> Iterator[T]:
    """Yield the host's `items` on the GPU, in order, and ready for the current stream."""
    module = torch.get_device_module(device)
    copying, computing = module.Stream(device), module.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        can_pin = tensor.is_cpu and tensor.layout == torch.strided
        with module.stream(copying):
            copied = (tensor.pin_memory() if can_pin else tensor).to(device, non_blocking=True)
        if can_pin:
            copied.record_stream(computing)
        return copied

    ready = None
    for item in items:
        computing.wait_stream(copying)
        upcoming = move(item, copy)
        if ready is not None:
            yield ready
        ready = upcoming
    if ready is not None:
        computing.wait_stream(copying)
        yield ready

"""Brings many tensors from a GPU to the host for the price of one wait."""

from functools import cache

import torch
from torch import Tensor

from hpctrain.loaders.nested import map_nested, tensors_in
from hpctrain.models.scaled import Value


def to_host(value: Value) -> Value:
    """Return the value with all its tensors on the host."""
    devices = {tensor.device for tensor in tensors_in(value) if not tensor.is_cpu}
    if not devices:
        return value
    copied = to_host_later(value)
    for device in devices:
        wait_for(device)
    return copied


def to_host_later(value: Value) -> Value:
    """Queue the copies of `to_host`. They hold their values only after the next wait."""
    return map_nested(cache(_queue_copy), value)  # A tensor may occur several times.


def wait_for(device: torch.device) -> None:
    """Wait until the work that this thread has queued on the device is done."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def _queue_copy(tensor: Tensor) -> Tensor:
    if tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.cpu()
    return tensor.detach().contiguous().to("cpu", non_blocking=True)

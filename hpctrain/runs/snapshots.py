"""Copies of a job's state, which can be written while training changes the original."""

from collections.abc import Hashable

import torch
from torch import Tensor

from hpctrain.cluster.memory import available_memory
from hpctrain.runs.saving import storable

_SHARE_OF_FREE_MEMORY = 0.25  # the node's other ranks count on the rest


class Snapshots:
    """One at a time. Each takes over the memory of the last, since fresh pages cost the most."""

    def __init__(self) -> None:
        self._copies: list[Tensor] = []

    def take(self, state: object) -> object | None:
        """The state in storable form and on the host, or None if memory is short."""
        tensors: dict[Hashable, Tensor] = {}  # tied weights are copied once, and stay tied
        storable(state, lambda tensor: tensors.setdefault(_identity(tensor), tensor))
        spare = dict(enumerate(self._copies))
        needed = sum(map(_bytes, tensors.values())) - sum(map(_bytes, self._copies))
        if needed > 0 and needed > _SHARE_OF_FREE_MEMORY * available_memory():
            self._copies = []
            return None
        self._copies = [_copied(t, spare.pop(n, None)) for n, t in enumerate(tensors.values())]
        copies = dict(zip(tensors, self._copies, strict=True))
        return storable(state, lambda tensor: copies[_identity(tensor)])


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _identity(tensor: Tensor) -> Hashable:
    if not _is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.layout


def _bytes(tensor: Tensor) -> int:
    return tensor.nbytes if _is_plain(tensor) else 0


def _copied(tensor: Tensor, spare: Tensor | None) -> Tensor:
    tensor = tensor.detach()
    if spare is not None and _is_plain(tensor) and _form(spare) == _form(tensor):
        return spare.copy_(tensor)
    return tensor.to("cpu", copy=True)

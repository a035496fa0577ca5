"""Makes every rank's tensors equal to rank 0's, and tells whether they are."""

import hashlib
from collections.abc import Mapping
from itertools import zip_longest
from typing import TypeVar

import deflate
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import local_part, map_tensors
from hpctrain.distributed.group import Group

T = TypeVar("T")

# Larger tensors travel on their own and in pieces, so that no rank needs room for a second copy.
_SMALL_BYTES, _PIECE_BYTES = 1 << 16, 1 << 22


def require_same_layout(group: Group, tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors that differ from rank 0's in name, shape, type or being frozen."""
    mine = [
        f"{name} of shape {list(t.shape)} and {t.dtype}{'' if t.requires_grad else ', frozen'}"
        for name, t in tensors.items()
    ]
    first = group.bcast(mine)

    def compare() -> None:
        for ours, theirs in zip_longest(mine, first, fillvalue="nothing"):
            if ours != theirs:
                raise InputError(
                    f"The models differ between ranks: rank {group.rank} has {ours} where rank 0 "
                    f"has {theirs}. Build the same model on every rank."
                )

    group.run_on_all(compare)


def broadcast(group: Group, state: T | None) -> T:
    """Return rank 0's nested tensors and plain values. The other ranks get them on the CPU."""
    large: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.nbytes <= _SMALL_BYTES:
            return tensor.detach().cpu().clone()  # a view would drag its whole storage along
        large.append(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def allocate(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            large.append(tensor := torch.empty(tensor.shape, dtype=tensor.dtype))
        return tensor

    if group.size == 1:
        return group.bcast(state)
    outlined = group.bcast(None if group.rank else map_tensors(outline, state))
    received = map_tensors(allocate, outlined) if group.rank else outlined
    for tensor in large:
        for piece in byte_view(tensor).split(_PIECE_BYTES):
            content = group.bcast(None if group.rank else piece.numpy())
            if group.rank:
                piece.numpy()[:] = content
    return received if state is None or group.rank else state


def broadcast_parameters(group: Group, parameters: Mapping[str, Tensor]) -> None:
    """Copy rank 0's values into parameters that have the same layout on all ranks."""
    if group.size == 1:
        return
    small = [tensor for tensor in parameters.values() if tensor.nbytes <= _SMALL_BYTES]
    large = [[tensor] for tensor in parameters.values() if tensor.nbytes > _SMALL_BYTES]
    for tensors in (small, *large):
        for ours, theirs in zip(tensors, broadcast(group, tensors), strict=True):
            if ours is not theirs:
                ours.detach().copy_(theirs)


def digest(tensor: Tensor) -> int:
    """Return a checksum of the values' bits, which costs about as much as reading them."""
    if tensor.layout != torch.strided:
        tensor = tensor.detach().to_sparse().coalesce().values()
    return deflate.crc32(byte_view(tensor).numpy().data)


def digest_of_all(state: Mapping[str, object]) -> str:
    """Return a short hash by which people can compare two models' weights.

    Names do not count, since compiling changes them.
    """
    found = hashlib.sha256()
    for values in state.values():
        if isinstance(values, Tensor):
            found.update(byte_view(values.to_dense()).numpy().data)
    return found.hexdigest()[:16]


def byte_view(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes: a view if it is contiguous and on the CPU, and otherwise a copy.

    Of a sharded tensor, these are the bytes of this rank's share.
    """
    flat = local_part(tensor).detach().cpu().resolve_conj().contiguous().view(-1)
    if len(flat) < 2:  # whose stride may be anything
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8)

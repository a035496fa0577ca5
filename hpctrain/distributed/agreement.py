"""Makes every rank's tensors equal to rank 0's."""

from collections.abc import Mapping
from itertools import zip_longest

import torch
from torch import Tensor

from hpctrain.distributed.group import Group
from hpctrain.errors import InputError


def require_same_layout(group: Group, tensors: Mapping[str, Tensor]) -> None:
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


def broadcast_tensors(group: Group, tensors: Mapping[str, Tensor]) -> None:
    if group.size == 1 or not tensors:
        return
    # As bytes, which carry any dtype.
    payload = [_bytes_of(t).numpy() for t in tensors.values()] if group.rank == 0 else None
    payload = group.bcast(payload)
    if group.rank:
        for tensor, content in zip(tensors.values(), payload, strict=True):
            if tensor.numel():
                tensor.detach().copy_(torch.from_numpy(content).view(tensor.dtype).view_as(tensor))


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8) if len(flat) else torch.empty(0)

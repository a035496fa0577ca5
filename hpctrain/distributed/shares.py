"""Tensors that are divided among ranks or files, and that no rank needs to hold whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.torch_compat import is_sharded, local_part, map_tensors
from hpctrain.distributed.broadcast import broadcast
from hpctrain.distributed.group import Group

Keys = tuple[object, ...]
Piece = tuple[int, Tensor]  # consecutive values in memory order, after the number of the first

_SENT_LATER_BYTES = 1 << 16


class InPieces(ABC):
    """A tensor that is known by its shape and type, and whose values come piece by piece.

    Attributes:
        stride: Its order in memory, if that is not the usual one.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None
    ) -> None:
        self.shape, self.dtype, self.stride = torch.Size(shape), dtype, stride

    @abstractmethod
    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Yield at least the pieces that reach into this range of values."""

    def copy_into(self, flat: Tensor, start: int) -> None:
        stop, copied = start + len(flat), 0
        for first, values in self.pieces(start, stop):
            low, high = max(start, first), min(stop, first + len(values))
            if low < high:
                flat[low - start : high - start].copy_(values[low - first : high - first])
                copied += high - low
        assert copied == len(flat), "the pieces cover each value once"


class Share(InPieces):
    """The pieces of a tensor that this rank holds. A deep copy of it lies on the host."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        own: Sequence[Piece],
        stride: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype, stride)
        self.own = own

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        return iter(self.own)

    def __deepcopy__(self, _: object) -> "Share":
        own = [(start, values.to("cpu", copy=True)) for start, values in self.own]
        return Share(self.shape, self.dtype, own, self.stride)


class _OnRoot(InPieces):
    """A tensor of rank 0's, which is sent when all ranks ask for its pieces."""

    def __init__(self, group: Group, outline: Tensor, values: Tensor | None) -> None:
        super().__init__(outline.shape, outline.dtype)
        self._group, self._values = group, values

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        yield 0, broadcast(self._group, self._values).reshape(-1)


def broadcast_lazily(group: Group, state: Any) -> Any:
    """Do as `broadcast`, but send each large tensor only when it is used. Collective.

    All ranks must then use the same tensors in the same order, through `fill` or `whole`.
    """
    large: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.nbytes <= _SENT_LATER_BYTES:
            return tensor.clone()  # and so no longer maps a file
        large.append(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def promise(tensor: Tensor) -> Any:
        return _OnRoot(group, tensor, next(sources, None)) if tensor.is_meta else tensor

    outlined = group.bcast(None if group.rank else map_tensors(outline, state))
    sources = iter(large)
    return map_tensors(promise, outlined)


def share_of(value: Any) -> Any:
    """Return a sharded tensor as a `Share` of the same memory, and anything else as it is."""
    if not is_sharded(value):
        return value
    return Share(
        value.shape, value.dtype, [(_start_of(value), local_part(value).detach().view(-1))]
    )


def with_shares(state: Any) -> Any:
    """Replace each sharded tensor in a nested state by its `Share`."""
    return map_tensors(share_of, state)


def whole(value: Any) -> Any:
    """Return a tensor in pieces as one on the host, and anything else as it is."""
    if not isinstance(value, InPieces):
        return value
    flat = torch.empty(value.shape.numel(), dtype=value.dtype)
    value.copy_into(flat, 0)
    return flat.as_strided(value.shape, value.stride) if value.stride else flat.view(value.shape)


def made_whole(state: dict[str, Any]) -> dict[str, Any]:
    """Make each tensor in pieces of a nested state whole."""
    return dict(replaced(state, lambda v: isinstance(v, InPieces), lambda _, v: whole(v)))


def fill(target: Tensor, source: Tensor | InPieces) -> Tensor:
    """Copy into `target` as much of `source` as this rank holds of it, and return it."""
    local, start = local_part(target).detach(), _start_of(target)
    if isinstance(source, InPieces) and not source.stride and local.is_contiguous():
        source.copy_into(local.view(-1), start)
    elif is_sharded(source) or not is_sharded(target):
        local.copy_(local_part(whole(source)))
    else:
        local.copy_(whole(source).reshape(-1)[start : start + local.numel()].view(local.shape))
    return target


def held_like(tensor: Tensor | None, source: Any) -> Any:
    """Return `source` divided among the ranks if it has the shape of a sharded `tensor`."""
    if tensor is None or not is_sharded(tensor) or getattr(source, "shape", None) != tensor.shape:
        return whole(source)
    return fill(torch.empty_like(tensor, dtype=source.dtype, requires_grad=False), source)


def gathered(group: Group, state: Any) -> Any:
    """Return a state with its sharded tensors whole on rank 0. Collective."""

    def gather(_: Keys, share: Share) -> Tensor | None:
        everyone = group.gather(deepcopy(share).own)
        return whole(Share(share.shape, share.dtype, [*chain(*everyone)])) if everyone else None

    return replaced(with_shares(state), lambda value: isinstance(value, Share), gather)


def replaced(
    value: Any,
    is_wanted: Callable[[Any], bool],
    change: Callable[[Keys, Any], Any],
    keys: Keys = (),
) -> Any:
    """Change the wanted values in nested dicts and lists. `change` also gets the keys to each."""
    if is_wanted(value):
        return change(keys, value)
    if isinstance(value, dict):
        items = {k: replaced(v, is_wanted, change, (*keys, k)) for k, v in value.items()}
        return value if all(items[key] is value[key] for key in items) else items
    if type(value) is list:
        return [replaced(v, is_wanted, change, (*keys, n)) for n, v in enumerate(value)]
    return value


def _start_of(tensor: Any) -> int:
    """Return the number of this rank's first value. Torch deals out rows as `torch.chunk` does."""
    if not is_sharded(tensor):
        return 0
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    first_row = min(rows, mesh.get_local_rank() * math.ceil(rows / mesh.size()))
    return int(first_row * math.prod(tensor.shape[1:]))

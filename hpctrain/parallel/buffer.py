"""The flat tensor that holds all gradients, and the numbers that are summed with them."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import copy_each

ALIGNMENT = 16  # values, which keeps every gradient on a cache line of its own
_PYTHON_NUMBERS = {bool, int, float}
_LONGEST_DOT = 1 << 30  # cuBLAS counts in 32 bits


class GradientBuffer:
    """A flat tensor with a place for each parameter's gradient, followed by the step's stats.

    Each gradient starts at a multiple of `alignment`. Their total length is padded to a multiple
    of `multiple`.

    Attributes:
        values: The gradients, with zeros between them.
        views: Each parameter's part of `values`, in the parameter's shape.
        spans: The positions of the views in `values`.
        tail: The stats, whether each parameter was used, and at the end `squares`.
        squares: The place for the sum of the squared values.
        whole: `values` and `tail`.
        used: Whether this rank has taken a gradient of each parameter.
    """

    def __init__(
        self, parameters: list[Tensor], stats: int, multiple: int = 1, alignment: int = ALIGNMENT
    ) -> None:
        self.parameters = parameters
        dtype = type_for(parameters)
        device = parameters[0].device if parameters else torch.device("cpu")
        sizes = list(map(real_size, parameters))
        *starts, end = accumulate((size + -size % alignment for size in sizes), initial=0)
        end += -end % multiple
        self.spans = [range(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.whole = torch.zeros(end + stats + len(parameters) + 1, dtype=dtype, device=device)
        self.values, self.tail, self.squares = self.whole[:end], self.whole[end:], self.whole[-1]
        self.views = [
            shaped_like(parameter, self.values[span.start : span.stop])
            for parameter, span in zip(parameters, self.spans, strict=True)
        ]
        pairs = zip(parameters, self.views, strict=True)
        self.views_fit = all((p.dtype, p.device) == (view.dtype, view.device) for p, view in pairs)
        self.used = [False] * len(parameters)
        self._stat_places = list(self.tail[:stats])
        self._host_tail = self.tail if self.tail.is_cpu else self.tail.cpu().pin_memory()
        self._tail_array = self._host_tail.numpy()  # numpy is several times faster to fill

    def take(self, numbers: Iterable[int], factor: float) -> None:
        """Copy in the `.grad` of these parameters, times `factor`."""
        views, gradients = [], []
        for number in numbers:
            gradient = self.parameters[number].grad if factor else None
            self.used[number] = gradient is not None
            if gradient is None:
                self.views[number].zero_()
            elif gradient.is_sparse:
                raise InputError(
                    "Sparse gradients cannot be exchanged. Make layers with sparse=False."
                )
            else:
                views.append(self.views[number])
                gradients.append(gradient)
        copy_each(views, gradients)
        if factor != 1:
            for view in views:
                view.mul_(factor)

    def write_tail(self, stats: Sequence[float | Tensor], used: Sequence[bool]) -> None:
        """Write the stats and the flags of used parameters, without waiting for the device."""
        on_host, on_device = [*stats, *used, 0.0], []
        for place, stat in enumerate(stats):
            # Ruling out Python's own numbers first is several times faster than asking torch.
            if type(stat) not in _PYTHON_NUMBERS and isinstance(stat, Tensor):
                on_host[place] = 0.0
                on_device.append((self._stat_places[place], stat))
        self._tail_array[:] = on_host
        if self._host_tail is not self.tail:
            self.tail.copy_(self._host_tail, non_blocking=True)
        for target, stat in on_device:
            target.copy_(stat)


def type_for(parameters: Sequence[Tensor]) -> torch.dtype:
    """Return the buffer's type, which is real and at least float32.

    No backend has bfloat16 or complex sums, and counts need float32's digits.
    """
    if not parameters:
        return torch.float64  # The buffer then holds only stats.
    return reduce(torch.promote_types, (p.dtype.to_real() for p in parameters), torch.float32)


def real_size(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def shaped_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Return a view of flat real values with the parameter's shape and memory layout."""
    if parameter.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    if parameter.is_contiguous():
        return values.view(parameter.shape)
    return values.as_strided(parameter.shape, torch.empty_like(parameter).stride())


def sum_squares(flat: Tensor, into: Tensor) -> None:
    """Write the sum of a flat tensor's squares into one without axes."""
    if len(flat) <= _LONGEST_DOT:
        torch.dot(flat, flat, out=into)
    else:
        into.copy_(torch.stack([piece.dot(piece) for piece in flat.split(_LONGEST_DOT)]).sum())

"""One element's network, from its symmetry functions to an atom's energy."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from hpctrain.atoms.hdnnp.description import Description
from hpctrain.atoms.hdnnp.statistics import ColumnStatistics

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "l": lambda x: x,
    "t": torch.tanh,
    "s": torch.sigmoid,
    "p": nn.functional.softplus,
    "r": torch.relu,
    "g": lambda x: torch.exp(-0.5 * x * x),
    "c": torch.cos,
    "S": lambda x: torch.sigmoid(-x),
    "e": lambda x: torch.exp(-x),
    "h": torch.square,
}
_SAME = 1e-12  # Functions that vary less, beside their size, are taken for constant.


def is_constant(extent: Tensor, highest: Tensor) -> Tensor:
    """Return for each function whether its range or deviation is too small to divide by."""
    return extent <= _SAME * (1 + highest)


class ElementNetwork(nn.Module):
    """The network that gives the energy of one element's atoms.

    Its buffers hold the statistics of each function in training, as n2p2's scaling.data does.
    """

    lowest: Tensor
    highest: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, description: Description, element: int) -> None:
        super().__init__()
        self.width = len(description.functions[element])
        self._scaling, self._activations = description.scaling, description.activations
        sizes = pairwise([self.width, *description.widths, 1])
        self.layers = nn.ModuleList(nn.Linear(*pair, dtype=torch.float64) for pair in sizes)
        for name, values in self.layers.named_parameters():
            (nn.init.xavier_uniform_ if name.endswith("weight") else nn.init.zeros_)(values)
        for name in ("lowest", "highest", "mean", "deviation"):
            self.register_buffer(name, torch.zeros(self.width, dtype=torch.float64))

    def adapt(self, spread: ColumnStatistics) -> None:
        for name, buffer in self.named_buffers():
            if spread.count:
                buffer.copy_(torch.from_numpy(getattr(spread, name)))

    def readapt(self, spread: ColumnStatistics) -> None:
        """Adapt, and let the first layer undo the change of the scaling."""
        origin, factor, low = self._affine()
        self.adapt(spread)
        new_origin, new_factor, _ = self._affine()
        weight, bias = self.layers[0].parameters()
        ratio = factor / new_factor
        bias.add_(weight @ ((new_origin - origin) * factor + low * (1 - ratio)))
        weight.mul_(ratio)

    @property
    def ends_linear(self) -> bool:
        return self._activations[-1] == "l"

    def multiply_output(self, factor: Tensor) -> None:
        assert self.ends_linear
        for values in self.layers[-1].parameters():
            values.mul_(factor)

    def forward(self, functions: Tensor) -> Tensor:
        origin, factor, low = self._affine()
        x = (functions - origin) * factor + low
        for layer, activation in zip(self.layers, self._activations, strict=True):
            x = _ACTIVATIONS[activation](layer(x))
        return x[:, 0]

    def is_outside(self, functions: Tensor) -> Tensor:
        """Return for each atom whether any of its functions is beyond the range of training."""
        slack = 1e3 * torch.finfo(functions.dtype).eps * (1 + self.highest)
        return ((functions < self.lowest - slack) | (functions > self.highest + slack)).any(1)

    def _affine(self) -> tuple[Tensor, Tensor, float]:
        """Return what is subtracted from the functions, their factor, and what is then added."""
        scaling = self._scaling
        origin = (self.mean if scaling.centres else self.lowest).clone()
        if not scaling.by:
            return origin * scaling.centres, torch.ones_like(origin), 0.0
        extent = self.highest - self.lowest if scaling.by == "range" else self.deviation
        extent = extent.where(~is_constant(extent, self.highest), 1.0)
        return origin, (scaling.high - scaling.low) / extent, scaling.low

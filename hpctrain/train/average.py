"""A moving average of the weights, which validation and the final model use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hpctrain.base.torch_compat import local_part, uncompiled_name
from hpctrain.distributed.shares import fill
from hpctrain.models.state import assign


class MovingAverage:
    """A moving average of the parameters. Buffers such as BatchNorm's are averages already."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._blend = model, get_ema_multi_avg_fn(decay)
        self._averages = {
            parameter: _precise(parameter).clone()
            for parameter in model.parameters()
            if parameter.is_floating_point() or parameter.is_complex()
        }

    def update(self) -> None:
        averages = list(map(local_part, self._averages.values()))
        self._blend(averages, [_precise(local_part(one)) for one in self._averages], None)

    def named(self) -> dict[str, Tensor]:
        """Return the averages by the parameters' present names, which pruning may have changed."""
        parameters = self._model.named_parameters()
        return {uncompiled_name(n): self._averages[p] for n, p in parameters if p in self._averages}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, average in self.named().items():
            fill(average, saved[name])

    def put_in(self) -> None:
        """Replace the model's weights by their averages."""
        for parameter, average in self._averages.items():
            assign(parameter, average)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Give the model the averaged weights inside the block, and its own again afterwards."""
        trained = {parameter: parameter.detach().clone() for parameter in self._averages}
        self.put_in()
        try:
            yield
        finally:
            for parameter, values in trained.items():
                assign(parameter, values)


def _precise(parameter: Tensor) -> Tensor:
    """Return the values in float32 or more. Half precision would round small steps away."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))

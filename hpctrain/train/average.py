"""A moving average of the weights, which validation and the final model use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hpctrain.base.torch_compat import uncompiled_name
from hpctrain.models.state import assign


class MovingAverage:
    """Of the parameters. Buffers, such as running statistics, are averages already."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._blend = model, get_ema_multi_avg_fn(decay)
        self._averages = {
            parameter: _precise(parameter).clone()
            for parameter in model.parameters()
            if parameter.is_floating_point() or parameter.is_complex()
        }

    def update(self) -> None:
        self._blend(list(self._averages.values()), list(map(_precise, self._averages)), None)

    def named(self) -> dict[str, Tensor]:
        """By the names that the parameters have now, which pruning changes."""
        parameters = self._model.named_parameters()
        return {uncompiled_name(n): self._averages[p] for n, p in parameters if p in self._averages}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, average in self.named().items():
            average.copy_(saved[name])

    def put_in(self) -> None:
        for parameter, average in self._averages.items():
            assign(parameter, average)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the model has the average for its weights."""
        trained = {parameter: parameter.detach().clone() for parameter in self._averages}
        self.put_in()
        try:
            yield
        finally:
            for parameter, values in trained.items():
                assign(parameter, values)


def _precise(parameter: Tensor) -> Tensor:
    """In half precision, a step of a thousandth of the gap would be rounded away."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))

"""Notices a gradient that is too small for Adam and its like to follow."""

import math
from collections.abc import Sequence

from torch.optim import Optimizer

from hpctrain.base.log import logger
from hpctrain.optim.builtin import parameters_of
from hpctrain.optim.soap import Soap


def warn_if_faint(optimizers: Sequence[Optimizer], gradient_norm: float) -> None:
    """These optimizers divide by the gradient's size plus `eps`, so below `eps` they stall."""
    count = sum(p.numel() for one in optimizers for p in parameters_of(one) if p.requires_grad)
    size = gradient_norm / math.sqrt(count or 1)
    for optimizer in optimizers:
        eps = None if isinstance(optimizer, Soap) else optimizer.param_groups[0].get("eps")
        if isinstance(eps, float) and 0 < size < min(eps, 1e-8):
            logger.warning(
                f"The gradient's values are about {size:.0e}, below the optimizer's eps of "
                f"{eps:g}, so the model will hardly learn. Divide the errors in your loss by their "
                "usual size, lower eps, or use soap."
            )
            return

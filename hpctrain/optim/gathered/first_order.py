"""SGD and Adam on the weighted mean of the gathered gradients, with torch's keys and defaults."""

import numpy as np

from hpctrain.optim.gathered.base import GatheredOptimizer
from hpctrain.optim.gathered.registry import ADAM, SGD, check_nesterov, register_optimizer
from hpctrain.optim.gathered.rows import weighted_mean


@register_optimizer("gathered_sgd")
class GatheredSGD(GatheredOptimizer):
    """Takes the steps of `torch.optim.SGD`."""

    lr: float
    _checked_keys = SGD

    def initialize_defaults(self) -> None:
        self.lr, self.weight_decay = 0.001, 0.0
        self.momentum, self.dampening, self.nesterov = 0.0, 0.0, False

    def validate(self) -> None:
        check_nesterov(self.nesterov, self.momentum, self.dampening)

    def update(
        self, parameters: np.ndarray, gradients: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> None:
        direction = weighted_mean(gradients, weights) + self.weight_decay * parameters
        if self.momentum:
            velocity = direction
            if "velocity" in self.state:
                velocity = self.momentum * self.state["velocity"] + (1 - self.dampening) * direction
            self.state["velocity"] = velocity
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        parameters -= self.lr * direction


@register_optimizer("gathered_adam")
class GatheredAdam(GatheredOptimizer):
    """Takes the steps of `torch.optim.Adam`."""

    lr: float
    _checked_keys = ADAM

    def initialize_defaults(self) -> None:
        self.lr, self.weight_decay = 0.001, 0.0
        self.beta1, self.beta2, self.eps, self.amsgrad = 0.9, 0.999, 1e-8, False

    def update(
        self, parameters: np.ndarray, gradients: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> None:
        gradient = weighted_mean(gradients, weights) + self.weight_decay * parameters
        steps = self.state.get("steps", 0) + 1
        mean = self.beta1 * self.state.get("mean", 0) + (1 - self.beta1) * gradient
        square = self.beta2 * self.state.get("square", 0) + (1 - self.beta2) * gradient**2
        self.state.update(steps=steps, mean=mean, square=square)
        if self.amsgrad:
            square = self.state["peak"] = np.maximum(self.state.get("peak", 0), square)
        spread = np.sqrt(square / (1 - self.beta2**steps)) + self.eps
        parameters -= self.lr / (1 - self.beta1**steps) * mean / spread

"""What the optimizers in the trainer must give, from plain PyTorch and numpy."""

import numpy as np
import torch
from torch.nn import functional
from torch.optim import SGD, Adam

from tests.training import flat, in_order, plain_loop, regression, small_net

X, Y = regression(23)
W = np.random.default_rng(1).integers(0, 4, Y.shape) / 2
SIZE, EPOCHS = 7, 3  # The last batch has fewer rows than there are ranks.
BATCHES = in_order((X, Y), SIZE, EPOCHS)


class PlainFilter:
    """The state of a fading Kalman filter over a module's parameters."""

    def __init__(self, module, variance=10, memory=0.96):
        self.module, self.memory = module, memory
        self.p = variance * np.eye(len(flat(module)))

    def jacobian(self, output):
        parameters = list(self.module.parameters())
        rows = [torch.autograd.grad(one, parameters, retain_graph=True) for one in output]
        return np.stack([flat(dict(enumerate(row))) for row in rows])

    def update(self, h, uncertainty, errors, weights):
        gain = self.p @ h.T @ np.linalg.inv(uncertainty + np.diag(self.memory / weights))
        self.p = (self.p - gain @ h @ self.p) / self.memory
        self.memory = 0.9995 * self.memory + 0.0005
        moved = torch.from_numpy(flat(self.module) + gain @ errors)
        torch.nn.utils.vector_to_parameters(moved, self.module.parameters())


def plain_filtering(model, filters, other=None, weights=None):
    """The decoupled extended Kalman filter as a textbook writes it, beside a torch optimizer."""
    weights = np.ones_like(Y) if weights is None else weights
    for x, y, w in in_order((X, Y, weights), SIZE, EPOCHS):
        output = model(torch.tensor(x))
        pairs = [(one, one.jacobian(output[w > 0])) for one in filters]
        if other:
            other.zero_grad()
            functional.mse_loss(output, torch.tensor(y)).backward()
            other.step()
        uncertainty = sum(h @ one.p @ h.T for one, h in pairs)
        for one, h in pairs:
            one.update(h, uncertainty, (y - output.detach().numpy())[w > 0], w[w > 0])
    return flat(model)


def plain_halves(first_loss=functional.mse_loss, second_loss=functional.mse_loss):
    model = small_net()
    halves = [
        (SGD(model[0].parameters(), 0.1), first_loss),
        (Adam(model[3].parameters(), 0.01), second_loss),
    ]
    for x, y in BATCHES:
        model.zero_grad()
        for optimizer, loss in halves:
            own = optimizer.param_groups[0]["params"]
            loss(model(torch.tensor(x)), torch.tensor(y)).backward(inputs=own)
        for optimizer, _ in halves:
            optimizer.step()
    return flat(model)


def plain_signs():
    model = small_net()
    for x, y in BATCHES:
        model.zero_grad()
        functional.mse_loss(model(torch.tensor(x)), torch.tensor(y)).backward()
        for parameter in model.parameters():
            parameter.data -= 0.02 * parameter.grad.sign()
    return flat(model)


def plain_with_everything(kind, **keys):
    model = small_net()
    optimizer = kind(model.parameters(), **keys)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.05 * 0.5**epoch
        plain_loop(model, optimizer, in_order((X, Y, W), SIZE), clip=0.3)
    return flat(model)

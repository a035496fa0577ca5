"""A field such as a mask of valid readings may be both an input and the weights."""

import numpy as np
import pytest
import torch

from hpctrain import Compare, DistributedTrainer
from tests.support import write_h5
from tests.training import assert_close

U, TRUST = np.random.default_rng(0).uniform(1, 2, size=(2, 12, 3))


class Damped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, u, trust):
        return self.gain * (u / trust).mean(1, keepdim=True)


def objective(model, batch):
    return Compare(model(batch["u"], batch["trust"]), batch["u (next)"], batch["trust (next)"])


@pytest.mark.parametrize("changes", [{}, {"rollout": 3}, {"objective": objective}])
def test_the_model_gets_the_first_steps_and_the_loss_the_later_ones(changes, tmp_path):
    leads, errors, weights = changes.get("rollout", 1), [], []
    for start in range(len(U) - 1 - leads):
        frames = list(U[start : start + 2])
        for now in range(start + 2, start + 2 + leads):
            frames.append(np.mean(frames[-2:] / TRUST[now - 2 : now], 0))
            errors.append((frames[-1] - U[now]) ** 2)
            weights.append(TRUST[now])

    write_h5(file := tmp_path / "run.h5", u=U, trust=TRUST)
    settings = {"inputs": ["u", "trust"], "targets": "u", "weights": "trust", "window": [2, 1]}
    trainer = DistributedTrainer(Damped(), **settings, **changes, epochs=1, print_loss=False)
    expected = np.average(errors, weights=weights)
    assert_close(trainer.evaluate(file)["loss"], expected)
    assert_close(trainer.fit(file)["train_loss"][0], expected)  # of one batch, before its update

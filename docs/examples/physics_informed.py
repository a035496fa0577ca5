"""Finds a rod's diffusivity from a few noisy temperatures, with a physics-informed net.

python physics_informed.py
mpirun -n 4 python physics_informed.py
"""

import math

import torch
from torch import Tensor, nn

from hpctrain import Compare, DistributedTrainer

DIFFUSIVITY = 0.1


class Temperature(nn.Sequential):
    """Maps points (x, t) to u, and holds the unknown of the equation u_t = k u_xx."""

    def __init__(self) -> None:
        super().__init__(
            nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
        )
        self.log_diffusivity = nn.Parameter(torch.tensor(math.log(0.3)))


def slopes(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def objective(model: Temperature, batch: dict[str, Tensor]) -> dict[str, Compare | Tensor]:
    points = batch["points"].requires_grad_()
    u = model(points)
    u_x, u_t = slopes(u, points).unbind(1)
    u_xx = slopes(u_x, points)[:, 0]
    is_at_an_end = (points[:, 0] == 0) | (points[:, 0] == 1)
    return {
        "data": Compare(u, batch["u"]),  # Most points have no measurement, and so are left out.
        "residual": (u_t - model.log_diffusivity.exp() * u_xx).square(),
        "boundary": u[is_at_an_end].square(),  # A rank may have none of these, or many.
    }


def solution(points: Tensor) -> Tensor:
    x, t = points.split(1, dim=1)
    return torch.sin(math.pi * x) * torch.exp(-(math.pi**2) * DIFFUSIVITY * t)


def samples(count: int, seed: int) -> dict[str, Tensor]:
    """A tenth of the points lie at the rod's ends, and another tenth have a measurement."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(count, 2, generator=generator)
    points[::10, 0] = points[::10, 0].round()
    u = torch.full((count, 1), math.nan)
    u[1::10] = solution(points[1::10]) + 0.01 * torch.randn(count // 10, 1, generator=generator)
    return {"points": points, "u": u}


def main() -> None:
    trainer = DistributedTrainer(
        Temperature,
        objective=objective,
        loss_weights={"data": 10, "boundary": 2},
        inputs="points",
        targets="u",
        nan_as_missing=True,
        batch_size=100,
        lr=0.02,
        schedule="cosine cooldown=all",
        epochs=300,
        print_epoch_loss=50,
    )
    trainer.fit(samples(1000, seed=0), valid=samples(500, seed=1))

    points = samples(500, seed=2)["points"]
    errors = torch.from_numpy(trainer.predict(points)) - solution(points)
    if trainer.rank == 0:
        print(f"Temperature R2: {1 - errors.square().mean() / solution(points).var():.4f}")
        print(f"Diffusivity: {trainer.model.log_diffusivity.exp():.4f}, truly {DIFFUSIVITY}")


if __name__ == "__main__":
    main()

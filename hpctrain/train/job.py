"""Everything that the loop works with, and the state of it that a checkpoint holds."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import ScaledModel
from hpctrain.optim.schedule import Schedule
from hpctrain.tasks.losses import Loss
from hpctrain.train.best import InMemory
from hpctrain.train.evaluation import Forward
from hpctrain.train.policies import InterruptPolicy
from hpctrain.train.progress import Progress, Record, StopPolicy
from hpctrain.train.step import LossScale, Stepper


class Observer:
    """Sees finished, global numbers on rank 0 alone, and so must call no collective."""

    watches_steps = False

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        pass

    def epoch(self, record: Record) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass
class Job:
    """One rank's part of a run.

    Attributes:
        seed: For the model's random draws. None if it makes none.
        best: Where the best weights go, if they are wanted.
        save: Writes a checkpoint. Collective.
    """

    group: Group
    forward: Forward
    loss: Loss
    train: Loader
    valid: Loader | None
    stepper: Stepper
    schedule: Schedule
    stopping: StopPolicy
    seed: int | None
    max_n: int | None
    skips_nonfinite: bool
    best: InMemory | None
    interrupts: InterruptPolicy = field(default_factory=InterruptPolicy)
    save_every_steps: int | None = None
    save: Callable[[], Any] = lambda: None
    observers: list[Observer] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)

    @property
    def network(self) -> ScaledModel:
        return self.forward.network

    def state_dict(self) -> dict[str, Any]:
        """All but the network's weights and scaling, which are saved as in a model file."""
        return {
            "progress": json.dumps(vars(self.progress)),  # loads far faster than pickled numbers
            "trainable": [parameter.requires_grad for parameter in self.network.parameters()],
            "optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers],
            "schedule": self.schedule.state_dict(),
            "loss_scale": asdict(self.stepper.scale),
            "best": self.best.weights() if self.best else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.progress = Progress(**json.loads(saved["progress"]))
        for parameter, flag in zip(self.network.parameters(), saved["trainable"], strict=True):
            parameter.requires_grad_(flag)
        for optimizer, state in zip(self.stepper.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.schedule.load_state_dict(saved["schedule"])
        self.stepper.scale = LossScale(**saved["loss_scale"])
        if self.best and saved["best"] and self.group.rank == 0:
            self.best.keep(saved["best"])

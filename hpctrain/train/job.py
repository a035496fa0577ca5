"""Everything that the loop works with, and the state of it that a checkpoint holds."""

from dataclasses import asdict, dataclass, field

from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.optim.schedule import Schedule
from hpctrain.tasks.task import Task
from hpctrain.train.best import InMemory
from hpctrain.train.policies import InterruptPolicy, StopPolicy
from hpctrain.train.progress import Progress, Record
from hpctrain.train.step import Stepper


class Observer:
    """Sees finished, global numbers on rank 0 alone, and so must call no collective."""

    watches_steps = False

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        pass

    def epoch(self, record: Record) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Job:
    """One rank's part of a run.

    Attributes:
        optimizer_names: For the header.
        seed: For the model's random draws. None if it makes none.
        best: Where the best weights go, if they are wanted.
    """

    group: Group
    task: Task
    train: Loader
    valid: Loader | None
    stepper: Stepper
    optimizer_names: list[str]
    schedule: Schedule
    stopping: StopPolicy
    interrupts: InterruptPolicy
    seed: int | None
    max_n: int | None
    skips_nonfinite: bool
    best: InMemory | None
    progress: Progress = field(default_factory=Progress)

    @property
    def scaled(self) -> ScaledModel:
        return self.task.forward.scaled

    def state_dict(self) -> State:
        """All but the model's weights and scaling, which are saved as in a model file."""
        return {
            "progress": self.progress.state_dict(),
            "trainable": [parameter.requires_grad for parameter in self.scaled.parameters()],
            "optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers],
            "schedule": self.schedule.state_dict(),
            "loss_scale": asdict(self.stepper.scale),
            "best": self.best.weights() if self.best else None,
        }

    def load_state_dict(self, saved: State) -> None:
        self.progress.load_state_dict(saved["progress"])
        for parameter, flag in zip(self.scaled.parameters(), saved["trainable"], strict=True):
            parameter.requires_grad_(flag)
        for optimizer, state in zip(self.stepper.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.schedule.load_state_dict(saved["schedule"])
        vars(self.stepper.scale).update(saved["loss_scale"])
        if self.best and saved["best"] and self.group.rank == 0:
            self.best.keep(saved["best"])

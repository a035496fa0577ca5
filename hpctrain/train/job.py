"""Everything that the loop works with, and the state of it that a checkpoint holds."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import NamedTuple

from hpctrain.base.torch_compat import uncompiled, uncompiled_name
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import load_weights, weights_of
from hpctrain.optim.schedule import Schedule
from hpctrain.parallel.callback_values import Knobs
from hpctrain.parallel.replicas import Replicas
from hpctrain.tasks.tally import Metrics
from hpctrain.tasks.task import Task
from hpctrain.train.average import MovingAverage
from hpctrain.train.best import InMemory
from hpctrain.train.policies import InterruptPolicy, Monitor, StopPolicy
from hpctrain.train.probe import Probe, Reading
from hpctrain.train.progress import Progress, Record
from hpctrain.train.step import Stepper

CRITERION = ".loss"  # No name in a module starts with a dot.


class Observer:
    """Sees finished, global numbers on rank 0 alone, and so must call no collective."""

    watches_steps = False

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        pass

    def epoch(self, record: Record) -> None:
        pass

    def close(self) -> None:
        pass


class CallbackTimes(NamedTuple):
    """When rank 0 calls code that may change the model: every so many steps, and after epochs."""

    steps: int
    epochs: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    """One rank's part of a run.

    Attributes:
        optimizer_names: For the header.
        seed: For the task's random draws. None if it makes none.
        metrics: Those that were asked for.
        best: Where the best weights go, if they are wanted.
    """

    group: Group
    task: Task
    train: Loader
    valid: Loader | None
    stepper: Stepper
    optimizer_names: list[str]
    schedule: Schedule
    replicas: Replicas
    callbacks: CallbackTimes
    average: MovingAverage | None
    metrics: Metrics
    monitor: Monitor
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

    @cached_property
    def knobs(self) -> Knobs:
        return Knobs(self._code())

    @cached_property
    def probe(self) -> Probe:
        has_callbacks = any(self.callbacks)
        is_built_in = (
            type(self.scaled.model).__module__.startswith("hpctrain.")
            and self.task.loss.kind != "own"
            and self.task.own_code() == [self.task.loss.function]
            and not (self.train.batching.transform or has_callbacks)
        )
        roots = {} if is_built_in else self._code()
        return Probe(self.group, self.task, self.train, self.replicas, roots, has_callbacks)

    def take_probe(self) -> Reading:
        """For `probe.agree`, to compare with a checkpoint's `probe`. Collective."""
        return self.probe.take(self.progress.reached)

    def _code(self) -> dict[str, object]:
        """All that bears on a step and may be the user's, under names that a resume finds again."""
        return {
            "model": uncompiled(self.scaled.model),
            "criterion": self.task.criterion,
            "transform": self.train.batching.transform,
            "others": tuple(self.replicas.others),
        }

    def weights(self) -> State:
        """Those of the model, and under one more key those of the criterion."""
        criterion = self.task.criterion
        of_criterion = {} if criterion is None else {CRITERION: weights_of(criterion)}
        return weights_of(self.scaled.model) | of_criterion

    def load_weights(self, weights: State) -> None:
        weights = dict(weights)
        if (of_criterion := weights.pop(CRITERION, None)) and self.task.criterion is not None:
            load_weights(self.task.criterion, of_criterion)
        load_weights(self.scaled.model, weights)

    def state_dict(self) -> State:
        """All but the model's weights and scaling, which are saved as in a model file."""
        parameters = self.replicas.named_parameters()
        names = {parameter: uncompiled_name(name) for name, parameter in parameters.items()}
        return {
            "progress": self.progress.state_dict(),
            "trainable": {name: parameter.requires_grad for parameter, name in names.items()},
            "groups": [
                [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
                for optimizer in self.stepper.optimizers
            ],
            "optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers],
            "schedule": self.schedule.state_dict(),
            "loss_scale": asdict(self.stepper.scale),
            "average": self.average.named() if self.average else None,
            "best": self.best.weights() if self.best else None,
            "buffers": self.replicas.buffers.state_dict(),
            "knobs": self.knobs.state_dict(),
            "probe": self.probe.noted,
        }

    def load_state_dict(self, saved: State) -> None:
        self.progress.load_state_dict(saved["progress"])
        parameters = {uncompiled_name(n): p for n, p in self.replicas.named_parameters().items()}
        flags = saved["trainable"]
        if isinstance(flags, list):  # in version 1, by the model's order
            flags = dict(zip(parameters, flags, strict=False))
        for name, parameter in parameters.items():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))
        for optimizer, groups in zip(
            self.stepper.optimizers, saved.get("groups", ()), strict=False
        ):
            for names in groups[len(optimizer.param_groups) :]:  # which a callback has added
                optimizer.add_param_group({"params": [parameters[name] for name in names]})
        self.replicas.buffers.load_state_dict(saved.get("buffers", ()))
        self.knobs.load_state_dict(saved.get("knobs", ()))
        self.stepper.refresh()
        for optimizer, state in zip(self.stepper.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.schedule.load_state_dict(saved["schedule"])
        vars(self.stepper.scale).update(saved["loss_scale"])
        if self.average:
            self.average.load(saved["average"])
        if self.best and saved["best"] and self.group.rank == 0:
            self.best.keep(saved["best"])

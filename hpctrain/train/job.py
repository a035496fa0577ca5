"""The `Job`: all the objects that the loop works with, and their state in a checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from hpctrain.base.torch_compat import uncompiled, uncompiled_name
from hpctrain.distributed.broadcast import broadcast
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import held_like, made_whole, share_of, with_shares
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import load_weights, weights_of
from hpctrain.optim.builtin import parameters_of
from hpctrain.optim.schedule import Schedule
from hpctrain.parallel.code_digest import CodeDigest
from hpctrain.parallel.parallel import Parallel
from hpctrain.parallel.replicas import Replicas
from hpctrain.parallel.trained_values import TrainedValues
from hpctrain.parallel.variables import Variables
from hpctrain.tasks.tally import Metrics
from hpctrain.tasks.task import Task
from hpctrain.train.average import MovingAverage
from hpctrain.train.best import BestInMemory
from hpctrain.train.cadence import Cadence
from hpctrain.train.policies import InterruptPolicy, Monitor, StopPolicy
from hpctrain.train.probe import Probe, Reading
from hpctrain.train.progress import Progress, Record
from hpctrain.train.step import Stepper
from hpctrain.train.supply import Supply

CRITERION = ".loss"  # No name in a module starts with a dot.
VALUES = ".values"


class Observer:
    """A watcher of steps and epochs. It runs on rank 0 alone, and so must call no collective."""

    watches_steps = False

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        pass

    def epoch(self, record: Record) -> None:
        pass

    def close(self) -> None:
        pass


class CallbackTimes(NamedTuple):
    """The times at which rank 0 calls code that may change the model.

    Attributes:
        steps: The number of steps between two calls, or 0 if there are none.
        epochs: Whether there is a call after each epoch.
    """

    steps: int
    epochs: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    """One rank's part of a run.

    Attributes:
        optimizer_names: The optimizers in words, for the header.
        seed: The seed of the task's random draws, or None if it makes none.
        metrics: The metrics that the user has asked for.
        best: The store of the best weights, if the run ends with those.
        saves: Whether the run has a folder, and so writes checkpoints.
        may_change: The settings that a resume may change, by name.
    """

    group: Group
    task: Task
    supply: Supply
    stepper: Stepper
    optimizer_names: list[str]
    cadence: Cadence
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
    best: BestInMemory | None
    saves: bool
    may_change: Mapping[str, object]
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        _ = self.trained_values  # Both must see the objects before any step.
        if self.saves:
            _ = self.code_digest

    @property
    def train(self) -> Loader:
        return self.supply.train

    @property
    def valid(self) -> Loader | None:
        return self.supply.valid

    @property
    def parallel(self) -> Parallel:
        return self.stepper.parallel

    @property
    def scaled(self) -> ScaledModel:
        return self.task.forward.scaled

    @property
    def steps_per_epoch(self) -> int | None:
        """The length of an epoch, as far as it is known."""
        return self.cadence.steps_per_epoch(self.train.steps_per_pass)

    @cached_property
    def trained_values(self) -> TrainedValues:
        return TrainedValues(uncompiled(self.scaled.model), self._code())

    @cached_property
    def code_digest(self) -> CodeDigest:
        return CodeDigest(Variables(self._code()), {**self.may_change, "ranks": self.group.size})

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
        return Probe(self.group, self.task, self.supply.first, self.replicas, roots, has_callbacks)

    def take_probe(self) -> Reading:
        """Take a reading that `probe.agree` can compare with a checkpoint's. Collective."""
        return self.probe.take(self.progress.reached)

    def _code(self) -> dict[str, object]:
        """Return the objects of a step that may be the user's, under names that never change."""
        return {
            "model": uncompiled(self.scaled.model),
            "criterion": self.task.criterion,
            "transform": self.train.batching.transform,
            "others": tuple(self.replicas.others),
        }

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the model and the criterion, under their stored names."""
        return {uncompiled_name(n): p for n, p in self.replicas.named_parameters().items()}

    def weights(self) -> State:
        """Return the model's weights, with the criterion's under the key `CRITERION`."""
        criterion = self.task.criterion
        of_criterion = {} if criterion is None else {CRITERION: weights_of(criterion)}
        return with_shares(weights_of(self.scaled.model)) | of_criterion

    @property
    def keeps_best(self) -> bool:
        """Whether this rank keeps the best weights: rank 0 all of them, or each its share."""
        return self.best is not None and (self.group.rank == 0 or self.parallel.divides_model)

    def keep_as_best(self) -> None:
        """Keep the present weights and plain values as the best. Only ranks that keep the best."""
        assert self.best
        self.best.keep(self.weights())
        self.trained_values.keep_as_best()

    def best_weights(self) -> State | None:
        """Return the best weights on rank 0, with that epoch's plain values under `VALUES`."""
        weights = self.best.weights() if self.best else None
        return weights and weights | {VALUES: self.trained_values.best()}

    def load_best_weights(self) -> None:
        """Give all ranks the best weights, if the run has any. Collective."""
        weights = self.group.run_on_all(self.best_weights)
        if weights := weights if self.parallel.divides_model else broadcast(self.group, weights):
            self.load_weights(weights)

    @contextmanager
    def best_weights_in_use(self) -> Iterator[None]:
        """Give the model the best weights inside the block, and its own afterwards. Collective."""
        present, values = BestInMemory(), self.trained_values.current()
        present.keep(self.weights())
        self.load_best_weights()
        try:
            yield
        finally:
            self.load_weights((present.weights() or {}) | {VALUES: values})

    def load_weights(self, weights: State) -> None:
        """Load what `weights` or `best_weights` gave."""
        weights = dict(weights)
        self.trained_values.set_values(dict(weights.pop(VALUES, ())))
        if (of_criterion := weights.pop(CRITERION, None)) and self.task.criterion is not None:
            load_weights(self.task.criterion, of_criterion)
        load_weights(self.scaled.model, weights)

    @contextmanager
    def ready_to_save(self, writes: bool, in_shares: bool = False) -> Iterator[None]:
        """Make rank 0's model and `state_dict()` stand for all ranks inside the block. Collective.

        Training then goes on as if there had been no save. `writes` is false without a run folder.
        With `in_shares`, each rank keeps its part of a divided optimizer's state, to save it.
        """
        with self.parallel.whole_weights():
            self.replicas.require_same()
            if not writes:
                self.trained_values.note_changes(self.probe.counters)
                yield
                return
            with self.replicas.buffers.pooled():
                self.probe.note(self.progress.reached)
                self.trained_values.note_changes(self.probe.counters)
                self.replicas.buffers.gather()
                with self.parallel.state_in_shares() if in_shares else self.stepper.whole_state():
                    yield

    def state_dict(self) -> State:
        """Return a checkpoint's content, except for the model, which `model_file` describes."""
        if best := self.best_weights():
            best[VALUES] = self.trained_values.without_secrets(best[VALUES])
        names = {parameter: name for name, parameter in self.named_parameters().items()}
        return {
            "progress": self.progress.state_dict(),
            "trainable": {name: parameter.requires_grad for parameter, name in names.items()},
            "groups": [
                [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
                for optimizer in self.stepper.optimizers
            ],
            **self.optimizer_states(),
            "schedule": self.schedule.state_dict(),
            "loss_scale": asdict(self.stepper.scale),
            "average": self.average.named() if self.average else None,
            "best": best,
            "buffers": self.replicas.buffers.state_dict(),
            "knobs": self.trained_values.current(),
            "code_digest": self.code_digest.stored(self.trained_values.untouched()),
            "probe": self.probe.noted,
        }

    def optimizer_states(self) -> State:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers]}

    def load_state_dict(self, saved: State) -> None:
        self.progress.load_state_dict(saved["progress"])
        parameters = self.named_parameters()
        for name, parameter in parameters.items():
            parameter.requires_grad_(saved["trainable"].get(name, parameter.requires_grad))
        for optimizer, groups in zip(self.stepper.optimizers, saved["groups"], strict=False):
            for names in groups[len(optimizer.param_groups) :]:  # which a callback has added
                optimizer.add_param_group({"params": [parameters[name] for name in names]})
        self.replicas.buffers.load_state_dict(saved["buffers"])
        self.trained_values.set_values(dict(saved["knobs"]))
        self.stepper.refresh()
        divides = self.parallel.divides_model
        for optimizer, state in zip(self.stepper.optimizers, saved["optimizers"], strict=True):
            if not self.parallel.is_sharded:
                state = _divided(state, optimizer) if divides else made_whole(state)
            optimizer.load_state_dict(state)
        if "optimizers" in saved.get("shares", ()):
            self.parallel.read_state()
        self.schedule.load_state_dict(saved["schedule"])
        vars(self.stepper.scale).update(saved["loss_scale"])
        if self.average:
            self.average.load(saved["average"])
        if self.best and saved["best"] and self.keeps_best:
            weights, own = dict(saved["best"]), weights_of(self.scaled.model)
            self.trained_values.keep_as_best(weights.pop(VALUES, ()))
            if divides:
                weights = {n: share_of(held_like(own.get(n), v)) for n, v in weights.items()}
            self.best.keep(weights)


def _divided(saved: State, optimizer: Optimizer) -> State:
    """Return an optimizer's saved state with each tensor sharded like its parameter."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    held = dict(zip(numbers, parameters_of(optimizer), strict=False))
    states = {
        number: {key: held_like(held.get(number), value) for key, value in state.items()}
        for number, state in saved["state"].items()
    }
    return saved | {"state": states}

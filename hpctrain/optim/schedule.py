"""Steps the learning-rate schedulers: after each update while warming up, then after each epoch."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import count_as_stepped
from hpctrain.optim.factors import (
    FACTORS,
    LinearCosine,
    LinearExponential,
    WarmedUp,
    parse_schedule,
)

# A scheduler of torch's, or any object with `step`, `state_dict` and `load_state_dict`.
Scheduler = Any


class ScheduleContext(NamedTuple):
    """What a schedule knows of its run.

    Attributes:
        batch_step: Whether it steps after each update, and not after each epoch.
        monitor_mode: min or max, if the user has chosen the score that a plateau schedule watches.
    """

    warmup: int
    batch_step: bool
    epochs: int
    updates_per_epoch: int
    monitor_mode: str | None = None

    @property
    def rates_after_warmup(self) -> int:
        """How many learning rates the run uses once it has warmed up."""
        if self.batch_step:
            return self.epochs * self.updates_per_epoch - self.warmup
        return self.epochs - max(self.warmup - 1, 0) // self.updates_per_epoch


class Schedule:
    """A run's schedulers, and the count of their steps.

    `given` is None, a schedule's words, a factor, a scheduler, or a factory of schedulers.
    """

    def __init__(
        self, given: object, optimizers: Sequence[Optimizer], context: ScheduleContext
    ) -> None:
        self._context, self._optimizers, self._advances = context, optimizers, 0
        self._spans_run = isinstance(given, str) and "all" in parse_schedule(given)[1].values()
        schedulers, warmup = _schedulers(given, optimizers, context), context.warmup
        factors = [f for s in schedulers for f in getattr(s, "lr_lambdas", ())]
        own_warmups = [factor.warmup for factor in factors if isinstance(factor, WarmedUp)]
        self._warmup = warmup or max(own_warmups, default=0)
        self._by_count = [scheduler for scheduler in schedulers if not _takes_metric(scheduler)]
        self._by_score = [scheduler for scheduler in schedulers if _takes_metric(scheduler)]
        # A scheduler that watches the loss has no warm-up of its own.
        ramp = LinearExponential(warmup, 1)
        self._ramps = [LambdaLR(s.optimizer, ramp) for s in self._by_score if warmup]

    def after_update(self, loss: float) -> None:
        if self._context.batch_step or self._advances < self._warmup:
            self._advance(None if self._context.monitor_mode else loss)

    def after_epoch(self, watched: float) -> None:
        if self._advances < self._warmup:
            return
        if not self._context.batch_step:
            self._advance(watched)
        elif self._context.monitor_mode:  # the monitored score is known only after an epoch
            self._step_with_score(watched)

    def forget_scores(self) -> None:
        """Keep a plateau from being judged against the score of other rows."""
        for scheduler in self._by_score:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.best = scheduler.mode_worse

    def state_dict(self) -> dict[str, Any]:
        return {"advances": self._advances, "schedulers": [s.state_dict() for s in self.schedulers]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._advances = saved["advances"]
        for scheduler, state in zip(self.schedulers, saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        if self._spans_run:
            for scheduler in self._by_count:
                _set_cooldown(scheduler, max(self._context.rates_after_warmup, 1))

    @property
    def schedulers(self) -> list[Scheduler]:
        return [*self._by_count, *self._by_score, *self._ramps]

    def _advance(self, watched: float | None) -> None:
        for optimizer in self._optimizers:
            count_as_stepped(optimizer)  # even if all updates were skipped
        warming_up = self._advances < self._warmup
        for scheduler in self._by_count:
            scheduler.step()
        if warming_up:
            for ramp in self._ramps:
                ramp.step()
        elif watched is not None:
            self._step_with_score(watched)
        self._advances += 1

    def _step_with_score(self, value: float) -> None:
        for scheduler in self._by_score:
            scheduler.step(value)


def _set_cooldown(cosine: LambdaLR, cooldown: int) -> None:
    """Fit a cosine to the new length of a run that is resumed with another number of epochs."""
    groups = cosine.optimizer.param_groups
    for group, factor, base in zip(groups, cosine.lr_lambdas, cosine.base_lrs, strict=False):
        if isinstance(factor, LinearCosine) and factor.cooldown != cooldown:
            group["lr"] = base * LinearCosine(factor.warmup, cooldown)(cosine.last_epoch)
    for factor in cosine.lr_lambdas:
        vars(factor)["cooldown"] = cooldown


def _schedulers(
    given: object, optimizers: Sequence[Optimizer], context: ScheduleContext
) -> list[Scheduler]:
    warmup = context.warmup
    if given is None and not warmup:
        return []
    if not optimizers:
        raise InputError("The Kalman filter has no learning rate. Remove schedule and warmup.")
    if given is None:
        given = LinearExponential(warmup, 1)
    if isinstance(given, str):
        name, options = parse_schedule(given)
        if name == "plateau":
            options["mode"] = context.monitor_mode or "min"
            return [ReduceLROnPlateau(optimizer, **options) for optimizer in optimizers]
        if options.get("cooldown") == "all":
            options["cooldown"] = context.rates_after_warmup
        given = FACTORS[name](warmup, **options)
    if isinstance(given, type) and issubclass(given, WarmedUp):
        given = given(warmup)
    if isinstance(given, WarmedUp):
        return [LambdaLR(optimizer, given) for optimizer in optimizers]
    if isinstance(given, list | tuple):
        return [one for item in given for one in _schedulers(item, optimizers, context)]
    if isinstance(given, LRScheduler):
        steered = given.optimizer
        if getattr(steered, "optimizer", steered) not in optimizers and steered not in optimizers:
            raise InputError(
                "The scheduler steers another optimizer than the trainer's. Pass that one as "
                "optimizer too, or give a factory: schedule=lambda optimizer: ..."
            )
        return [given]
    return [_from_factory(given, optimizer) for optimizer in optimizers]


def _from_factory(factory: Any, optimizer: Optimizer) -> Scheduler:
    try:
        made = factory(optimizer)
        if hasattr(made, "step") and hasattr(made, "state_dict"):
            return made
        problem = f"it gives {made!r}"
    except TypeError as error:
        problem = str(error)
    raise InputError(
        f"schedule makes no scheduler from an optimizer: {problem}. Give a function such as "
        "lambda optimizer: StepLR(optimizer, 10)."
    )


def _takes_metric(scheduler: Scheduler) -> bool:
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)

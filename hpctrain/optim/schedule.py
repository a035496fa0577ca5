"""When the learning-rate schedulers step: per update while warming up, and then per epoch."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from hpctrain._torch_compat import count_as_stepped
from hpctrain.errors import InputError
from hpctrain.optim.factors import FACTORS, LinearExponential, WarmedUp, parse_schedule

# One of torch's, or anything of a user's with `step`, `state_dict` and `load_state_dict`.
Scheduler = Any


class Schedule:
    """`given` is None, a schedule's words, a factor, a scheduler, or a factory of schedulers."""

    def __init__(
        self, given: object, optimizers: Sequence[Optimizer], warmup: int, batch_step: bool
    ) -> None:
        self._batch_step, self._advances = batch_step, 0
        self._optimizers = optimizers
        schedulers = _schedulers(given, optimizers, warmup)
        factors = [f for s in schedulers for f in getattr(s, "lr_lambdas", ())]
        own_warmups = [factor.warmup for factor in factors if isinstance(factor, WarmedUp)]
        self._warmup = warmup or max(own_warmups, default=0)
        self._blind = [scheduler for scheduler in schedulers if not _takes_metric(scheduler)]
        self._watching = [scheduler for scheduler in schedulers if _takes_metric(scheduler)]
        # A scheduler that watches the loss has no warm-up of its own.
        ramp = LinearExponential(warmup, 1)
        self._ramps = [LambdaLR(s.optimizer, ramp) for s in self._watching if warmup]

    def after_update(self, loss: float) -> None:
        if self._batch_step or self._advances < self._warmup:
            self._advance(loss)

    def after_epoch(self, loss: float) -> None:
        if not self._batch_step and self._advances >= self._warmup:
            self._advance(loss)

    def state_dict(self) -> dict[str, Any]:
        return {"advances": self._advances, "schedulers": [s.state_dict() for s in self._all()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._advances = saved["advances"]
        for scheduler, state in zip(self._all(), saved["schedulers"], strict=True):
            scheduler.load_state_dict(state)

    def _all(self) -> list[Scheduler]:
        return [*self._blind, *self._watching, *self._ramps]

    def _advance(self, loss: float) -> None:
        for optimizer in self._optimizers:
            count_as_stepped(optimizer)  # even if all updates were skipped
        warming_up = self._advances < self._warmup
        for scheduler in [*self._blind, *(self._ramps if warming_up else ())]:
            scheduler.step()
        for scheduler in () if warming_up else self._watching:
            scheduler.step(loss)
        self._advances += 1


def _schedulers(given: object, optimizers: Sequence[Optimizer], warmup: int) -> list[Scheduler]:
    if given is None and not warmup:
        return []
    if not optimizers:
        raise InputError("The Kalman filter has no learning rate. Remove schedule and warmup.")
    if given is None:
        given = LinearExponential(warmup, 1)
    if isinstance(given, str):
        name, options = parse_schedule(given)
        if name == "plateau":
            return [ReduceLROnPlateau(optimizer, **options) for optimizer in optimizers]
        given = FACTORS[name](warmup, **options)
    if isinstance(given, type) and issubclass(given, WarmedUp):
        given = given(warmup)
    if isinstance(given, WarmedUp):
        return [LambdaLR(optimizer, given) for optimizer in optimizers]
    if isinstance(given, list | tuple):
        return [one for item in given for one in _schedulers(item, optimizers, warmup)]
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

"""Chooses a job's policies from its settings: when epochs end, and when the run saves or stops."""

import math
import time
from pathlib import Path

from hpctrain.base.errors import InputError
from hpctrain.base.units import parse_duration
from hpctrain.builders.runtime import Runtime
from hpctrain.settings.definitions import Settings, is_set
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.best import BestInMemory, BestOnDisk
from hpctrain.train.cadence import Cadence, EveryNSteps, EveryPass
from hpctrain.train.policies import InterruptPolicy, StopPolicy


def cadence_for(settings: Settings) -> Cadence:
    return EveryNSteps(settings.epoch_steps) if settings.epoch_steps else EveryPass()


def stop_policy(spec: RunSpec) -> StopPolicy:
    settings = spec.settings
    return StopPolicy(
        settings.epochs, settings.rel_loss_tol, settings.patience, spec.should_continue
    )


def interrupt_policy(spec: RunSpec, runtime: Runtime) -> InterruptPolicy:
    """Return this rank's policy. Only rank 0 asks for the saves that are due by the clock."""
    settings, deadline = spec.settings, math.inf
    if settings.max_time:
        if not settings.out:
            raise InputError("max_time stops a run so that it can resume. Set out too.")
        deadline = (spec.started or time.monotonic()) + parse_duration(settings.max_time)
    if isinstance(every := settings.checkpoint_every, int):
        return InterruptPolicy(runtime.pace, deadline, save_steps=every)
    if settings.out and runtime.group.rank == 0:
        # A simulation may be waiting for the newest model.
        is_eager = settings.follow and not is_set(settings, "checkpoint_every")
        return InterruptPolicy(runtime.pace, deadline, parse_duration(every), is_eager=is_eager)
    return InterruptPolicy(runtime.pace, deadline)


def store_for_best(settings: Settings) -> BestInMemory | None:
    """Return the store of the best weights, which only a run with `patience` ends with."""
    if not settings.patience:
        return None
    if settings.keep_best == "disk":
        return BestOnDisk(Path(settings.out) if settings.out else None)
    return BestInMemory()

"""Times a job's steps, and finds the `precision` and `compile` under which they are fastest."""

import gc
import time
from dataclasses import dataclass, field
from itertools import count
from statistics import median
from typing import NamedTuple

import torch

from hpctrain.base.errors import InputError
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.runtime import running
from hpctrain.cluster.arithmetic import has_tf32
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group
from hpctrain.settings.run_spec import RunSpec
from hpctrain.tasks.compiling import has_graphs
from hpctrain.tasks.task import StepIndex
from hpctrain.train.job import Job
from hpctrain.train.policies import Requests

_MOST_STEPS = 100
_ROWS_FOR_SCALING = 4096
_TRIAL_SECONDS = 1.0
_FEWEST_COMPILED_STEPS = 8  # The first is eager, the second compiles, and graphs record some more.
_SHORTEST_COMPILED_RUN = 120.0  # seconds, below which compiling takes longer than it can save
_NOISE = 0.1  # A smaller gain over so few steps may be chance.


class Timing(NamedTuple):
    """The seconds of each step after a warm-up, and those of all steps that compiled."""

    steps: int
    warm: list[float]
    compiling: float


def job_to_try(builder: JobBuilder) -> Job:
    """Return a new job, without a pass over all rows for its scaling. Collective."""
    return builder.new_job(builder.train.head(_ROWS_FOR_SCALING))


def time_steps(job: Job, most_seconds: float, fewest: int = 1) -> Timing:
    """Take steps for about so long, apart from compiling, and give rank 0's times. Collective."""
    compiler, per_pass = job.task.forward.compiler, job.train.steps_per_pass or 1
    fewest = _FEWEST_COMPILED_STEPS if compiler.is_wanted else fewest
    deadline, seconds, compiling = time.monotonic() + most_seconds, [], 0.0

    def requests() -> Requests:
        is_late = compiler.graphs == graphs and time.monotonic() > deadline
        return Requests(end=is_late and step >= fewest)

    for step in count(1):
        epoch, position = divmod(step - 1, per_pass)
        if not position:
            rows = job.train.steps(1 + epoch, 0)
        started, graphs = time.perf_counter(), compiler.graphs
        outcome = job.stepper.step(rows, StepIndex(1 + epoch, step), requests)
        took = time.perf_counter() - started
        if compiler.graphs == graphs:
            seconds.append(took)
        else:
            compiling, deadline = compiling + took, deadline + took
        assert outcome
        if outcome.fault and not job.skips_nonfinite:
            raise InputError(f"at step {step}, {outcome.fault}. Look for NaN, or lower lr.")
        if outcome.sums.end or step == _MOST_STEPS:
            break
    return job.group.bcast(Timing(step, seconds[len(seconds) // 4 :], compiling))


class _Options(NamedTuple):
    precision: str | None
    compile: bool | str

    def __str__(self) -> str:
        return f"--precision {self.precision or 'none'} --compile {str(self.compile).lower()}"


@dataclass
class SpeedTrials:
    """Tries each precision that the device has, and then each way to compile with the best.

    Attributes:
        steps: The number of steps of the whole run, which must repay any compiling.
    """

    spec: RunSpec
    group: Group
    device: torch.device
    steps: int
    _seconds: dict[_Options, float] = field(default_factory=dict)  # of the whole run
    _lines: list[str] = field(default_factory=list)

    def advice(self) -> str:
        """Return the flags that were fastest, and a line for each trial. Collective."""
        given = _Options(self.spec.settings.precision, self.spec.settings.compile)
        best = self._fastest([_Options(precision, False) for precision in self._precisions()])
        if other := next((n for n in ("slices", "shard_model") if self.spec[n]), None):
            self._lines.append(f"compile was not tried, as it cannot go with {other}")
        elif given.compile or self._seconds.get(best, 0) >= _SHORTEST_COMPILED_RUN:
            ways: list[bool | str] = [False, True, *(["graphs"] if has_graphs(self.device) else [])]
            best = self._fastest([_Options(best.precision, way) for way in ways])
        else:
            self._lines.append("compile was not tried, as the run is too short to repay it")
        words = str(best)
        if best.precision != given.precision:
            words += ". Another precision gives other results, so compare the validation errors"
        return "\n       ".join([words, *self._lines])

    def _precisions(self) -> list[str | None]:
        """Return those that apply, the most exact first."""
        if self.spec.settings.dtype == "float64":
            return [None]
        if self.device.type == "cpu":
            return [None, "bfloat16"]
        return [None, *(["tf32"] if has_tf32(self.device) else []), "bfloat16", "float16"]

    def _fastest(self, candidates: list[_Options]) -> _Options:
        """Return the first of the candidates that is about as fast as any."""
        for options in candidates:
            if options not in self._seconds:
                self._seconds[options] = self._seconds_of_run(options)
        least = min(self._seconds[options] for options in candidates)
        return next(one for one in candidates if self._seconds[one] <= least * (1 + _NOISE))

    def _seconds_of_run(self, options: _Options) -> float:
        gc.collect()  # The job before this one may still hold the device's memory.
        try:
            spec = self.spec.changed(max_time=None, out=None, **options._asdict())
            with running(spec.settings, self.group) as runtime:
                timing = time_steps(job_to_try(JobBuilder(spec, runtime)), _TRIAL_SECONDS, 4)
        except Exception as error:
            reason = failure.agree_on_error(self.group, error).reason.partition("\n")[0]
            self._lines.append(f"{options} fails: {reason}")
            return float("inf")
        step = median(timing.warm)
        after = f", after {timing.compiling:.0f} s of compiling" if timing.compiling else ""
        self._lines.append(f"{options}: {step * 1e3:.3g} ms a step{after}")
        return timing.compiling + self.steps * step

"""A rehearsal of a job that takes little time and writes nothing."""

import math
import resource
import socket
import tempfile
import time
import timeit
from collections.abc import Callable, Generator, Iterator
from statistics import fmean, median
from typing import NamedTuple

import psutil
import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import format_duration, format_size, parse_size
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.policies import cadence_for
from hpctrain.builders.runtime import Runtime, device_setting, running
from hpctrain.cluster.device import device_of
from hpctrain.cluster.launcher import find_launcher
from hpctrain.distributed import cores, failure
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.distributed.horovod_backend import import_horovod
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.select_device import take_device
from hpctrain.report.speed import hidden_sentence
from hpctrain.runs import code_copy, lease
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.runs.identity import require_own_folder
from hpctrain.runs.writer import require_no_model, require_storable
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.epoch_record import rehearse_validation
from hpctrain.workflows.model_size import judge_size
from hpctrain.workflows.speed_trials import SpeedTrials, job_to_try, time_steps
from hpctrain.workflows.summary import versions

_MOST_SECONDS = 3.0
_SLOW_EXCHANGE_SECONDS = 0.01


class Finding(NamedTuple):
    """A line of the check's output. The verdict is ok, warn, skip or FAIL."""

    verdict: str
    subject: str
    words: str


class CheckWarning(Exception):
    """Raised by a check when the job would run, but not well."""


def check(spec: RunSpec, group: Group) -> Iterator[Finding]:
    """Yield each check's finding. A failure skips only the checks that depend on it. Collective."""
    yield _attempt("Launcher and MPI", group, lambda: _launcher(group))
    yield (backend := _attempt("Backend", group, lambda: _backend(spec, group)))
    if backend.verdict == "FAIL":
        spec = spec.changed(backend="mpi" if group.comm is not None else "torch")
    if trials := (yield from _rehearse(spec, group)):
        yield _attempt("Fastest flags", group, trials.advice)


def _rehearse(spec: RunSpec, group: Group) -> Generator[Finding, None, SpeedTrials | None]:
    """Yield the findings on the job as it is given. Its memory is free again before any trial."""
    with running(spec.settings, group) as runtime:
        rehearsal = _Rehearsal(spec, runtime)
        yield _attempt("Cores and devices", group, rehearsal.cores)
        yield _attempt("All-reduce", group, rehearsal.exchange)
        if spec.settings.train:
            yield _attempt("Data and model", group, rehearsal.data)
        else:
            yield Finding("skip", "Data and model", "give fit's settings to try them too")
        if spec.settings.out:
            yield _attempt("Run folder", group, rehearsal.folder)
        if rehearsal.builder:
            yield (size := _attempt("Model size", group, rehearsal.size))
            if size.verdict == "FAIL":  # A step would only get this process killed.
                return None
            yield (steps := _attempt("Steps", group, rehearsal.steps))
            if steps.verdict != "FAIL":
                if group.size > 1 and not rehearsal.builder.divides_model:
                    yield _attempt("Overlap", group, rehearsal.overlap)
                yield _attempt("Memory", group, rehearsal.memory)
                yield _attempt("Time", group, rehearsal.time)
                return rehearsal.trials()
    return None


def _attempt(subject: str, group: Group, test: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, test())
    except CheckWarning as warning:
        return Finding("warn", subject, str(warning))
    except Exception as error:
        return Finding("FAIL", subject, failure.agree_on_error(group, error).reason)


def _launcher(group: Group) -> str:
    launcher, nodes = find_launcher(), len(set(group.allgather(socket.gethostname())))
    if group.size == 1:
        return "one rank. For more, start this with srun or mpirun, or set ranks"
    return f"{launcher.name} started {launcher.tasks} tasks, which met on {nodes} node(s)"


def _backend(spec: RunSpec, group: Group) -> str:
    device = take_device(device_setting(spec.settings), group).torch_device
    name = start_backend(spec.settings.backend, group, device).name
    if name == "horovod" and group.size == 1:
        import_horovod()
    shown = {
        k: v for k, v in versions().items() if k not in ("hpctrain", "numpy", "h5py", "python")
    }
    return f"{name} loads, with {', '.join(f'{k} {v}' for k, v in shown.items())}"


class _Rehearsal:
    def __init__(self, spec: RunSpec, runtime: Runtime) -> None:
        self._spec, self._runtime, self._group = spec, runtime, runtime.group
        self.builder: JobBuilder | None = None
        self._step_seconds = self._start_up_seconds = 0.0
        self._exchange_facts: dict[str, object] = {}

    def cores(self) -> str:
        runtime, group = self._runtime, self._group
        everyone = group.allgather((runtime.threads, cores.is_crowded(group)))
        low, high = min(everyone)[0], max(everyone)[0]
        threads = low if low == high else f"{low} to {high}"
        words = f"{threads} thread(s) per rank, on {runtime.device.type}"
        if any(crowded for _, crowded in everyone):
            raise CheckWarning(
                f"{words}, but ranks share cores. Start fewer, or raise --cpus-per-task"
            )
        if gpu := device_of(runtime.device).unique_id():
            gpus = group.allgather(gpu)
            if len(set(gpus)) < len(gpus):
                raise CheckWarning(
                    f"{words}, but ranks share a GPU. Ask for as many GPUs as tasks, with "
                    "--gpus-per-node"
                )
        return words

    def exchange(self) -> str:
        if self._group.size == 1:
            return "one rank exchanges nothing"
        backend = self._runtime.backend()
        samples = [torch.zeros(n, device=self._runtime.device) for n in (1 << 10, 1 << 20)]
        small, large = self._group.bcast([_seconds_of_sum(backend, values) for values in samples])
        words = f"{small * 1e3:.2f} ms for 4 KiB, {large * 1e3:.2f} ms for 4 MiB"
        if small > _SLOW_EXCHANGE_SECONDS:
            raise CheckWarning(
                f"{words}, which is slow. Give each rank a core, and check MPI's fabric"
            )
        return words

    def data(self) -> str:
        builder = self.builder = JobBuilder(
            self._spec.changed(max_time=None), self._runtime, waits=False
        )
        valid = f" and {builder.valid.rows:,} for validation" if builder.valid else ""
        how = "streamed" if self._streams() else "held in memory"
        return f"all shards open, with {builder.train.rows:,} rows for training{valid}, {how}"

    def folder(self) -> str:
        folder = RunFolder(self._spec.settings.out or "")
        identity = self.builder and self.builder.run_identity()

        def look() -> str:
            existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
            try:
                tempfile.TemporaryFile(dir=existing).close()
            except OSError as error:
                raise InputError(
                    f"Cannot write in {existing}: {error.strerror}. Set another out."
                ) from None
            require_own_folder(folder, identity or {}, self._spec.settings)
            if lease.is_in_use(folder.path):
                raise InputError(f"A live job is using {folder.path}. Stop it, or set another out.")
            if not folder.has_checkpoints():
                require_no_model(folder)
                return f"{folder.path} is writable"
            record = read_json(folder.identity).get("code")
            words = f"{folder.path} is writable, and the run there would resume"
            if edited := code_copy.edited_files(record, self._spec.code):
                words += f" only if the edit of {listing(edited)} leaves its loss as it was"
            return words

        return self._group.run_on_root(look)

    def size(self) -> str:
        assert self.builder
        return judge_size(self.builder.outline(), self.builder.spec, self._runtime)

    def steps(self) -> str:
        assert self.builder
        job = job_to_try(self.builder)
        if self._spec.settings.out:
            require_storable(job, self._spec.settings)
        self._start_up_seconds = time.monotonic() - (self._spec.started or time.monotonic())
        timing = time_steps(job, _MOST_SECONDS)
        self._start_up_seconds += timing.compiling
        with job.parallel.whole_weights():
            rehearse_validation(job)
        self._exchange_facts = {
            "ranks": self._group.size,
            "exchange": job.parallel.description,
            "hidden_exchange": job.stepper.hidden_share(),
        }
        self._step_seconds = fmean(timing.warm)
        after = f", after {timing.compiling:.0f} s of compiling" if timing.compiling else ""
        return f"{timing.steps} ran, in {self._step_seconds * 1e3:.3g} ms each{after}"

    def overlap(self) -> str:
        sentence = hidden_sentence(self._exchange_facts) or ""
        return sentence[:1].lower() + sentence[1:-1]

    def memory(self) -> str:
        mine = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
        if self._streams():
            mine += parse_size(self._spec.settings.memory_budget)
        peak = max(self._group.allgather(mine))
        per_node = math.ceil(1.25 * peak * self._group.local_size / 2**30)
        words = f"about {format_size(peak)} per rank. Ask for --mem={per_node}G"
        if (on_gpu := device_of(self._runtime.device).peak_memory()) is not None:
            words += f". The GPU holds {format_size(on_gpu)}"
        return words

    def time(self) -> str:
        assert self.builder
        train, valid, epochs = self.builder.train, self.builder.valid, self._spec.settings.epochs
        # A forward pass alone takes about a third of a step.
        evaluated = (valid.rows if valid else 0) + min(self._spec.settings.max_n or 0, train.rows)
        rows_per_step = train.rows / (train.steps_per_pass or 1)
        epoch = self._step_seconds * (self._steps_per_epoch() + evaluated / rows_per_step / 3)
        minutes = math.ceil((self._start_up_seconds + 1.5 * (epochs + 1) * epoch) / 60) + 5
        return (
            f"about {epoch:.3g} s per epoch. For {epochs:,} epochs, ask for "
            f"--time={format_duration(60 * minutes)}, or for less and let the job requeue"
        )

    def trials(self) -> SpeedTrials:
        assert self.builder
        steps = self._group.bcast(self._steps_per_epoch() * max(1, self._spec.settings.epochs))
        return SpeedTrials(self.builder.spec, self._group, self._runtime.device, steps)

    def _steps_per_epoch(self) -> int:
        assert self.builder
        cadence = cadence_for(self._spec.settings)
        return cadence.steps_per_epoch(self.builder.train.steps_per_pass) or 1

    def _streams(self) -> bool:
        loader = self.builder.train if self.builder else None
        return loader is not None and loader.streams


def _seconds_of_sum(backend: Backend, values: torch.Tensor) -> float:
    all_reduce = backend.all_reduce(values)
    # A GPU only queues the sum, until a value is read.
    return median(timeit.repeat(lambda: (all_reduce(), values[0].item()), number=1, repeat=9))

"""The probe: the loss of a few fixed rows under one seed, which shows what a step would compute.

Code that gives the same numbers is taken for the same code, wherever it keeps its state. So the
probe notices a change that a resume has lost, or that has not reached all ranks.
"""

import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, RunError, listing
from hpctrain.base.torch_compat import uncompiled_calls
from hpctrain.cluster.arithmetic import uses_tf32
from hpctrain.cluster.device import device_of
from hpctrain.distributed.broadcast import digest
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch, Unsplit, moved_to
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.randomness import borrowing_generators, generator_states, seed_all
from hpctrain.models.state import saved_buffers, set_buffers
from hpctrain.parallel.lockstep import reshard
from hpctrain.parallel.replicas import Replicas
from hpctrain.parallel.variables import Path, Variables
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.train import additivity

# None stands for a probe that says nothing: the job has no code of the user's, or that code gives
# other numbers each time.
Reading = dict[str, Any] | None

_ROWS, _SEED = 4, 20_240_229


class Probe:
    """Takes readings, which leave no trace in the model, the generators or the user's code.

    Args:
        roots: The user's code, for `Variables`. Without any, there are no readings.
        has_callbacks: Whether rank 0 calls code that may change what a step computes.

    Attributes:
        compares_ranks: Whether readings are compared between the ranks after callbacks.
        counters: The variables that change even when the same rows come again, as no cache does.
        noted: The reading for the checkpoint that is being saved.
    """

    def __init__(
        self,
        group: Group,
        task: Task,
        loader: Loader,
        replicas: Replicas,
        roots: Mapping[str, object],
        has_callbacks: bool,
    ) -> None:
        self._group, self._task, self._loader, self._replicas = group, task, loader, replicas
        self._roots, self.compares_ranks = roots, has_callbacks and group.size > 1
        self._ranks_began_alike = False
        self._rows_to_split: MicroBatch | None = None
        self.noted: Reading = None
        self.counters: list[Path] = []

    def fetch_rows(self) -> None:
        """Read the probe's rows now, and not in the middle of a pass over the data. Collective."""
        _ = self._batch

    def fetch_rows_to_split(self) -> None:
        """Read the rows for `require_terms_that_add_up`, if it applies. Collective."""
        batching, task = self._loader.batching, self._task
        may_be_a_mean = task.loss.kind == "own" or not task.maps_inputs_to_targets
        can_be_cut = not isinstance(batching.roles, Unsplit)
        if batching.is_split and may_be_a_mean and can_be_cut:
            self._rows_to_split = self._shared_rows(min(additivity.ROWS, batching.rows_per_step))

    def require_terms_that_add_up(self, moment: StepIndex) -> None:
        """Refuse a term that depends on how a batch is split. Collective."""
        batch, self._rows_to_split = self._rows_to_split, None
        if batch is None:
            return
        name, modules = None, self._task.modules
        buffers = _copied_buffers(modules)
        for differentiates in (False, True):
            with (
                self.without_trace() as variables,
                uncompiled_calls(),
                self._task.evaluating(),
                torch.set_grad_enabled(differentiates),
                suppress(Exception),  # Code that fails on these parts cannot be judged.
            ):
                _seed(variables)
                rows = self._as_in_training(deepcopy(batch))
                name = additivity.term_that_differs(self._task, rows, moment, self._rounding())
                break
        set_buffers(modules, buffers)
        if (name := self._group.bcast(name)) is not None:
            raise InputError(additivity.refusal(name, self._task))

    def take(self, moment: StepIndex) -> Reading:
        """Take this rank's reading, with the buffers that all ranks pool. Collective."""
        if (batch := self._batch) is None:
            return None
        with self._replicas.buffers.pooled():
            # Most code needs no graph, which could take more memory than a rank's own rows do.
            for differentiates in (False, True):
                with self.without_trace() as variables, uncompiled_calls():
                    try:
                        with torch.set_grad_enabled(differentiates):
                            return self._repeated(batch, moment, variables)
                    except Exception as error:  # A real step will raise it, if it is real.
                        failure = type(error).__name__
        return {"failure": failure}

    def note(self, moment: StepIndex) -> None:
        """Take the reading for a checkpoint. Collective."""
        self.noted = self.take(moment) if moment.step else None
        if self._ranks_began_alike:
            self._require_agreement(self.noted)

    def begin_comparing_ranks(self, moment: StepIndex) -> None:
        """Note whether the ranks agree before any callback has run. Collective.

        Code may differ between ranks on purpose, and such ranks are not compared later.
        """
        if self.compares_ranks:
            first, *others = self._group.allgather(self.take(moment))
            self._ranks_began_alike = all(_are_alike(first, one) for one in others)

    def require_ranks_alike(self, moment: StepIndex) -> None:
        """Stop the run if a callback has changed what rank 0 alone computes. Collective."""
        if self._ranks_began_alike:
            self._require_agreement(self.take(moment))
        elif self._replicas.unsent:  # and nothing shows that this is harmless
            raise self._only_on_rank_zero()

    def _require_agreement(self, mine: Reading) -> None:
        first, *others = self._group.allgather(mine)
        if not all(agree(first, one) for one in others):
            self._replicas.require_same()  # which knows a better reason, if that is it
            raise self._only_on_rank_zero()

    def _only_on_rank_zero(self) -> RunError:
        what = listing(self._replicas.unsent, 4) or "something that the loss depends on"
        return RunError(
            f"A callback has changed {what}, and only rank 0 has that change. Make it in "
            "after_update, which all ranks call, or derive it from an objective's argument epoch."
        )

    @contextmanager
    def watching_rows(self) -> Iterator[None]:
        """Stop the run if rank 0 alone changes the training data inside. Collective."""
        is_shared = self._group.size > 1 and not self._loader.batching.per_rank
        were_alike = is_shared and not self._loader.reads_files and self._rows_agree()
        yield
        if were_alike and not self._rows_agree():
            raise RunError(
                "A callback has changed the training data, and only rank 0 has that change. Give a "
                "TrainDataBase, which all ranks call with the epoch, or make it in an objective."
            )

    def _rows_agree(self) -> bool:
        batch = self._first_rows(min(_ROWS, self._loader.batching.size))
        first, *others = self._group.allgather(batch and _checksums(batch))
        return all(theirs == first for theirs in others)

    @cached_property
    def _batch(self) -> MicroBatch | None:
        """The first rows of rank 0, on all ranks."""
        return self._shared_rows(min(_ROWS, self._loader.batching.size))

    def _shared_rows(self, rows: int) -> MicroBatch | None:
        if not self._roots:
            return None
        # The user's data may have a state, which must stay the same on all ranks.
        is_files = self._loader.reads_files
        batch = None if is_files and self._group.rank else self._first_rows(rows)
        if self._group.size == 1:
            return batch
        try:
            pickled = pickle.dumps(batch)
        except Exception:  # a batch may hold objects of any kind
            pickled = pickle.dumps(None)
        return pickle.loads(self._group.bcast(pickled))

    def _first_rows(self, rows: int) -> MicroBatch | None:
        """Read the first rows onto the CPU, or return None if the data gives no sample."""
        batching = self._loader.batching
        rows = 1 if batching.crop else rows  # a sample is never cropped
        unmasked = replace(batching.conversion, masks=False)
        loader = self._loader.changed(device=torch.device("cpu"), conversion=unmasked, workers=0)
        variables = Variables(vars(loader))  # Its caches and open files cannot be put back.
        with borrowing_generators(), variables.generators_preserved(), suppress(Exception):
            _seed(variables)
            return next(loader.sample(rows, rows, whole=True))
        return None

    @contextmanager
    def without_trace(self) -> Iterator[Variables]:
        """Put the generators and the variables of the user's code back after the block."""
        variables = Variables(self._roots)
        with borrowing_generators(), variables.preserved():
            try:
                yield variables
            finally:
                reshard(self._task.modules)

    def _repeated(self, batch: MicroBatch, moment: StepIndex, variables: Variables) -> Reading:
        """Take a reading twice, and return None if the two differ.

        Such code has a state or a source of chance that the probe cannot reset.
        """
        modules = self._task.modules
        buffers = _copied_buffers(modules)

        def read() -> Reading:
            reading = self._reading(batch, moment, variables)
            set_buffers(modules, buffers)
            return reading

        before, first, between = variables.plain_values(), read(), variables.plain_values()
        second, after = read(), variables.plain_values()
        self.counters = [path for path in after if repr(after[path]) != repr(between.get(path))]
        if self.counters and first != second:
            variables.write({path: before[path] for path in self.counters if path in before})
            second = read()
        return first if first == second else None

    def _reading(self, batch: MicroBatch, moment: StepIndex, variables: Variables) -> Reading:
        _seed(variables)
        undrawn = generator_states()
        result = self._task.run(self._as_in_training(deepcopy(batch)), moment)
        means = {
            name: term.total.item() / (float(term.weight) or 1)
            for name, term in result.terms.items()
        }
        if not all(map(math.isfinite, means.values())):
            return None
        return {
            "terms": means,
            "rows": _checksums(batch),
            "draws": generator_states() != undrawn,
            "arithmetic": _arithmetic(self._task.forward.device),
            "rounding": self._rounding(),
            "magnitude": _magnitude(tensors_in(list(result.targets))),
        }

    def _rounding(self) -> float:
        """Return the relative rounding error of the type that the model computes in."""
        dtype = self._loader.batching.conversion.dtype
        if precision := self._task.forward.precision:
            dtype = getattr(torch, precision)
        elif dtype == torch.float32 and uses_tf32(self._task.forward.device):
            dtype = torch.float16  # which has as many digits
        return torch.finfo(dtype).eps

    def _as_in_training(self, batch: MicroBatch) -> MicroBatch:
        batching = self._loader.batching
        if batching.transform:
            transformed = self._loader.apply_transform(batch, batching.transform)
            batch = batching.conversion.tensors(transformed)
        return moved_to(batching.device, batching.conversion.masked(batch))


def agree(saved: Reading, now: Reading) -> bool:
    """Return False only if two readings show that different things were computed."""
    return _are_alike(saved, now) is not False


def vouches(saved: Reading, now: Reading) -> bool:
    """Return True only if two readings show the same computation, to the last few digits."""
    if not (saved and now and _are_alike(saved, now)):
        return False
    return saved["arithmetic"] == now["arithmetic"]


def _are_alike(saved: Reading, now: Reading) -> bool | None:
    """Whether two readings show the same computation, or None if they cannot tell."""
    if not (saved and now) or "failure" in saved:
        return None
    if "failure" in now:
        return None if now["failure"] in ("OutOfMemoryError", "MemoryError") else False
    if saved["rows"] != now["rows"]:  # the data is drawn anew each time
        return None
    if saved["terms"].keys() != now["terms"].keys():
        return False
    rounding = max(saved["rounding"], now["rounding"])
    if saved["arithmetic"] == now["arithmetic"]:
        relative, absolute = 64 * rounding, 8 * rounding
    elif saved["draws"] or now["draws"]:  # each kind of device has generators of its own
        return None
    else:  # Accelerators may multiply float32 with 10 bits.
        relative, absolute = max(0.02, 64 * rounding), max(0.005, 8 * rounding)
    absolute *= saved["magnitude"]
    return all(
        math.isclose(_root(value), _root(now["terms"][name]), rel_tol=relative, abs_tol=absolute)
        for name, value in saved["terms"].items()
    )


def _copied_buffers(modules: torch.nn.Module) -> dict[str, Tensor]:
    return {name: one.clone() for name, one in saved_buffers(modules).items() if one is not None}


def _checksums(batch: MicroBatch) -> list[int]:
    return [digest(values) for values in tensors_in(batch.members())]


def _root(loss: float) -> float:
    """Return a loss's signed root, which has the scale of the rounding errors even near 0."""
    return math.copysign(math.sqrt(abs(loss)), loss)


def _seed(variables: Variables) -> None:
    seed_all(_SEED)
    variables.seed(_SEED)


def _magnitude(targets: list[Tensor]) -> float:
    """Return a power of 16 that is at least 1, and about as large as the targets."""
    floats = [one.detach() for one in targets if one.is_floating_point() and one.numel()]
    largest = max([1.0, *(one.nan_to_num(0, 0, 0).abs().max().item() for one in floats)])
    return 16.0 ** round(math.log(largest, 16))


def _arithmetic(device: torch.device) -> str:
    """Describe the library and the hardware, which decide how numbers are rounded and drawn."""
    hardware = device_of(device).name()
    if device.type == "cpu":
        hardware = f"{torch.get_num_threads()} of {hardware}"
    return f"torch {torch.__version__} on {hardware}"

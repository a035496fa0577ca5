"""This rank's gradient sums for one step, left with the exchange."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.torch_compat import backward_hooks, with_gradient_hooks
from hpctrain.kalman.adapter import GatheredAdapter
from hpctrain.kalman.observations import Observations
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.nested import map_nested
from hpctrain.models.scaled import as_tuple
from hpctrain.models.state import copy_buffers, set_buffers
from hpctrain.optim.builtin import parameters_of
from hpctrain.parallel import gradient_hooks
from hpctrain.parallel.exchange import GradientExchange, Number
from hpctrain.parallel.slices import Slices
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.task import Shortcut, StepIndex, Task, TaskResult
from hpctrain.tasks.terms import Term, pooled
from hpctrain.train.term_weights import TermWeights, require_as_counted

_AS_IT_IS = nullcontext()


class LossGroup(NamedTuple):
    """The optimizers that follow the gradient of one loss."""

    loss: Loss
    optimizers: list[Optimizer]

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for one in self.optimizers for parameter in parameters_of(one)]


class Backpropagation:
    """Runs the task on a step's micro-batches, and gives each optimizer what it needs.

    Args:
        is_exposed: Whether any code of the user's can reach the model and change it.
        slices: If the step is cut into those.
        seed: Sets the global generators for a step, as far as the task needs them.
    """

    def __init__(
        self,
        task: Task,
        followers: Sequence[LossGroup],
        gathered: Sequence[GatheredAdapter],
        exchange: GradientExchange,
        balance: TermWeights,
        measurements: Observations,
        is_exposed: bool,
        seed: Callable[[StepIndex], None],
        slices: Slices | None,
    ) -> None:
        self.slices = slices
        self._balance, self._measurements, self._seed = balance, measurements, seed
        self._task, self._followers, self._exchange = task, followers, exchange
        self._filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
        self._first_order = [adapter for adapter in gathered if adapter not in self._filters]
        self._has_one_backward = not self._filters and [f.loss for f in followers] == [task.loss]
        self._is_exposed = is_exposed
        self._hooked: list[Tensor] = []
        self._shortcut: Shortcut | None = None
        self.refresh()

    def refresh(self) -> None:
        """Take in what has been done to the optimizers and the model since the last step."""
        optimizers = [one for some in self._followers for one in some.optimizers]
        self._exchange.admit(parameter for one in optimizers for parameter in parameters_of(one))
        averaged = [one for one in optimizers if one not in self._first_order]
        self._averaged = [parameter for one in averaged for parameter in parameters_of(one)]
        self._may_have_shortcut = self._has_one_backward and not (self._first_order or self.slices)
        # Only the gradient of a mean is divided after the backward pass.
        modules = self._task.modules.modules() if self._task.loss.is_mean else ()
        self._module_hooks = list(filter(None, backward_hooks(modules)))

    def __call__(
        self, batches: list[MicroBatch], moment: StepIndex, scale: float
    ) -> tuple[Number, Number]:
        """The sums of the loss and of its weights. The gradients are `scale` times too large."""
        self._seed(moment)
        if self._is_exposed:
            self._hooked = with_gradient_hooks(self._averaged)
            if self._shortcut and not self._shortcut.is_current():
                self._shortcut, self._may_have_shortcut = None, True
        if self._may_have_shortcut and not self._shortcut:
            self._shortcut = self._task.shortcut(self._exchange.destinations())
            self._may_have_shortcut = False
        if len(batches) == 1 and self._shortcut and (sums := self._shortcut.run(batches[0])):
            self._exchange.count_as_written()
            return sums
        if not (self._hooked or self._module_hooks):
            return self._through_autograd(batches, moment, scale)
        with (
            gradient_hooks.held_back(self._hooked),
            gradient_hooks.held_to_proportion(self._module_hooks),
        ):
            return self._through_autograd(batches, moment, scale)

    def has_hooks(self) -> bool:
        return bool(self._hooked)

    def run_hooks(self, divisor: float) -> None:
        """After the exchange. The global gradients are `divisor` times too large. Collective."""
        sums = self._exchange.sums()
        for parameter in self._hooked:
            if parameter in sums:
                gradient = (sums[parameter] / divisor).to(parameter)
                sums[parameter].copy_(gradient_hooks.after_hooks(parameter, gradient)).mul_(divisor)

    def _through_autograd(
        self, batches: list[MicroBatch], moment: StepIndex, scale: float
    ) -> tuple[Number, Number]:
        self._exchange.start()
        with torch.enable_grad():
            differentiate = self._for_gradients if self._followers else self._for_filters_alone
            parts = differentiate(batches, moment, scale)
        if self.slices:
            self.slices.note(parts)
        loss, weight = pooled(parts)[:2] if parts else (0.0, 0.0)
        for adapter in self._first_order:
            adapter.offer_gradient(float(loss), float(weight))
        self._exchange.collect()
        return loss, weight

    def _for_gradients(
        self, batches: list[MicroBatch], moment: StepIndex, scale: float
    ) -> list[Term]:
        parts: list[Term] = []
        later = self.slices.mine[1:] if self.slices else range(0)  # each has one to end before it
        for result in self._results(batches, moment):
            place = batches[len(parts)].place
            later = self._end_slices(later, place.part)
            self._offer_to_filters(result, moment, place.slot)
            term = self._balance.combined(result.terms)
            parts.append(_detached(term))
            is_last = self._has_one_backward and len(parts) == len(batches) and not later
            self._exchange.before_backward(is_last)
            self._backward(result, term.total, scale)
            del result, term  # or their graph would last through the next forward pass
        self._end_slices(later, later.stop)
        return parts

    def _end_slices(self, later: range, reached: int) -> range:
        """Those before the slice `reached`, also if they have had no rows."""
        while later and later[0] <= reached:
            self._exchange.end_slice()
            later = later[1:]
        return later

    def _for_filters_alone(
        self, batches: list[MicroBatch], moment: StepIndex, _: float
    ) -> list[Term]:
        """Measurements need no counts, so the ranks meet afterwards, only to report the loss."""
        counted = []
        for batch in batches:
            result = self._run(batch, moment)
            self._offer_to_filters(result, moment, batch.place.slot)
            counted.append(_without_graph(result))
            del result
        if self._balance.needs_meeting:
            self._balance.meet(counted)
        return list(map(self._balance.combined, counted))

    def _offer_to_filters(self, result: TaskResult, moment: StepIndex, place: int) -> None:
        for adapter in self._filters:
            weights = self._measurements.weights(result, moment.step, place)
            adapter.offer_jacobian(as_tuple(result.output), result.targets, weights)

    def _results(self, batches: list[MicroBatch], moment: StepIndex) -> Iterator[TaskResult]:
        """One at a time. Where the ranks must meet, they have before the first is given."""
        run, balance = partial(self._run, moment=moment), self._balance
        if not balance.needs_meeting:
            yield from map(run, batches)
        elif len(batches) < 2:
            results = list(map(run, batches))
            balance.meet([result.terms for result in results])
            yield from results
        else:
            yield from self._counted_first(batches, moment)

    def _counted_first(self, batches: list[MicroBatch], moment: StepIndex) -> Iterator[TaskResult]:
        """All graphs at once may not fit in memory, so each is made twice. One term needs none."""
        modules = self._task.modules
        buffers = copy_buffers(modules)
        copies = (batch.map(partial(map_nested, Tensor.clone)) for batch in batches)
        first = self._run(next(copies), moment)
        counted = [_without_graph(first)]
        if len(first.terms) == 1:
            self._balance.meet(counted)
            yield first
            yield from (self._run(batch, moment) for batch in batches[1:])
            return
        del first
        counted += [_without_graph(self._run(batch, moment)) for batch in copies]
        self._balance.meet(counted)
        set_buffers(modules, buffers)
        self._seed(moment)
        for batch, sums in zip(batches, counted, strict=True):
            result = self._run(batch, moment)
            require_as_counted(result.terms, sums)
            yield result
            del result

    def _run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        with self.slices.running(batch, moment) if self.slices else _AS_IT_IS:
            result, scaled = self._task.run(batch, moment), self._task.forward.scaled
        if not scaled.columns:
            scaled.note_inputs(self._task.model_inputs(batch))
        self._balance.check(result)
        return result

    def _backward(self, result: TaskResult, total: Tensor, scale: float) -> None:
        if self._has_one_backward:
            if total.requires_grad:
                (total if scale == 1 else total * scale).backward()
            return
        output, targets, weights = result.output, result.targets, result.weights
        for followers in self._followers:
            loss, parameters = followers.loss, followers.parameters
            is_main = loss is self._task.loss
            own = total if is_main else pooled(loss.terms(output, targets, weights)).total
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            if own.requires_grad and trainable:
                (own * scale).backward(inputs=trainable, retain_graph=True)


def _detached(term: Term) -> Term:
    return Term(term.total.detach(), term.weight)


def _without_graph(result: TaskResult) -> dict[str, Term]:
    return {name: _detached(term) for name, term in result.terms.items()}

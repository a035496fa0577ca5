"""The forward and backward passes over this rank's micro-batches of one step."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.torch_compat import backward_hooks, with_gradient_hooks
from hpctrain.loaders.micro_batch import STAND_IN, MicroBatch
from hpctrain.loaders.nested import map_nested
from hpctrain.loaders.randomness import seed_place
from hpctrain.models.state import copy_buffers, set_buffers
from hpctrain.optim.builtin import parameters_of
from hpctrain.parallel import gradient_hooks
from hpctrain.parallel.lockstep import require_whole
from hpctrain.parallel.parallel import Number, Parallel
from hpctrain.parallel.slices import Slices
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.task import StepIndex, Task, TaskResult
from hpctrain.tasks.terms import Term, pooled
from hpctrain.train.term_weights import TermWeights, require_as_counted

# Sees each micro-batch and its result, while the result still has its graph.
AfterForward = Callable[[MicroBatch, TaskResult], None]


@dataclass(slots=True)
class RankLoss:
    """One rank's part of the loss of a global batch.

    Attributes:
        total: The sum of the weighted losses.
        weight: The sum of the weights.
        has_derivatives: Whether the loss depends on any trainable parameter.
        is_finite: False if the update holds derivatives, apart from the gradients that the ranks
            sum, that are not finite.
    """

    total: Number = 0.0
    weight: Number = 0.0
    has_derivatives: bool = False
    is_finite: bool = True


class LossGroup(NamedTuple):
    """The optimizers that follow the gradient of one loss."""

    loss: Loss
    optimizers: list[Optimizer]

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for one in self.optimizers for parameter in parameters_of(one)]


class Backpropagation:
    """Runs the task on a step's micro-batches, and leaves their gradients with `parallel`.

    Args:
        groups: The optimizers that need gradients, by the loss that they follow.
        unsummed: Those among them that use each rank's own gradient. Hooks on their parameters
            run in the backward pass, while other hooks wait for the sum over the ranks.
        slices: The handler of a step's slices, if the setting `slices` is given.
        seed: The run's seed.
        rank: This process's rank, which gives it random numbers of its own.
        is_exposed: Whether any code of the user's can reach the model and change it.

    Attributes:
        hooked: The parameters whose hooks were held back in the latest pass, for `run_hooks`.
    """

    def __init__(
        self,
        task: Task,
        groups: Sequence[LossGroup],
        parallel: Parallel,
        term_weights: TermWeights,
        *,
        unsummed: Collection[Optimizer],
        slices: Slices | None,
        seed: int,
        rank: int,
        is_exposed: bool,
    ) -> None:
        self.task, self.parallel, self.term_weights = task, parallel, term_weights
        self.slices = slices
        self.hooked: list[Tensor] = []
        self._groups, self._unsummed, self._is_exposed = groups, unsummed, is_exposed
        self._seed, self._rank = seed, rank
        self._has_one_loss = [group.loss for group in groups] == [task.loss]
        self.refresh()

    def refresh(self) -> None:
        """Take in what has been done to the optimizers and the model since the last step."""
        optimizers = [one for group in self._groups for one in group.optimizers]
        self.parallel.admit(parameter for one in optimizers for parameter in parameters_of(one))
        summed = [one for one in optimizers if one not in self._unsummed]
        self._summed = [parameter for one in summed for parameter in parameters_of(one)]
        # Only the gradient of a mean is divided after the backward pass.
        modules = self.task.modules.modules() if self.task.loss.is_mean else ()
        self._module_hooks = list(filter(None, backward_hooks(modules)))

    def run(
        self,
        batches: list[MicroBatch],
        moment: StepIndex,
        scale: float,
        after_forward: AfterForward | None = None,
    ) -> RankLoss:
        """Sum the gradients of the micro-batches' losses, times `scale`."""
        self._seed_generators(moment)
        if self._is_exposed:
            self.hooked = with_gradient_hooks(self._summed)
        if not (self.hooked or self._module_hooks):
            return self._run_passes(batches, moment, scale, after_forward)
        with (
            gradient_hooks.held_back(self.hooked),
            gradient_hooks.held_to_proportion(self._module_hooks),
        ):
            return self._run_passes(batches, moment, scale, after_forward)

    def run_hooks(self, divisor: float) -> None:
        """Run the hooks that were held back, on the ranks' sums over `divisor`. Collective."""
        sums = self.parallel.sums()
        for parameter in self.hooked:
            if parameter in sums:
                gradient = (sums[parameter] / divisor).to(parameter)
                sums[parameter].copy_(gradient_hooks.after_hooks(parameter, gradient)).mul_(divisor)

    def _seed_generators(self, moment: StepIndex) -> None:
        if self.task.draws_random_numbers:
            seed_place(self._seed, "model", moment.step - 1, self._rank)

    def _run_passes(
        self,
        batches: list[MicroBatch],
        moment: StepIndex,
        scale: float,
        after_forward: AfterForward | None,
    ) -> RankLoss:
        compiling = self.task.forward.compiler.stepping(moment.step)
        with self.parallel.passes(batches) as batches, torch.enable_grad(), compiling:
            self.parallel.start()
            if self._groups:
                parts = self._forward_and_backward(batches, moment, scale, after_forward)
            else:
                parts = self._forward_only(batches, moment, after_forward)
        if self.slices:
            self.slices.note(parts)
        total, weight = pooled(parts)[:2] if parts else (0.0, 0.0)
        self.parallel.collect()
        return RankLoss(total, weight, self.parallel.has_gradients())

    def _forward_and_backward(
        self,
        batches: list[MicroBatch],
        moment: StepIndex,
        scale: float,
        after_forward: AfterForward | None,
    ) -> list[Term]:
        """Return each micro-batch's loss, without its graph."""
        parts: list[Term] = []
        has_one_backward = self._has_one_loss and not after_forward
        slices_ahead = self.slices.mine[1:] if self.slices else range(0)
        for result in self._results(batches, moment):
            batch = batches[len(parts)]
            if slices_ahead:
                slices_ahead = self._end_slices(slices_ahead, batch.place.part)
            if after_forward:
                after_forward(batch, result)
            term = self.term_weights.combined(result.terms)
            parts.append(_detached(term))
            is_last = has_one_backward and len(parts) == len(batches) and not slices_ahead
            self.parallel.before_backward(is_last)
            if not has_one_backward:
                self._backward_by_group(result, term.total, scale)
            elif term.total.requires_grad:
                (term.total if scale == 1 else term.total * scale).backward()
            del result, term  # or their graph would last through the next forward pass
        if slices_ahead:
            self._end_slices(slices_ahead, slices_ahead.stop)
        return parts

    def _end_slices(self, ahead: range, reached: int) -> range:
        """End each slice before `reached`, even one without rows. Return those still to begin."""
        while ahead and ahead[0] <= reached:
            self.parallel.end_slice()
            ahead = ahead[1:]
        return ahead

    def _forward_only(
        self, batches: list[MicroBatch], moment: StepIndex, after_forward: AfterForward | None
    ) -> list[Term]:
        """Return each micro-batch's loss, where no optimizer needs its gradient.

        The terms' global weights then serve only to report the loss, so the ranks meet last.
        """
        counted = []
        for batch in batches:
            result = self._forward(batch, moment)
            if after_forward:
                after_forward(batch, result)
            counted.append(_without_graph(result))
            del result
        if self.term_weights.needs_meeting:
            self.term_weights.meet(counted)
        return list(map(self.term_weights.combined, counted))

    def _results(self, batches: list[MicroBatch], moment: StepIndex) -> Iterator[TaskResult]:
        """Yield one result at a time. Ranks that must meet do so before the first."""
        if not self.term_weights.needs_meeting:
            for batch in batches:
                yield self._forward(batch, moment)
        elif len(batches) < 2:
            results = [self._forward(batch, moment) for batch in batches]
            self.term_weights.meet([result.terms for result in results])
            yield from results
        else:
            yield from self._counted_first(batches, moment)

    def _counted_first(self, batches: list[MicroBatch], moment: StepIndex) -> Iterator[TaskResult]:
        """Run all micro-batches to count the terms' weights, and again to yield their results.

        All graphs at once may not fit in memory. A loss of one term needs no count.
        """
        modules = self.task.modules
        buffers = copy_buffers(modules)
        copies = map(copy_batch, batches)
        first = self._forward(next(copies), moment)
        counted = [_without_graph(first)]
        if len(first.terms) == 1:
            self.term_weights.meet(counted)
            yield first
            yield from (self._forward(batch, moment) for batch in batches[1:])
            return
        del first
        counted += [_without_graph(self._forward(batch, moment)) for batch in copies]
        self.term_weights.meet(counted)
        set_buffers(modules, buffers)
        self._seed_generators(moment)
        for batch, sums in zip(batches, counted, strict=True):
            result = self._forward(batch, moment)
            require_as_counted(result.terms, sums)
            yield result
            del result

    def _forward(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        if batch.place == STAND_IN:
            result = self._without_effect(batch, moment)
        elif self.slices:
            with self.slices.running(batch, moment):
                result = self.task.run(batch, moment)
        else:
            result = self.task.run(batch, moment)
        if self.parallel.divides_model:
            require_whole(term.total for term in result.terms.values())
        scaled = self.task.forward.scaled
        if not scaled.columns:
            scaled.note_inputs(self.task.model_inputs(batch))
        self.term_weights.check(result)
        return result

    def _without_effect(self, stand_in: MicroBatch, moment: StepIndex) -> TaskResult:
        """Run rows that count for nothing, so that this rank joins the model's collectives."""
        modules = self.task.modules
        buffers = copy_buffers(modules)
        result = self.task.run(stand_in, moment)
        for name, buffer in modules.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.data.copy_(buffers[name])  # unseen by autograd, which may have saved it
        zeros = {
            name: Term(term.total.nan_to_num() * 0, term.weight * 0, term.from_mean)
            for name, term in result.terms.items()
        }
        return result._replace(terms=zeros)

    def _backward_by_group(self, result: TaskResult, total: Tensor, scale: float) -> None:
        """Give each group's parameters the gradient of that group's loss, and of no other."""
        for group in self._groups:
            own = total
            if group.loss is not self.task.loss:
                own = pooled(self.task.terms_by(group.loss, result)).total
            trainable = [parameter for parameter in group.parameters if parameter.requires_grad]
            if own.requires_grad and trainable:
                (own * scale).backward(inputs=trainable, retain_graph=True)


def copy_batch(batch: MicroBatch) -> MicroBatch:
    """Return a copy for a pass that will be repeated, since a model may change its inputs."""
    return batch.map(partial(map_nested, Tensor.clone))


def _detached(term: Term) -> Term:
    return Term(term.total.detach(), term.weight)


def _without_graph(result: TaskResult) -> dict[str, Term]:
    return {name: _detached(term) for name, term in result.terms.items()}

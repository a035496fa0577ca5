"""The declared type for how a step turns its global batch into new weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.optim.assigned import refuse_unmet_need
from hpctrain.tasks.task import StepIndex
from hpctrain.train.gradients import Backpropagation, RankLoss


@dataclass(slots=True)
class GlobalLoss:
    """The result of evaluating a global batch. Every rank has the same numbers.

    The gradients stay in the step's `Parallel`, as sums, until the next evaluation.

    Attributes:
        value: The loss: a weighted mean over the batch, or a sum if the loss is defined as one.
        weight: The total weight of the batch's elements.
        gradient_norm: The norm of the gradient of `value`, before clipping.
        factor: The summed gradients times this number are the gradient of `value`, clipped.
        is_finite: Whether the loss and all derivatives are finite.
    """

    value: float
    weight: float
    gradient_norm: float
    factor: float
    is_finite: bool


class Update(ABC):
    """Takes the derivatives that the optimizers need, and changes the weights with them.

    A step evaluates its global batch: each rank calls `differentiate` on its own rows, and the
    ranks add up the results. If the loss is finite and has any weight, all ranks then call `apply`
    once. Otherwise the step is skipped, and what `differentiate` gave is never used.

    An update that sets `evaluates_again`, such as a line search, may change the weights and call
    `evaluate` as often as it likes, equally often on all ranks. Each call starts from the same
    rows, random numbers and buffers. It is still one step: the step's loss and the buffers that
    the model keeps are those of the first evaluation, and a request to stop or to save waits
    until `apply` has returned.

    Attributes:
        optimizers: The holders of the update's state, for schedules and checkpoints.
        backpropagation: The pass through autograd, which also knows the hooks on gradients.
        evaluates_again: Whether `apply` may call `evaluate`. The step then has to keep copies of
            its rows and buffers.
    """

    evaluates_again = False

    def __init__(self, optimizers: Sequence[Optimizer], backpropagation: Backpropagation) -> None:
        self.optimizers, self.backpropagation = optimizers, backpropagation
        self.parallel = backpropagation.parallel

    def differentiate(self, batches: list[MicroBatch], moment: StepIndex, scale: float) -> RankLoss:
        """Leave the gradients of this rank's summed loss, times `scale`, with `parallel`.

        `batches` is empty on a rank without rows. An error may be raised on one rank alone.
        """
        return self.backpropagation.run(batches, moment, scale)

    @abstractmethod
    def apply(self, loss: GlobalLoss, evaluate: Callable[[], GlobalLoss]) -> None:
        """Change the weights, in the same way on all ranks. Collective.

        `loss` is the evaluation at the present weights. `evaluate` is collective, and repeats it
        at the weights that the model has by then. Its result need not be finite.
        """

    def gather_state(self) -> None:  # noqa: B027
        """Bring state that the update has spread over the ranks to rank 0. Collective."""


class GradientStep(Update):
    """Steps torch's optimizers once, with the gradient of the global batch."""

    def apply(self, loss: GlobalLoss, evaluate: Callable[[], GlobalLoss]) -> None:
        try:
            self.parallel.update(self.optimizers, loss.factor)
        except Exception as error:
            refuse_unmet_need(self.optimizers, error)
            raise

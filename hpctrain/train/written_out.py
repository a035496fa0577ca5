"""The gradient step of the built-in MLP under a squared error, without autograd."""

from functools import cached_property

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.mlp import MLP
from hpctrain.models.mlp_backward import DenseBackward
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.train.gradients import RankLoss
from hpctrain.train.update import GradientStep


class WrittenOutStep(GradientStep):
    """Writes the MLP's gradients straight into the buffer that the ranks exchange.

    It never calls the module, so it is right only while no code of the user's can reach the model.
    A step with weights, or with several micro-batches or none, goes through autograd.
    """

    @staticmethod
    def suits(task: Task) -> bool:
        """Return whether the task is the plain squared error of a built-in MLP's output."""
        scaled = task.forward.scaled
        return (
            type(task) is Supervised
            and task.has_plain_loss
            and task.loss.name == "mse"
            and not task.forward.precision
            and isinstance(scaled.model, MLP)
            and not (scaled.layout or scaled.constraint or task.stepping.metrics)
        )

    def differentiate(self, batches: list[MicroBatch], moment: StepIndex, scale: float) -> RankLoss:
        if len(batches) != 1 or batches[0].weights[0] is not None or self._backward is None:
            return super().differentiate(batches, moment, scale)
        scaled = self.backpropagation.task.forward.scaled
        (target,) = scaled.scale_targets(batches[0].targets)
        total = self._backward(scaled.scale_inputs(batches[0].inputs), target)
        self.parallel.count_as_written()
        return RankLoss(total, target.numel(), has_derivatives=True)

    @cached_property
    def _backward(self) -> DenseBackward | None:
        """The pass, made in the first step, since a checkpoint may still freeze some layers."""
        model = self.backpropagation.task.forward.scaled.model
        assert isinstance(model, MLP)
        return model.written_out_backward(self.parallel.destinations())

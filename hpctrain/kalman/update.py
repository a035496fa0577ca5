"""The update of a run that has gathered optimizers, alone or beside torch's."""

from collections.abc import Callable, Sequence
from functools import partial

from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.kalman.adapter import GatheredAdapter
from hpctrain.kalman.observations import Observations
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.scaled import as_tuple
from hpctrain.optim.assigned import Derivative
from hpctrain.settings.definitions import Settings
from hpctrain.tasks.task import StepIndex, TaskResult
from hpctrain.train.gradients import Backpropagation, RankLoss
from hpctrain.train.update import GlobalLoss, Update


class GatheredUpdate(Update):
    """Gives Kalman filters the outputs' Jacobian, and other gathered optimizers a rank's gradient.

    Any of torch's optimizers in the same run get the summed gradient, as in a plain gradient step.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], backpropagation: Backpropagation, settings: Settings
    ) -> None:
        super().__init__(optimizers, backpropagation)
        self._adapters = [one for one in optimizers if isinstance(one, GatheredAdapter)]
        self._filters = [one for one in self._adapters if one.needs is Derivative.JACOBIAN]
        self._first_order = [one for one in self._adapters if one not in self._filters]
        weighting = backpropagation.task.weighting
        self._observations = Observations(weighting, settings.loss_shares, settings.seed)
        self._check_settings(settings)

    def differentiate(self, batches: list[MicroBatch], moment: StepIndex, scale: float) -> RankLoss:
        for adapter in self._adapters:
            adapter.discard()  # what a skipped step has left
        offer = partial(self._offer_jacobian, moment) if self._filters else None
        own = self.backpropagation.run(batches, moment, scale, after_forward=offer)
        for adapter in self._first_order:
            adapter.offer_gradient(float(own.total), float(own.weight))
        return RankLoss(
            own.total,
            own.weight,
            has_derivatives=own.has_derivatives or any(one.has_rows() for one in self._adapters),
            is_finite=all(adapter.is_finite() for adapter in self._adapters),
        )

    def apply(self, loss: GlobalLoss, evaluate: Callable[[], GlobalLoss]) -> None:
        for adapter in self._first_order:
            adapter.scale_gradient(loss.factor * loss.weight)  # they take the mean themselves
        self.parallel.update(self.optimizers, loss.factor)

    def gather_state(self) -> None:
        for adapter in self._adapters:
            adapter.gather_state()

    def _offer_jacobian(self, moment: StepIndex, batch: MicroBatch, result: TaskResult) -> None:
        weights = self._observations.weights(result, moment.step, batch.place.slot)
        outputs = as_tuple(result.output)[: len(result.targets)]
        for adapter in self._filters:
            adapter.offer_jacobian(outputs, result.targets, weights)

    def _check_settings(self, settings: Settings) -> None:
        if self._filters and self.backpropagation.task.loss.kind != "regression":
            raise InputError(
                "The Kalman filter fits squared errors of a regression. Set loss to mse."
            )
        if self._filters and settings.members > 1:
            raise InputError("The Kalman filter fits one output to each target. Remove members.")
        if settings.clip_grad and len(self._filters) == len(self.optimizers):
            raise InputError("The Kalman filter takes no clip_grad. Give it the key clip_norm.")
        if self._first_order and self.backpropagation.slices:
            raise InputError(
                f"{self._first_order[0].adapted_name} gets a gradient from each rank, so its "
                "result depends on them. With slices, use the Kalman filter or one of torch's."
            )

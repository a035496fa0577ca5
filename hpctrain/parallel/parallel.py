"""The declared type for how the ranks of a job share a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.distributed.group import Group
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.parallel.replicas import copy_from_rank_0

Number = float | Tensor  # A tensor without axes stays on its device until the step's one read.


class Parallel(ABC):
    """Places a model, sums its gradients, gives their norm, updates it and gathers its state.

    A job calls `place`, then makes its optimizers, and then makes its `Parallel`. A step calls, in
    this order:

    1. `admit_unfrozen`, and `start` inside `passes`, which lasts until step 3.
    2. For each micro-batch: the forward pass, `before_backward` and the backward pass. With the
       setting `slices`, `end_slice` stands between the passes of two slices.
    3. `collect`, or `abandon` on a rank that has failed, so that it still meets the others.
    4. `finish`, and then any of `norm` and `sums`.
    5. `update`, unless the step is skipped. Steps 1 to 4 may be repeated without it.

    Every implementation gives the update that one process gives for the sum of all ranks'
    gradients. A rank without rows adds zeros. A parameter that no rank has used is not updated.

    Between steps, new weights may still be on their way, and an optimizer's state may be spread
    over the ranks. Only the next step can use the model then. So take steps inside `stepping`, and
    put any other use between two steps inside `whole_weights` or `whole_state`.

    All ranks must call a method that is marked as collective, and in the same order.

    Attributes:
        description: How the gradients travel, for the header. None for one plain all-reduce.
        is_sharded: Whether each rank updates only its shard of the parameters.
        divides_model: Whether each rank also holds only its share of them. A pass through the
            model is then a collective, which a rank that has failed cannot `abandon`.
        runs_ahead: Whether the model starts before all of its new weights have arrived.
        seconds_alone: The time of one exchange with nothing beside it, if exchanges overlap.
        seconds_waited: The time spent so far in waiting for transfers outside `finish`.
    """

    description: str | None = None
    is_sharded = divides_model = runs_ahead = False
    seconds_alone: float | None = None
    seconds_waited = 0.0

    @classmethod
    def place(cls, module: nn.Module, device: torch.device, group: Group) -> None:
        """Put the module on the device, with rank 0's values on all ranks. Collective.

        No optimizer holds the parameters yet, so an implementation may still replace them here.
        """
        copy_from_rank_0(group, module.to(device))

    # Which parameters take part

    @property
    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The parameters whose gradients are summed."""

    @abstractmethod
    def admit(self, parameters: Iterable[Tensor]) -> None:
        """Let new parameters take part from the next step on. All ranks must give the same."""

    @abstractmethod
    def admit_unfrozen(self) -> None:
        """Make room for parameters that have become trainable on all ranks. Collective."""

    # This rank's gradients

    def passes(self, batches: list[MicroBatch]) -> AbstractContextManager[list[MicroBatch]]:
        """Return the context of a step's passes, with the micro-batches to run. Collective."""
        return nullcontext(batches)

    @abstractmethod
    def start(self) -> None:
        """Clear the gradients before a step's first forward pass."""

    def before_backward(self, is_last: bool) -> None:  # noqa: B027
        """Announce a backward pass. The last one's gradients are final, and may leave at once."""

    @abstractmethod
    def end_slice(self) -> None:
        """Keep the gradients of the slice that has ended, and clear them for the next slice."""

    @abstractmethod
    def collect(self, factor: float = 1.0) -> None:
        """Take each parameter's `.grad`, times `factor`, as this rank's part of the sum."""

    def abandon(self) -> None:
        """Take zeros as this rank's part of the sum, in place of `collect`."""
        self.collect(0.0)

    @abstractmethod
    def destinations(self) -> dict[Tensor, Tensor]:
        """Return where a pass without autograd may write each parameter's gradient, if anywhere."""

    @abstractmethod
    def count_as_written(self) -> None:
        """Stand in for `start` and `collect`, once all `destinations` have been written."""

    @abstractmethod
    def has_gradients(self) -> bool:
        """Return whether this rank has used any parameter in this step."""

    def were_weights_changed(self) -> bool:
        """Return whether the model has changed a weight in place, where an update would hide it."""
        return False

    # The sums and the update

    @abstractmethod
    def finish(self, stats: Sequence[Number], also: Tensor | None = None) -> list[float]:
        """Sum the gradients. Return the sums of `stats`, then the values of `also`. Collective.

        A step waits for its device only here, and reads all of its numbers at once.
        """

    @abstractmethod
    def norm(self) -> float:
        """Return the norm of the summed gradients, finite exactly if they all are. Collective."""

    @abstractmethod
    def sums(self) -> dict[Tensor, Tensor]:
        """Return each used parameter's summed gradient, to read or change in place. Collective."""

    @abstractmethod
    def update(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        """Step the optimizers with the summed gradients times `factor`. Collective."""

    # Weights and state between steps

    def wait_for_weights(self) -> None:  # noqa: B027
        """Wait for any weights that are still on their way."""

    def gather_state(self, everywhere: bool) -> None:  # noqa: B027
        """Make the weights and the optimizers' state whole until the next update. Collective.

        The optimizers' state is whole on rank 0, and with `everywhere` on all ranks.
        """

    def state_in_shares(self) -> AbstractContextManager[None]:
        """Do as `whole_state`, but leave a divided state where it is, as `Share`s. Collective."""
        return self.whole_state()

    def read_state(self) -> None:  # noqa: B027
        """Read this rank's part of the `InPieces` that the optimizers have loaded, if sharded."""

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Take steps inside. However they end, the weights are whole afterwards."""
        try:
            yield
        finally:
            self.wait_for_weights()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Let any code read or change the model's weights inside, on every rank. Collective."""
        self.wait_for_weights()
        yield

    @contextmanager
    def whole_state(self, everywhere: bool = False) -> Iterator[None]:
        """Let any code use the weights and the optimizers inside, as for a save. Collective.

        Changes to the optimizers need `everywhere`, and must be made on all ranks.
        """
        self.gather_state(everywhere)
        yield

"""The task of an ensemble: each row goes through another task several times."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from hpctrain.base.log import logger
from hpctrain.loaders.deferred_checks import assume
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.nested import map_nested
from hpctrain.models.scaled import Value, Values
from hpctrain.tasks.comparison import Comparison, has_one_target, of_members
from hpctrain.tasks.stepping import BatchOrigin
from hpctrain.tasks.task import ModelOutputs, StepIndex, Task, TaskResult
from hpctrain.tasks.terms import Term


class Members(Task):
    """Repeats each row `count` times in a run, so that the model draws for each member anew.

    The wrapped task sees only a larger batch. The loss `crps` and the comparisons then put the
    members of a row together again.
    """

    def __init__(self, task: Task, count: int) -> None:
        super().__init__(task.forward, task.loss, task.weighting.factors, task.stepping)
        self._task, self._count, self.criterion = task, count, task.criterion
        self.maps_inputs_to_targets = task.maps_inputs_to_targets
        self.has_plain_loss = task.has_plain_loss
        self._checks_spread = task.forward.warns
        self._shared: dict[tuple[str, str], bool] = {}

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        result = self._task.run(self._repeated(batch), moment)
        if self.weighting.is_mean:
            return result
        terms = {
            name: Term(term.total / self._count, term.weight / self._count, term.from_mean)
            for name, term in result.terms.items()
        }
        return result._replace(terms=terms)

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        found = self._task.compare(result, self._repeated(batch), tuple(map(self._repeat, true)))
        return self._folded("terms", found, batch.rows)

    def compare_predictions(
        self, result: TaskResult, batch: MicroBatch, true: Values
    ) -> dict[str, Comparison]:
        repeated = self._repeated(batch), tuple(map(self._repeat, true))
        found = self._task.compare_predictions(result, *repeated)
        return self._folded("predictions", found, batch.rows)

    def predict(
        self, batch: MicroBatch, origin: BatchOrigin, seed: int | None = None, member: int = 0
    ) -> Iterator[ModelOutputs]:
        return self._task.predict(batch, origin, seed, member)

    def initialize(self, row: MicroBatch) -> None:
        self._task.initialize(self._repeated(row))

    def rows_at_once(self, in_training: int) -> int:
        return max(1, self._task.rows_at_once(in_training * self._count) // self._count)

    def own_code(self) -> list[object]:
        return self._task.own_code()

    def model_inputs(self, batch: MicroBatch) -> Values:
        return self._task.model_inputs(batch)

    def _repeated(self, batch: MicroBatch) -> MicroBatch:
        return batch.map(self._repeat, batch.rows * self._count)

    def _repeat(self, values: Value) -> Value:
        return map_nested(partial(_repeated_rows, self._count), values)

    def _folded(self, kind: str, found: dict[str, Comparison], rows: int) -> dict[str, Comparison]:
        folded = {
            name: of_members(self.loss, one, rows, self._count)
            if self._share_a_target((kind, name), one, rows)
            else one
            for name, one in found.items()
        }
        ensembles = [one.members for one in folded.values() if one.members is not None]
        if self._checks_spread and ensembles:
            self._checks_spread = False
            if not any((one - one[:, :1]).nan_to_num().any() for one in ensembles):
                logger.warning(
                    "All members are the same in validation, so the ensemble has no spread. Let "
                    "the model draw noise in evaluation mode too, where dropout is off."
                )
        return folded

    def _share_a_target(self, key: tuple[str, str], repeated: Comparison, rows: int) -> bool:
        """Reading the answer would make a GPU wait, so it is assumed to be as last time."""
        if (is_so := has_one_target(repeated, rows, self._count)) is None:
            return False
        last = self._shared.get(key)
        self._shared[key] = bool(is_so) if last is None else assume(is_so, last)
        return self._shared[key]


def _repeated_rows(count: int, values: Tensor) -> Tensor:
    """Copy in blocks, which is several times as fast as `repeat_interleave`."""
    if not values.ndim:
        return values
    blocks = values.unsqueeze(1).expand(-1, count, *values.shape[1:])
    return blocks.contiguous().flatten(0, 1)

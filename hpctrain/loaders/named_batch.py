"""A micro-batch as the user's code gets it, with its fields by name."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from hpctrain.models.scaled import Value, Values


class NamedBatch(dict[str, Value]):
    """The fields of a micro-batch.

    Attributes:
        weights: The weights of each target that has any, whatever their field is called. Those of
            a concatenated target are repeated for its elements.
    """

    weights: Mapping[str, Tensor] = {}

    def note_weights(self, targets: Sequence[str], weights: Values) -> None:
        pairs = zip(targets, weights, strict=False)
        self.weights = {name: given for name, given in pairs if given is not None}


def weights_of(batch: Mapping[str, Value], target: str) -> Tensor | None:
    """Return a target's weights, or None if it has none, as in a plain dict."""
    return batch.weights.get(target) if isinstance(batch, NamedBatch) else None

"""How a model's output must fit its target, since torch would broadcast a mismatch in silence."""

from typing import NamedTuple

from torch import Tensor

from hpctrain.errors import InputError
from hpctrain.loaders.weights import per_row


class LabelRange(NamedTuple):
    lowest: int
    highest: int


def require_same_shape(output: Tensor, target: Tensor, only_if_broadcast: bool = False) -> None:
    """With `only_if_broadcast`, refuse just the shapes that would silently pair rows with rows."""
    if output.shape == target.shape:
        return
    if only_if_broadcast and (output.ndim == target.ndim or output.numel() != target.numel()):
        return
    advice = "Make the model return the target's shape."
    if target.shape[:1] == (1,) and output.shape == target.squeeze().shape:
        advice += " A rank may get one row, so give squeeze its axis."
    raise InputError(
        f"The model's output has shape {per_row(output.shape)} but the target has "
        f"{per_row(target.shape)}. {advice}"
    )


def labels_for(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Class numbers in the shape that cross entropy takes, or else class probabilities."""
    if scores.shape == target.shape and scores.ndim > 1 and scores.shape[1] > 1:
        return target.to(scores.dtype)
    if target.ndim == scores.ndim > 1 and target.shape[1] == 1:
        target = target.squeeze(1)
    if scores.ndim < 2 or target.shape != (len(scores), *scores.shape[2:]):
        raise InputError(
            f"The model's output has shape {per_row(scores.shape)} but the labels have "
            f"{per_row(target.shape)}. Return one score per class along the second axis."
        )
    labels = target.long()
    known = labels[labels != ignored]
    if len(known):
        require_classes(LabelRange(int(known.min()), int(known.max())), scores.shape[1])
    return labels


def require_classes(labels: LabelRange, classes: int) -> None:
    lowest, highest = labels
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"The label {lowest if lowest < 0 else highest} is out of range: the model scores "
            f"{classes} classes, so labels must run from 0 to {classes - 1}."
        )

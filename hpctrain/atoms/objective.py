"""The objective of a potential: the built-in one, or any that is called like it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.atoms.hdnnp.description import INPUTS
from hpctrain.base.errors import InputError, listing
from hpctrain.loaders.named_batch import weights_of
from hpctrain.loaders.weights import spread
from hpctrain.models.scaled import as_tuple
from hpctrain.tasks.objective_terms import Compare

_TARGETS = ("energy", "forces", "stress")


def energy_and_forces(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Compare]:
    """Return the loss terms `energy`, per atom, and `forces` and `stress` if the batch has them.

    The model takes `numbers`, `positions`, `cell`, `pbc` and `numbers:lengths`, and returns the
    terms' values in that order. The setting `weights` applies.
    """
    inputs = [batch[name] for name in INPUTS]
    if hasattr(model, "typical_stress_error"):
        # hdnnp's typical errors cancel in a mean, and tell a Kalman filter how large each kind is.
        outputs = model(*inputs, remember=True)
        factors = [*model.typical_errors**-2, model.typical_stress_error**-2]
    else:
        outputs, factors = as_tuple(model(*inputs)), [None] * len(_TARGETS)
    if lacking := [name for name in _TARGETS[len(outputs) :] if name in batch]:
        raise InputError(
            f"The model gives no {listing(lacking)}. Return energy, forces and stress in that "
            "order, or as many of them as the targets need."
        )
    atoms, terms = batch["numbers:lengths"], {}
    for name, output, factor in zip(_TARGETS, outputs, factors, strict=False):
        weights = _product(factor, weights_of(batch, name))
        if name == "energy":
            terms[name] = Compare(output.flatten() / atoms, batch[name].flatten() / atoms, weights)
        elif name in batch:
            term = _stress_term if name == "stress" else Compare
            terms[name] = term(output, batch[name], weights)
    return terms


def _product(factor: Tensor | None, weights: Tensor | None) -> Tensor | None:
    return weights if factor is None else factor if weights is None else factor * weights


def _stress_term(predicted: Tensor, target: Tensor, weights: Tensor | None) -> Compare:
    """Compare six components for each structure whose cell has a volume."""
    predicted, target = _in_voigt_order(predicted), _in_voigt_order(target)
    has_volume = ~predicted.isnan()
    weights = has_volume if weights is None else spread(weights, target.shape) * has_volume
    return Compare(predicted.where(has_volume, 0), target, weights)


def _in_voigt_order(stress: Tensor) -> Tensor:
    if stress.shape[1:] not in ((6,), (9,), (3, 3)):
        raise InputError(
            "A structure's stress must be 6 values in ASE's order or a 3 by 3 matrix, and has the "
            f"shape {list(stress.shape[1:])}. Pack it so, or take stress out of targets."
        )
    return stress if stress.shape[1] == 6 else stress.flatten(1)[:, VOIGT]

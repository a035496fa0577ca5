"""The terms of a loss as a Kalman filter's measurements: one for each element, with its weight."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.loaders.weights import spread
from hpctrain.tasks.task import TaskResult
from hpctrain.tasks.terms import Weighting


class Observations:
    """Weighs the elements of each target for a filter's update.

    `shares` says what part of a term's elements an update draws at random. The drawn elements get
    more weight, so that they stand for the rest.
    """

    def __init__(self, weighting: Weighting, shares: Mapping[str, float], seed: int) -> None:
        self._weighting, self._shares, self._seed = weighting, shares, seed

    def weights(self, result: TaskResult, step: int, place: int) -> list[Tensor]:
        """Return the weights of each target's elements, which are the same on any ranks."""
        self._require_comparisons(result)
        found = []
        members = zip(result.names, result.targets, result.weights, strict=True)
        for number, (name, target, given) in enumerate(members):
            weights = torch.ones_like(target) if given is None else spread(given, target.shape)
            factor, share = self._weighting.factor(name), self._shares.get(name, 1)
            if share > 1:  # a number for each row, and each row comes alone
                share = min(1, share / max(target.numel(), 1))
            if share < 1:
                draws = np.random.default_rng([self._seed, step, place, number]).random(
                    target.shape
                )
                weights = weights * torch.as_tensor(draws < share, device=target.device)
            found.append(weights if factor == share else weights * (factor / share))
        return found

    def _require_comparisons(self, result: TaskResult) -> None:
        names = result.names
        trained = [name for name in result.terms if self._weighting.factor(name)]
        if others := [
            name or "its loss" for name in trained if not (name in names if name else names)
        ]:
            raise InputError(
                "The Kalman filter fits outputs to targets, so the objective must give "
                f"{listing(others)} as Compare(output, target). A residual's target is zeros."
            )
        if unknown := [name for name in self._shares if name not in names]:
            name = unknown[0]
            raise InputError(
                f"loss_shares names {name!r}, which is no term. {near_choices(name, names)}"
            )

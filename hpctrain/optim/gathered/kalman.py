"""The extended Kalman filter as an optimizer. Its equations follow n2p2's."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hpctrain.base.checker import (
    NOT_NEGATIVE,
    POSITIVE,
    Boolean,
    Keys,
    Value,
    checked,
    choice,
    number,
)
from hpctrain.base.errors import InputError
from hpctrain.base.units import format_size
from hpctrain.cluster.memory import available_memory
from hpctrain.optim.gathered.base import GatheredOptimizer
from hpctrain.optim.gathered.registry import register_optimizer

if TYPE_CHECKING:
    from torch import Tensor

    from hpctrain.optim.gathered.covariance import Covariance

_FRACTION = number(above=0, at_most=1)
_RATE = number(at_least=0, at_most=100)
_KEYS = Keys(
    {
        "form": choice("fading", "standard"),
        "decoupled": Boolean,
        **dict.fromkeys(["p_initial", "p_max", "eta", "etamax"], POSITIVE),
        **dict.fromkeys(["lambda", "nu"], _FRACTION),
        **dict.fromkeys(["q0", "qmin"], NOT_NEGATIVE),
        **dict.fromkeys(["qtau", "qtau_per_epoch", "etatau", "etatau_per_epoch"], _RATE),
    },
    {
        "nue": lambda given: {"nu": given},
        "epsilon": lambda given: {"p_initial": 1 / checked("epsilon", POSITIVE, given)},
    },
)
_OWN_KEYS = {
    "fading": {"lambda", "nu"},
    "standard": {"eta", "etamax", "etatau", "etatau_per_epoch"},
}
# n2p2's recommended values. The fading form's are the attributes' defaults.
_STANDARD_DEFAULTS = {"p_initial": 100.0, "q0": 0.01, "qmin": 1e-6}
_TENFOLD = 2.302
_ASSUMED_UPDATES_PER_EPOCH = 100
# A lower ceiling damps the last digits of a close fit, and a higher one costs precision.
_P_MAX_OVER_P_INITIAL = 1e6


@register_optimizer("kalman")
class Kalman(GatheredOptimizer):
    """A Kalman filter over the parameters, in the fading-memory or the standard form.

    `step` takes one row for each predicted value: its derivative with respect to the parameters,
    and its error. The form follows from the keys that are given, and is otherwise fading.
    """

    uses_jacobian = True
    _checked_keys = _KEYS

    def initialize_defaults(self) -> None:
        self.form, self.decoupled = "fading", False
        self.p_initial = 10.0
        self.p_max: float | None = None
        self.lambda_, self.nu = 0.96, 0.9995
        self.eta, self.etamax = 0.01, 1.0
        self.q0, self.qmin = 0.0, 0.0
        self.qtau: float | None = None
        self.etatau: float | None = None
        self.qtau_per_epoch = self.etatau_per_epoch = _TENFOLD
        self._given: set[str] = set()
        self._blocks: list[int] = []
        self._updates_per_epoch = _ASSUMED_UPDATES_PER_EPOCH
        self._covariance: Covariance | None = None
        self._of_the_team: list[np.ndarray] = []  # all strips, until the next update

    def set_hyperparameter(self, key: str, value: Value) -> None:
        super().set_hyperparameter(key, value)
        self._given.add(key)

    def validate(self) -> None:
        given = self._given
        if "form" not in given and given & _OWN_KEYS["standard"]:
            self.form = "standard"
        for form, keys in _OWN_KEYS.items():
            if form != self.form and given & keys:
                reason = min(given & _OWN_KEYS[self.form], default=f"form={self.form}")
                raise InputError(
                    f"{min(given & keys)} belongs to the {form} form of the Kalman filter, but "
                    f"{reason} asks for the {self.form} form. Keep the keys of one form."
                )
        for rate in ("qtau", "etatau"):
            if {rate, f"{rate}_per_epoch"} <= given:
                raise InputError(f"Give either {rate} or {rate}_per_epoch, not both.")
        if self.form == "standard":
            for key in _STANDARD_DEFAULTS.keys() - given:
                setattr(self, key, _STANDARD_DEFAULTS[key])
        if self.p_max is not None and self.p_max < self.p_initial:
            raise InputError(f"p_max must be at least p_initial, which is {self.p_initial:g}.")

    def update(
        self, parameters: np.ndarray, gradients: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> None:
        covariance = self._covariance or self._start(len(parameters))
        self._of_the_team = []
        q = self.state.get("q", self.q0)
        noise, growth, scheduled = self._scheduled()
        parameters += covariance.absorb(
            gradients, losses, weights, noise=noise, growth=growth, drift=q
        )
        if self.p_max or self.form == "fading":
            covariance.limit(self.p_max or self.p_initial * _P_MAX_OVER_P_INITIAL)
        if q > self.qmin:
            q *= math.exp(-self._per_update(self.qtau, self.qtau_per_epoch))
        self.state.update(scheduled, q=q)

    @property
    def noise(self) -> float:
        """The variance that the next update takes an error of weight 1 to have."""
        return self._scheduled()[0]

    def uncertainty(self, rows: "Tensor") -> "Tensor":
        """Return the covariance of the predictions with these Jacobian rows. On the root only."""
        return (self._covariance or self._start(rows.shape[1])).seen_through(rows)

    def covariance(self) -> np.ndarray | None:
        """Return a copy of the n-by-n covariance, which the root has from the first update on."""
        return None if self._covariance is None else self._covariance.dense()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict() | {"form": self.form}
        if self._covariance is not None:
            saved["blocks"] = list(self._covariance.blocks)
            saved["covariance"] = self._of_the_team if self._team else self._covariance.copied()
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved.get("form", self.form) != self.form:
            raise InputError(
                f"The saved Kalman filter has form={saved['form']}. Set that, or start afresh."
            )
        super().load_state_dict(saved)
        self._covariance = None
        if (self._team or self._is_root) and "blocks" in saved:
            from hpctrain.optim.gathered.covariance import Covariance

            blocks = list(saved["blocks"])
            _require_same_blocks(
                blocks, (self._blocks or blocks) if self.decoupled else [self._size]
            )
            self._covariance = Covariance(blocks, self.p_initial, self._team)
            self._covariance.load(saved.get("covariance", ()))
            self._of_the_team = saved["covariance"] if self._team and self._is_root else []

    def _gather_state(self) -> None:
        if self._team and self._covariance is not None:
            self._of_the_team = self._covariance.copied()

    def _plan(self, layers: list[int], updates_per_epoch: int | None) -> None:
        blocks = layers if self.decoupled else [sum(layers)]
        if self._covariance is None:
            _require_memory(blocks, layers)
        else:
            _require_same_blocks(self._covariance.blocks, blocks)
        per_epoch = sorted(key for key in self._given if key.endswith("_per_epoch"))
        if per_epoch and updates_per_epoch is None:
            raise InputError(
                f"{per_epoch[0]} needs prepare(sizes, updates_per_epoch) before the first step. "
                f"Call that, or give {per_epoch[0].removesuffix('_per_epoch')} for each update."
            )
        self._blocks = blocks
        self._updates_per_epoch = updates_per_epoch or _ASSUMED_UPDATES_PER_EPOCH

    def _start(self, size: int) -> "Covariance":
        from hpctrain.optim.gathered.covariance import Covariance

        if not self._blocks:
            if self.decoupled:
                raise InputError(
                    "A decoupled Kalman filter needs its layers' sizes. "
                    "Call prepare(sizes) before the first step."
                )
            self._plan([size], None)
        self._covariance = Covariance(self._blocks, self.p_initial, self._team)
        return self._covariance

    def _scheduled(self) -> tuple[float, float, dict[str, float]]:
        """Return the next update's noise and growth, and the state after it."""
        if self.form == "fading":
            memory = self.state.get("lambda", self.lambda_)
            return memory, 1 / memory, {"lambda": self.nu * memory + 1 - self.nu}
        eta = self.state.get("eta", self.eta)
        if eta < self.etamax:
            eta *= math.exp(self._per_update(self.etatau, self.etatau_per_epoch))
        return 1 / eta, 1.0, {"eta": eta}

    def _per_update(self, rate: float | None, rate_per_epoch: float) -> float:
        return rate_per_epoch / self._updates_per_epoch if rate is None else rate


def _require_same_blocks(saved: list[int], wanted: list[int]) -> None:
    if saved != wanted:
        raise InputError(
            f"The Kalman filter's covariance has blocks of {saved} weights, not {wanted}. "
            "Keep the model and the key decoupled as they were, or start afresh."
        )


def _require_memory(blocks: list[int], layers: list[int]) -> None:
    from hpctrain.optim.gathered.covariance import stored_bytes

    # Saving or loading a checkpoint holds a second copy.
    needed, available = stored_bytes(blocks), available_memory()
    if 2 * needed <= available:
        return
    advice = "Use a smaller model, or adam."
    if 2 * stored_bytes(layers) <= available:
        advice = (
            "Add decoupled=true, which keeps one block for each layer and takes "
            f"{format_size(stored_bytes(layers))}, or use adam."
        )
    elif len(layers) > 1:
        advice = f"Even with decoupled=true it takes {format_size(stored_bytes(layers))}. {advice}"
    else:
        advice = f"With several layers, decoupled=true takes less. {advice}"
    raise InputError(
        f"The Kalman filter's covariance for {sum(layers):,} weights takes {format_size(needed)}, "
        f"and as much again for a checkpoint, but {format_size(available)} of memory is "
        f"available. {advice}"
    )

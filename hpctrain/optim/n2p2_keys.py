"""Translates the optimizer keys of an n2p2 or RuNNer input.nn into optimizer lines."""

from collections.abc import Mapping

from hpctrain.base.keyword_file import KeywordFile

_OF_BOTH_FORMS = {
    "kalman_epsilon": "epsilon",
    "kalman_q0": "q0",
    "kalman_qtau": "qtau_per_epoch",
    "kalman_qmin": "qmin",
}
_STANDARD = {"kalman_eta": "eta", "kalman_etatau": "etatau_per_epoch", "kalman_etamax": "etamax"}
_FADING = {"kalman_lambda": "lambda", "kalman_nu": "nu"}
_ADAM = {
    "gradient_adam_eta": "lr",
    "gradient_adam_beta1": "beta1",
    "gradient_adam_beta2": "beta2",
    "gradient_adam_epsilon": "eps",
}
PREFIXES = (
    "kalman_",
    "gradient_",
    "optmode_",
    "steepest_descent",
    "updater_type",
    "update_strategy",
)


def translated(file: KeywordFile) -> list[str]:
    """Return one line, one for each element if the file asks, or none if it has no such keys."""
    if not (optimizer := _optimizer(file)):
        return []
    is_per_element = _choice(file, "update_strategy", {0: "combined", 1: "each"}) == "each"
    is_per_element = is_per_element or bool(file.switched_on("element_decoupled_kalman"))
    count = len(file.needed("elements").words) if is_per_element else 1
    return [f"optimizer {number} {optimizer}" for number in range(1, count + 1)]


def _optimizer(file: KeywordFile) -> str | None:
    kind = _choice(file, "updater_type", {0: "gradient", 1: "kalman"}) or _runner_kind(file)
    if kind == "steepest descent":
        return _with_keys("sgd", file, {"steepest_descent_step_energy_short": "lr"})
    if kind == "gradient":
        if _choice(file, "gradient_type", {0: "fixed step", 1: "adam"}) == "adam":
            return _with_keys("adam", file, _ADAM)
        return _with_keys("sgd", file, {"gradient_eta": "lr"})
    keys = {line.key for line in file.lines}
    if not (kind or any(key.startswith("kalman_") for key in keys)):
        return None
    implied = "standard" if keys & _STANDARD.keys() and not keys & _FADING.keys() else "fading"
    form = _choice(file, "kalman_type", {0: "standard", 1: "fading"}) or implied
    own = _STANDARD if form == "standard" else _FADING
    if form == "standard" and "kalman_eta" in keys and not keys >= _STANDARD.keys():
        # n2p2 holds eta unless it has both keys for the growth.
        held = file.needed("kalman_eta").number()
        return _with_keys(f"kalman form={form} eta={held!r} etamax={held!r}", file, _OF_BOTH_FORMS)
    return _with_keys(f"kalman form={form}", file, _OF_BOTH_FORMS | own)


def _runner_kind(file: KeywordFile) -> str | None:
    """Return the optimizer that RuNNer's keys name for energies and forces."""
    kind = None
    for key in ("optmode_short_energy", "optmode_short_force"):
        chosen = _choice(file, key, {1: "kalman", 3: "steepest descent"})
        if kind and chosen not in (None, kind):
            raise file.needed(key).refusal("Energies and forces take the same optimizer.")
        kind = kind or chosen
    return kind


def _choice(file: KeywordFile, key: str, meanings: Mapping[int, str]) -> str | None:
    if not (line := file.get(key)):
        return None
    if line.whole() not in meanings:
        choices = " or ".join(f"{number} ({meaning})" for number, meaning in meanings.items())
        raise line.refusal(f"hpctrain has only {choices}.")
    return meanings[line.whole()]


def _with_keys(start: str, file: KeywordFile, names: Mapping[str, str]) -> str:
    given = ((name, file.get(key)) for key, name in names.items())
    return " ".join([start, *(f"{name}={line.number()!r}" for name, line in given if line)])

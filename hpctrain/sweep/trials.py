"""The settings of each trial, and their check."""

from collections.abc import Callable
from typing import Any, TypeVar

from hpctrain.errors import InputError
from hpctrain.optim.kinds import keys_of
from hpctrain.optim.lines import OptimizerLine, parse_optimizers, with_option
from hpctrain.settings.checking import make_settings, overlaid
from hpctrain.settings.schema import Settings
from hpctrain.settings.user_code import find
from hpctrain.sweep.definition import Sweep
from hpctrain.sweep.folder import trial_name

T = TypeVar("T")
_CLASSIFYING = ("cross_entropy", "bce")
_REGRESSING = ("mse", "mae", "huber")


def settings_of(sweep: Sweep, number: int) -> Settings:
    values = sweep.values(number)
    given = overlaid(sweep.settings, {key: v for key, v in values.items() if "." not in key})
    given = {"report": False, **given, "out": str(sweep.out / trial_name(number))}
    lines = sweep.optimizer_files.get(str(given.get("optimizer_file")))
    if lines and "optimizer" not in given:
        given |= {"optimizer": lines, "optimizer_file": None}
    if arguments := dict(_under("model_args.", values)):
        given = overlaid(given, {"model_args": arguments})
    settings = make_settings(given)
    if not (options := _under("optimizer.", values)):
        return settings

    def with_options() -> list[str]:
        lines: Any = settings.optimizer
        for key, value in sorted(options, key=lambda option: "." in option[0]):  # N.KEY wins
            index, _, name = key.rpartition(".")
            lines = with_option(lines, name, value, int(index) if index else None)
        return lines

    lines = _knowing_own_optimizers(settings, with_options)
    return settings.model_copy(update={"optimizer": lines[0] if len(lines) == 1 else lines})


def check_trials(sweep: Sweep) -> None:
    """All that can be found without opening the data or building a model."""
    parsed: dict[str, list[OptimizerLine]] = {}
    for number in range(sweep.count):
        try:
            settings = settings_of(sweep, number)
            if (text := str(settings.optimizer)) not in parsed:
                parsed[text] = _optimizers(settings)
            _require_score(settings, parsed[text], sweep.metric)
        except InputError as error:
            values = ", ".join(f"{key}={value}" for key, value in sweep.values(number).items())
            raise InputError(f"In trial {number} ({values}): {error}") from None
    optimizers = (line for lines in parsed.values() for line in lines)
    if "lr" in sweep.keys and not any(map(_takes_lr, optimizers)):
        raise InputError(
            "Sweeping lr has no effect, since each optimizer has its own or takes none. "
            "Sweep optimizer.lr, or another optimizer.KEY."
        )


def _under(prefix: str, values: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key.removeprefix(prefix), v) for key, v in values.items() if key.startswith(prefix)]


def _optimizers(settings: Settings) -> list[OptimizerLine]:
    return _knowing_own_optimizers(settings, lambda: parse_optimizers(settings.optimizer))


def _knowing_own_optimizers(settings: Settings, parse: Callable[[], T]) -> T:
    """A model's file may register an optimizer, and is imported only if that could matter."""
    try:
        return parse()
    except InputError as unknown:
        if settings.model == "mlp":
            raise
        try:
            find("model", settings.model)
        except InputError as error:
            raise InputError(f"{unknown} {error}") from None
    return parse()


def _takes_lr(line: OptimizerLine) -> bool:
    return "lr" in keys_of(line.kind).rules and "lr" not in line.options


def _require_score(settings: Settings, optimizers: list[OptimizerLine], metric: str | None) -> None:
    if not settings.train:
        raise InputError("Set train to HDF5 files, folders or patterns.")
    if (metric or "valid_").startswith("valid_") and not (
        settings.valid or settings.valid_fraction
    ):
        raise InputError("There is no validation data to rank by. Set valid or valid_fraction.")
    if any(line.loss_function for line in optimizers):
        return
    if metric == "valid_accuracy" and settings.loss in _REGRESSING:
        raise InputError(f"The loss {settings.loss} gives no accuracy. Set metric to valid_rmse.")
    if metric in ("valid_rmse", "valid_mae", "valid_r2") and settings.loss in _CLASSIFYING:
        raise InputError(f"The loss {settings.loss} gives no {metric}. Set metric to accuracy.")

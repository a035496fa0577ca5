"""Which optimizers get the setting `lr`, and where that rate may not be what the user meant."""

import inspect
from typing import Any

from torch.optim import LBFGS

from hpctrain.base.log import logger
from hpctrain.optim.spec_parser import SOAP_LR, OptimizerLine
from hpctrain.settings.definitions import Settings, is_set


def rate_parameter(factory: Any) -> inspect.Parameter | None:
    """Return a factory's parameter for the setting `lr`. That of L-BFGS means something else."""
    if isinstance(factory, type) and issubclass(factory, LBFGS):
        return None
    try:
        return inspect.signature(factory).parameters.get("lr")
    except ValueError:  # it has no signature
        return None


def warn_of_unsuited_rate(line: OptimizerLine, settings: Settings, updates: int | None) -> None:
    """Warn about a line that has no rate of its own. `updates` are those of an epoch."""
    if not line.takes_lr:
        return
    if line.kind == "soap" and settings.lr == SOAP_LR and not settings.schedule:
        warmup = f" --warmup {updates * settings.epochs // 20}" if updates else ""
        logger.warning(
            f"soap's rate of {SOAP_LR} leaves a noisy model unless it decays. Add "
            f"--schedule cosine cooldown=all --batch_step true{warmup}."
        )
    if line.factory is None:
        return
    parameter, is_chosen = rate_parameter(line.factory), is_set(settings, "lr")
    if parameter is None and is_chosen:
        logger.warning(f"The setting lr does not reach {line.kind}. Put lr=... into its line.")
    own = parameter and parameter.default
    if isinstance(own, int | float) and own != settings.lr and not is_chosen:
        logger.warning(
            f"{line.kind} gets the setting lr, which is {settings.lr:g}, but its own default is "
            f"{own:g}. Put the rate that you want into its line, as in lr={own:g}."
        )

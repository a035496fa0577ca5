"""Turns a DeepChem model into the settings that it stands for."""

from collections.abc import Mapping

from hpctrain.base.errors import InputError
from hpctrain.integrations.deepchem.model import DeepChemModel
from hpctrain.settings.checking import overlaid
from hpctrain.settings.definitions import Settings
from hpctrain.settings.values import is_object

_FIXED_BY_THE_MODEL = (
    "loss",
    "objective",
    "loss_weights",
    "members",
    "constraint",
    "reduction",
    "standardize",
    "nan_as_missing",
)


def with_deepchem_model(given: Mapping[str, object]) -> Mapping[str, object]:
    """Replace a TorchModel by its module, its objective and its optimizer's defaults."""
    model = DeepChemModel(given["model"])
    # A saved run names the objects that it was given, and these take their places.
    is_saved = any(map(is_object, given.values()))
    given = {name: value for name, value in given.items() if not is_object(value)}

    def is_changed(name: str) -> bool:
        return given.get(name) not in (None, False, Settings.model_fields[name].default)

    if name := next(filter(is_changed, _FIXED_BY_THE_MODEL), None):
        raise InputError(
            f"A DeepChem model prepares its batches and has its loss, so {name} cannot be set. To "
            "train its module in another way, give that: .model."
        )
    own: dict[str, object] = {"batch_size": model.batch_size}
    if not (given.get("optimizer") or given.get("optimizer_file")):
        has_rate = is_changed("lr") if is_saved else given.get("lr") is not None
        if has_rate and given["lr"] != model.optimizer.defaults.get("lr"):
            raise InputError(
                "A DeepChem model's optimizer has its own rate. Give the model learning_rate, or "
                "set optimizer as well as lr."
            )
        own["optimizer"] = model.optimizer
        if model.scheduler and not given.get("schedule"):
            own |= {"schedule": model.scheduler, "batch_step": True}
    chosen = {name: value for name, value in given.items() if value is not None}
    return overlaid(own, chosen | {"model": model.module, "objective": model})

"""The units in which a run was trained."""

from hpctrain.loaders.schema import place_of
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings


def unit_of(field: str, settings: Settings, scaled: ScaledModel) -> str | None:
    """Return the unit that the training files gave an input or a target, if any."""
    for role, names in (("input", settings.inputs), ("target", settings.targets)):
        if field in names:
            return scaled.fields.get(place_of(role, names.index(field)), {}).get("units")
    return None

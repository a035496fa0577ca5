"""The units in which a run was trained."""

from hpctrain.base.errors import InputError
from hpctrain.data.sources.units import are_same_unit
from hpctrain.loaders.schema import StoredMetadata, place_of
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings


def unit_of(field: str, settings: Settings, scaled: ScaledModel) -> str | None:
    """Return the unit that the training files gave an input or a target, if any."""
    return _unit_in(scaled.fields, field, settings)


def require_trained_units(data: StoredMetadata, settings: Settings, scaled: ScaledModel) -> None:
    """Refuse data in other units than those of a potential's cutoffs and reference energies."""
    for field in ("positions", "energy"):
        trained, given = unit_of(field, settings, scaled), _unit_in(data, field, settings)
        if trained and given and not are_same_unit(trained, given):
            raise InputError(
                f"The potential was trained with {field} in {trained}, and the data has {given}. "
                "Pack the data in the potential's units, with --units."
            )


def _unit_in(fields: StoredMetadata, field: str, settings: Settings) -> str | None:
    for role, names in (("input", settings.inputs), ("target", settings.targets)):
        if field in names:
            return fields.get(place_of(role, names.index(field)), {}).get("units")
    return None

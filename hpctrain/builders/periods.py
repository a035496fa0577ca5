"""Turns the settings `period` and `valid_period` into the periods that files are opened with."""

from hpctrain.base.errors import InputError
from hpctrain.data.periods import Period
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import are_paths


def period_of(
    settings: Settings, name: str, data: object, frame: int | None = None
) -> Period | None:
    """Return the period of the setting `name`, if it is set, and refuse data that is no paths."""
    if not (dates := getattr(settings, name)):
        return None
    if not are_paths(data):
        raise InputError(
            f"{name} applies to files that are given as paths, and not to this "
            f"{type(data).__name__}. Give paths, or open a ShardedDataset with the option period."
        )
    return Period(dates[0], dates[1], name, frame)


def period_of_starts(settings: Settings, data: object) -> Period | None:
    """Return the period of predictions, in which each forecast's last input frame must lie."""
    last_input = (settings.window[0] - 1) * settings.dilation if settings.window else None
    return period_of(settings, "period", data, last_input)

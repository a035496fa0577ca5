"""Refuses a rollout that would read the future of what it forecasts from the data."""

from dataclasses import replace

from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.sources.overlap import shares_values
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs


def require_unseen_future(data: ShardedDataset, settings: Settings) -> None:
    """Refuse an input that is not fed back, but holds values of a target after the first window.

    The targets are looked up in the inputs' files, since data to predict on is opened without them.
    """
    table, fed = data.reader.table, fed_inputs(settings)
    file, group = next(((f, g) for f, g in table.catalog.groups if g.rows), (None, None))
    if file is None or group is None:
        return
    first_frames = (settings.window[0] - 1) * settings.dilation + 1
    for index, name in enumerate(settings.inputs):
        if index in fed or name not in table.outputs:
            continue
        field, home = table.outputs[name].field, group.columns[table.outputs[name].column].home
        path = home[1] if home and not field.constant else file.path
        for target in settings.targets:
            if target in settings.constants:
                continue
            forecast = data.fields.get(target) or replace(field, path=target, constant=False)
            if shares_values(path, field, forecast, first_frames):
                raise InputError(
                    f"The input {name!r} holds values of the target {target!r}, so a rollout would "
                    f"read their future from the data. Give {target!r} as an input, which is then "
                    f"fed back, and slice {name!r} so that it leaves those values out. A run "
                    "that was trained with such a rollout has seen its answers, so train anew."
                )

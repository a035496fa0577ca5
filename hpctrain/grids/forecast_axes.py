"""The start times, leads and valid times of forecasts, as coordinates for a file of them."""

import numpy as np

from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import times_at
from hpctrain.data.sources.axes import Axis
from hpctrain.settings.definitions import Settings


def forecast_axes(data: ShardedDataset, settings: Settings) -> tuple[Axis, Axis, list[Axis]]:
    """Return the axis of the starts, the axis of the leads, and further coordinates along them.

    A forecast starts at the time of its last input frame. If those times do not rise, as with
    several trajectories, the starts are only counted, and their times are a further coordinate.
    """
    frames_in, frames_out = settings.window
    leads = settings.dilation * np.arange(1, settings.rollout * frames_out + 1)
    lead = Axis("lead", "", leads, {"long_name": "time steps ahead"})
    if not (times := times_at(data, (frames_in - 1) * settings.dilation)):
        return Axis("start"), lead, []
    time = times.axis._replace(values=_rounded_like(times.values, times.axis))
    start, further = time, []
    if times.trajectories.any() and not (np.diff(times.values) > 0).all():
        start, further = Axis("start"), [time, Axis("trajectory", "", times.trajectories, {})]
    if times.interval:
        name = "forecast_time" if time.name == "valid_time" else "valid_time"
        ahead = _rounded_like(times.values[:, None] + leads * times.interval, times.axis)
        units = {
            key: time.attributes[key] for key in ("units", "calendar") if key in time.attributes
        }
        further.append(Axis(name, "", ahead, units))
    return start, lead, further


def _rounded_like(times: np.ndarray, source: Axis) -> np.ndarray:
    """Round times to whole numbers if the source has those, after their conversion to seconds."""
    is_whole = source.values is not None and source.values.dtype.kind in "iu"
    if is_whole and np.allclose(times, times.round(), 0, 1e-4):
        return times.round().astype(np.int64)
    return times

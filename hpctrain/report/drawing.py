"""Draws Matplotlib figures as inline SVG, without pyplot or any effect on the host program."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hpctrain.report.page import one_line

BLUE, ORANGE, GREEN, GREY = "#2a6fb0", "#e07b22", "#3a9a6b", "#9aa3ad"
COLOURS = (BLUE, ORANGE, GREEN, "#c2434f", "#8560b0")

MOST_POINTS = 2000  # of one curve
_LARGEST = 1e100  # beyond this, an axis's own arithmetic may overflow
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a $ in a user's name is a $
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.titley": 1.0,  # fixed, since finding room for a title measures every label
    "grid.color": "#e8ebee",
    "xtick.color": "#555d66",
    "ytick.color": "#555d66",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@contextmanager
def styled() -> Iterator[None]:
    """Apply the page's style within the block, and leave the host program's style as it was."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        yield


def new_axes(x_label: str, y_label: str, width: float = 5.0, height: float = 3.0) -> Axes:
    """Make a figure with one axes and fixed margins, since a layout engine draws all twice."""
    left, bottom = 0.85 / width, 0.5 / height
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left, bottom, 1 - left - 0.25 / width, 1 - bottom - 0.28 / height))
    axes.set(xlabel=shortened(x_label, 60), ylabel=shortened(y_label, 40))
    axes.locator_params(nbins=6)
    return axes


def legend_above(axes: Axes, reverse: bool = False) -> None:
    """Put the legend in one row above the plot, where it hides no data."""
    spacing = {"columnspacing": 1, "handlelength": 1.1, "handletextpad": 0.4}
    axes.legend(loc=(0, 1), ncols=8, reverse=reverse, **spacing)


def whole_ticks(axis: Axis) -> None:
    """Put ticks only at whole numbers, for epochs and ranks."""
    axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def log_if_wide(
    axes: Axes, which: str, values: np.ndarray, ratio: float = 10, ticks: int = 8
) -> None:
    """Use a log scale if all values are positive and span at least `ratio`."""
    known = values[np.isfinite(values)]
    if not known.size or known.min() <= 0 or known.max() < ratio * known.min():
        return
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    decades = np.log10(known.max()) - np.log10(known.min())
    steps = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3))
    subs = next((subs for subs in steps if len(subs) * decades <= ticks), (1,))
    axis.set_major_locator(LogLocator(subs=subs, numticks=ticks + 2))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def numbers(values: Sequence[float | None]) -> np.ndarray:
    """Return an array with NaN, which leaves a gap, for missing and undrawable values."""
    found = np.array(values, dtype=float)
    return np.where(np.abs(found) < _LARGEST, found, np.nan)


def thinned(values: np.ndarray, most: int) -> np.ndarray:
    """Return the indices of about `most` points that keep a curve's ends and its spikes."""
    if len(values) <= most:
        return np.arange(len(values))
    size = -(-2 * len(values) // most)
    stretches = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    starts = np.arange(len(stretches)) * size
    lows = starts + np.nan_to_num(stretches, nan=np.inf).argmin(1)
    highs = starts + np.nan_to_num(stretches, nan=-np.inf).argmax(1)
    return np.unique(np.r_[0, lows, highs, len(values) - 1])


def plot_by_epoch(axes: Axes, values: np.ndarray, colour: str, label: str | None = None) -> None:
    """Plot one value for each epoch from 1, thinned if there are many."""
    kept = thinned(values, MOST_POINTS)
    marker = "o" if len(values) == 1 else None
    axes.plot(kept + 1, values[kept], marker=marker, color=colour, label=label)


def shortened(text: str, most: int) -> str:
    """Return one line of at most `most` characters, cut in its middle if need be."""
    line = one_line(text)
    return line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}"


def to_svg(axes: Axes) -> Markup:
    """Render the axes' figure as an SVG element for a page."""
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()
    return Markup(svg[svg.index("<svg") :])  # matplotlib has escaped the text in it

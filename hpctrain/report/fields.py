"""Figures of fields: truth, prediction, error and members, and the scores against lead time."""

import math

import numpy as np
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpctrain.base.scores import by_lead
from hpctrain.report import drawing
from hpctrain.report.page import Record

_MOST_FIELDS = 12
_MOST_MARKED_LEADS = 30
_COLOURS = {
    "RMSE": drawing.BLUE,
    "Persistence": drawing.GREY,
    "CRPS": drawing.GREEN,
    "Spread": drawing.ORANGE,
}


def errors_by_lead(latest: Record) -> dict[str, Markup]:
    figures = {}
    for name, curves in list(by_lead(latest).items())[:_MOST_FIELDS]:
        of_ensemble = "Spread" in curves
        axes = drawing.new_axes("Steps ahead", name if of_ensemble else f"RMSE of {name}")
        legends = {"RMSE": "RMSE of the mean" if of_ensemble else "Model"}
        for label, scores in curves.items():
            axes.plot(
                np.arange(1, len(scores) + 1),
                drawing.numbers(scores),
                marker="o" if len(scores) <= _MOST_MARKED_LEADS else None,
                markersize=3,
                color=_COLOURS[label],
                label=legends.get(label, label),
            )
        axes.set_ylim(bottom=0)
        drawing.whole_ticks(axes.xaxis)
        drawing.legend_above(axes)
        figures[name] = drawing.to_svg(axes)
    return figures


def calibration_sentence(latest: Record, settings: Record) -> str | None:
    """Say how to read the spread against the error, if the run has a spread by lead."""
    members = settings.get("members", 1)
    if members == 1 or not any("Spread" in curves for curves in by_lead(latest).values()):
        return None
    return (
        f"With {members} members, a calibrated ensemble's spread is "
        f"{math.sqrt(members / (members + 1)):.2f} times the RMSE of its mean. With less spread it "
        "is too sure of itself."
    )


def maps(comparison: Record) -> list[tuple[str, int | None, Markup]]:
    """Return the name, the lead that is shown, and a figure, for each field or component."""
    found = []
    for name, shown in comparison.get("maps", {}).items():
        true = drawing.numbers(shown["true"])
        predicted, *members = (
            np.where(np.isnan(true), np.nan, drawing.numbers(values))
            for values in (shown["predicted"], *shown.get("members", ()))
        )
        if np.isfinite(predicted).any():
            draw = _lines if len(true) == 1 else _pictures
            found.append((name, shown["lead"], draw(true, predicted, members, shown)))
    return found


def _pictures(
    true: np.ndarray, predicted: np.ndarray, members: list[np.ndarray], shown: Record
) -> Markup:
    """Draw truth, prediction and members on one colour scale, and the error on one around 0."""
    rows = 1 + math.ceil(len(members) / 3)
    figure, error = Figure(figsize=(10.5, 3.1 * rows)), predicted - true
    spanned = np.ma.masked_invalid([true, *members])  # Members are meant to stray from the truth.
    low, high, worst = spanned.min(), spanned.max(), np.nanmax(np.abs(error)) or 1
    panels = [
        ("True", true, "viridis", low, high),
        ("Mean" if members else "Predicted", predicted, "viridis", low, high),
        ("Error", error, "RdBu_r", -worst, worst),
        *((f"Member {n}", one, "viridis", low, high) for n, one in enumerate(members)),
    ]
    down, across = _axes_of(shown, true.shape)
    is_from_below = down["rises_upwards"] and down["values"][0] < down["values"][-1]
    aspect = float(np.clip(1, true.shape[1] / true.shape[0] / 4, 4 * true.shape[1] / true.shape[0]))
    for number, (title, values, colours, lowest, highest) in enumerate(panels):
        row, column = divmod(number, 3)
        left, bottom = 0.065 + 0.315 * column, (rows - 1 - row + 0.16) / rows
        axes = figure.add_axes((left, bottom, 0.22, 0.74 / rows), title=_with_units(title, shown))
        image = axes.imshow(
            values,
            colours,
            vmin=lowest,
            vmax=highest,
            aspect=aspect,
            interpolation="none",
            origin="lower" if is_from_below else "upper",
        )
        axes.grid(False)
        _mark(axes.xaxis, across)
        _mark(axes.yaxis, down)
        if column:
            axes.set(ylabel="", yticklabels=[])
        bar = figure.add_axes((left + 0.228, bottom + 0.05 / rows, 0.01, 0.64 / rows))
        figure.colorbar(image, bar)
    return drawing.to_svg(axes)


def _lines(
    true: np.ndarray, predicted: np.ndarray, members: list[np.ndarray], shown: Record
) -> Markup:
    along = _axes_of(shown, true.shape)[-1]
    axes = drawing.new_axes(along["label"], shown.get("units", ""), width=10.5)
    for number, values in enumerate(members):
        legend = None if number else "Members"
        axes.plot(along["values"], values[0], color=drawing.GREY, linewidth=0.7, label=legend)
    curves = {"True": true, "Mean" if members else "Predicted": predicted}
    for (label, values), colour in zip(curves.items(), drawing.COLOURS, strict=False):
        axes.plot(along["values"], values[0], color=colour, label=label)
    axes.set_position((0.07, 0.17, 0.41, 0.73))
    drawing.legend_above(axes)
    errors = axes.figure.add_axes(
        (0.57, 0.17, 0.41, 0.73), title=_with_units("Error", shown), xlabel=axes.get_xlabel()
    )
    errors.plot(along["values"], (predicted - true)[0], color=drawing.GREY)
    return drawing.to_svg(axes)


def _axes_of(shown: Record, shape: tuple[int, ...]) -> list[Record]:
    """Return a map's axes. Runs of earlier releases stored none, so their pixels are counted."""
    return shown.get("axes") or [
        {"label": "Pixel", "values": range(side), "rises_upwards": False} for side in shape
    ]


def _with_units(title: str, shown: Record) -> str:
    return f"{title} ({drawing.shortened(shown['units'], 24)})" if shown.get("units") else title


def _mark(axis: Axis, described: Record) -> None:
    """Label a picture's axis, and put ticks at round coordinates, however the pixels are spaced."""
    values = np.array(described["values"], float)
    order = values.argsort()
    is_whole = bool((values == values.round()).all())
    locator = MaxNLocator(4, integer=is_whole, steps=[1, 2, 5, 10])
    ticks = np.array(locator.tick_values(values.min(), values.max()))
    ticks = ticks[(ticks >= values.min()) & (ticks <= values.max())]
    axis.set_ticks(np.interp(ticks, values[order], order), [f"{tick:.7g}" for tick in ticks])
    axis.set_label_text(drawing.shortened(described["label"], 40))

"""Figures of fields: truth, prediction and error side by side, and the error against lead time."""

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from hpctrain.base.scores import by_lead
from hpctrain.report import drawing
from hpctrain.report.page import Record

_MOST_FIELDS = 12
_MOST_MARKED_LEADS = 30


def errors_by_lead(latest: Record) -> dict[str, Markup]:
    figures = {}
    for name, curves in list(by_lead(latest).items())[:_MOST_FIELDS]:
        axes = drawing.new_axes("Steps ahead", f"RMSE of {name}")
        for (label, errors), colour in zip(
            curves.items(), (drawing.BLUE, drawing.GREY), strict=False
        ):
            marker = "o" if len(errors) <= _MOST_MARKED_LEADS else None
            leads, legend = np.arange(1, len(errors) + 1), "Model" if label == "RMSE" else label
            axes.plot(
                leads,
                drawing.numbers(errors),
                marker=marker,
                markersize=3,
                color=colour,
                label=legend,
            )
        axes.set_ylim(bottom=0)
        drawing.whole_ticks(axes.xaxis)
        drawing.legend_above(axes)
        figures[name] = drawing.to_svg(axes)
    return figures


def maps(comparison: Record) -> list[tuple[str, int | None, Markup]]:
    """Return the name, the lead that is shown, and a figure, for each field or component."""
    found = []
    for name, shown in comparison.get("maps", {}).items():
        true, predicted = (drawing.numbers(shown[side]) for side in ("true", "predicted"))
        if np.isfinite(true + predicted).any():
            draw = _lines if len(true) == 1 else _pictures
            found.append(
                (name, shown["lead"], draw(true, np.where(np.isnan(true), np.nan, predicted)))
            )
    return found


def _pictures(true: np.ndarray, predicted: np.ndarray) -> Markup:
    """Draw truth and prediction on one colour scale, and the error on one centred on 0."""
    figure, error = Figure(figsize=(10.5, 2.9)), predicted - true
    low, high, worst = np.nanmin(true), np.nanmax(true), np.nanmax(np.abs(error)) or 1
    panels = [
        ("True", true, "viridis", low, high),
        ("Predicted", predicted, "viridis", low, high),
        ("Error", error, "RdBu_r", -worst, worst),
    ]
    aspect = float(np.clip(1, true.shape[1] / true.shape[0] / 4, 4 * true.shape[1] / true.shape[0]))
    for number, (title, values, colours, lowest, highest) in enumerate(panels):
        axes = figure.add_axes(
            (0.01 + number / 3, 0.04, 0.235, 0.86), title=title, xticks=[], yticks=[]
        )
        image = axes.imshow(
            values, colours, vmin=lowest, vmax=highest, aspect=aspect, interpolation="none"
        )
        figure.colorbar(image, figure.add_axes((0.252 + number / 3, 0.12, 0.01, 0.7)))
    return drawing.to_svg(axes)


def _lines(true: np.ndarray, predicted: np.ndarray) -> Markup:
    axes = drawing.new_axes("Place along the grid", "", width=10.5)
    curves = {"True": true, "Predicted": predicted}
    for (label, values), colour in zip(curves.items(), drawing.COLOURS, strict=False):
        axes.plot(values[0], color=colour, label=label)
    axes.set_position((0.07, 0.17, 0.41, 0.73))
    drawing.legend_above(axes)
    errors = axes.figure.add_axes((0.57, 0.17, 0.41, 0.73), title="Error", xlabel=axes.get_xlabel())
    errors.plot((predicted - true)[0], color=drawing.GREY)
    return drawing.to_svg(axes)

"""Figures of fields: truth, prediction and error side by side, and the error against lead time."""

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
            figure = draw(true, np.where(np.isnan(true), np.nan, predicted), shown)
            found.append((name, shown["lead"], figure))
    return found


def _pictures(true: np.ndarray, predicted: np.ndarray, shown: Record) -> Markup:
    """Draw truth and prediction on one colour scale, and the error on one centred on 0."""
    figure, error = Figure(figsize=(10.5, 3.1)), predicted - true
    low, high, worst = np.nanmin(true), np.nanmax(true), np.nanmax(np.abs(error)) or 1
    panels = [
        ("True", true, "viridis", low, high),
        ("Predicted", predicted, "viridis", low, high),
        ("Error", error, "RdBu_r", -worst, worst),
    ]
    down, across = _axes_of(shown, true.shape)
    is_from_below = down["rises_upwards"] and down["values"][0] < down["values"][-1]
    aspect = float(np.clip(1, true.shape[1] / true.shape[0] / 4, 4 * true.shape[1] / true.shape[0]))
    for number, (title, values, colours, lowest, highest) in enumerate(panels):
        left = 0.065 + 0.315 * number
        axes = figure.add_axes((left, 0.16, 0.22, 0.74), title=_with_units(title, shown))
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
        if number:
            axes.set(ylabel="", yticklabels=[])
        figure.colorbar(image, figure.add_axes((left + 0.228, 0.21, 0.01, 0.64)))
    return drawing.to_svg(axes)


def _lines(true: np.ndarray, predicted: np.ndarray, shown: Record) -> Markup:
    along = _axes_of(shown, true.shape)[-1]
    axes = drawing.new_axes(along["label"], shown.get("units", ""), width=10.5)
    curves = {"True": true, "Predicted": predicted}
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

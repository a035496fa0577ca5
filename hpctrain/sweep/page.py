"""A sweep's `report.html`: its ranking, its curves, and the effect of each setting."""

from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from hpctrain.base.errors import InputError, listing
from hpctrain.base.scores import is_score, label
from hpctrain.report import drawing
from hpctrain.report.page import as_text, duration, number, write_page
from hpctrain.runs.folder import RunFolder
from hpctrain.sweep.folder import Sweep, trial_name
from hpctrain.sweep.ranking import Average, rank
from hpctrain.sweep.states import Standing

_MOST_TRIALS = 2000
_MOST_POINTS = 80_000  # of all curves together
_MOST_SETTINGS = 24
_MOST_GROUPS = 40  # in the plot
_MOST_LABELS = 16
_OUTLYING = 100


def write_sweep_page(sweep: Sweep) -> Path:
    """Write the page into the sweep's folder, and give its path."""
    ranking = rank(sweep)
    metric, trials = ranking.metric, ranking.trials[:_MOST_TRIALS]
    ranked = [trial for trial in trials if trial.rank]
    with drawing.styled():
        curves = _curves(sweep, trials, metric if is_score(metric) else "train_loss")
        effects = [
            _effect(sweep, ranked, key, metric) for key in sweep.keys[:_MOST_SETTINGS] if ranked
        ]
        groups = ranking.averages[:_MOST_TRIALS]
        spread = _spread(groups, metric)
    headline = {}
    if ranked and groups:
        headline["Best trials"] = listing(groups[0].numbers, 5)
        headline[f"{label(metric)}, mean"] = number(groups[0].mean)
    elif ranked:
        headline["Best trial"] = str(ranked[0].number)
        headline[label(metric)] = number(ranked[0].scores[metric])
    headline |= {state.capitalize(): number(count) for state, count in ranking.counts().items()}
    headline["Training time"] = duration(sum(t.scores.get("train_seconds", 0) for t in trials))
    if spared := sum(trial.spared_core_hours for trial in ranking.trials):
        headline["Core hours saved by pruning"] = f"about {float(f'{spared:.2g}'):,g}"
    links = {trial.number: f"{trial_name(trial.number)}/report.html" for trial in trials}
    return write_page(
        sweep.out,
        "sweep.html",
        sweep=sweep,
        trials=trials,
        links={trial: link for trial, link in links.items() if (sweep.out / link).exists()},
        metric=metric,
        metric_name=label(metric),
        headline=headline,
        objection=ranking.objection,
        curves=curves,
        effects=effects,
        groups=groups,
        spread=spread,
    )


def _curves(sweep: Sweep, trials: list[Standing], metric: str) -> Markup | None:
    most_points = min(drawing.MOST_POINTS, _MOST_POINTS // len(trials))
    drawn = []
    for trial in trials:
        run = RunFolder(sweep.out / trial_name(trial.number))
        with suppress(InputError):  # one damaged file should not cost the whole page
            records = run.read_metrics() if trial.scores else []
            values = drawing.numbers([record.get(metric) for record in records])
            if np.isfinite(values).any():
                kept = drawing.thinned(values, most_points)
                drawn.append((trial, kept + 1, values[kept]))
    if not drawn:
        return None
    axes = drawing.new_axes("Epoch", label(metric), width=10.2, height=3.6)
    # The first trial of each rank, and of those that are pruned, stands for them in the legend.
    named = {trial.rank or trial.state: trial.number for trial, _, _ in reversed(drawn)}
    for trial, epochs, values in reversed(drawn):
        style: dict[str, Any] = {"color": drawing.GREY, "linewidth": 0.8, "alpha": 0.6}
        name = None
        if trial.rank and trial.rank <= len(drawing.COLOURS):
            style = {"color": drawing.COLOURS[trial.rank - 1]}
            name = f"Rank {trial.rank}" if sweep.average_over else f"Trial {trial.number}"
        style["marker"] = "." if len(epochs) == 1 else None
        if trial.state == "pruned":
            style |= {
                "linestyle": "--",
                "marker": "x",
                "markersize": 4,
                "markevery": [len(epochs) - 1],
            }
            name = "Pruned"
        style["label"] = name if named[trial.rank or trial.state] == trial.number else None
        axes.plot(epochs, values, gid=f"curve-{trial.number}", **style)
    _frame(axes, [values for _, _, values in drawn])
    drawing.whole_ticks(axes.xaxis)
    if any(axes.get_legend_handles_labels()):
        drawing.legend_above(axes, reverse=True)
    return drawing.to_svg(axes)


def _spread(groups: list[Average], metric: str) -> Markup | None:
    """Plot the best groups: each trial's value, and the mean with one deviation either way."""
    if not (ranked := [group for group in groups if group.rank][:_MOST_GROUPS]):
        return None
    axes = drawing.new_axes("Rank", label(metric), width=10.2, height=2.8)
    for place, group in enumerate(ranked, 1):
        values = drawing.numbers([trial.scores[metric] for trial in group.trials])
        mean, deviation = drawing.numbers([group.mean, group.deviation or 0])
        axes.plot(np.full(len(values), place + 0.12), values, ".", color=drawing.GREY)
        axes.errorbar(place, mean, deviation, fmt="o", color=_colour_of(place), capsize=3)
    drawing.log_if_wide(axes, "y", drawing.numbers([group.mean for group in ranked]), ratio=4)
    axes.set_xlim(0.5, len(ranked) + 0.5)
    drawing.whole_ticks(axes.xaxis)
    return drawing.to_svg(axes)


def _colour_of(place: int) -> str:
    return drawing.COLOURS[place - 1] if place <= len(drawing.COLOURS) else drawing.GREY


def _frame(axes: Axes, curves: list[np.ndarray]) -> None:
    """Set the axis limits so that a diverged curve does not flatten the others."""
    values = np.concatenate(curves)
    typical = median_low(np.nanmax(np.abs(curve)) for curve in curves)
    near = values[np.abs(values) <= _OUTLYING * typical]
    drawing.log_if_wide(axes, "y", near, ratio=4)
    if np.nanmax(np.abs(values)) > _OUTLYING * typical and near.min() < near.max():
        axes.dataLim.intervaly = near.min(), near.max()
        axes.autoscale_view()


def _effect(sweep: Sweep, ranked: list[Standing], key: str, metric: str) -> Markup:
    values: list[Any] = [sweep.values(trial.number)[key] for trial in ranked]
    scores = drawing.numbers([trial.scores[metric] for trial in ranked])
    axes = drawing.new_axes(key, label(metric), width=3.5, height=2.7)
    if all(type(value) in (int, float) and abs(value) < 1e100 for value in values):
        places = drawing.numbers(values)
        drawing.log_if_wide(axes, "x", places, ticks=4)
        if len(distinct := np.unique(places)) <= 4:
            axes.set_xticks(distinct, [f"{value:g}" for value in distinct])
        elif axes.get_xscale() == "linear":
            axes.locator_params("x", nbins=4, integer=all(type(v) is int for v in values))
    else:
        places = _as_categories(axes, [as_text(value) for value in values], ranked)
    axes.plot(places, scores, ".", color=drawing.GREY, markersize=9, alpha=0.7, mew=0)
    for place, score, trial in reversed(list(zip(places, scores, ranked, strict=True))):
        if trial.rank and trial.rank <= len(drawing.COLOURS):
            axes.plot(place, score, ".", color=_colour_of(trial.rank), markersize=10)
    drawing.log_if_wide(axes, "y", scores, ratio=4)
    return drawing.to_svg(axes)


def _as_categories(axes: Axes, texts: list[str], ranked: list[Standing]) -> np.ndarray:
    """Put the texts on the x axis in the order of the sweep's file, and return their positions."""
    by_number = sorted(zip((trial.number for trial in ranked), texts, strict=True))
    places = {text: place for place, text in enumerate(dict.fromkeys(t for _, t in by_number))}
    named = list(places)[:: -(-len(places) // _MOST_LABELS)]
    labels = [drawing.shortened(text, 18) for text in named]
    style: dict[str, Any] = {}
    if len(labels) * max(map(len, labels)) > 32:
        style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        box = axes.get_position()
        axes.set_position((box.x0, box.y0 + 0.22, box.width, box.height - 0.22))
    axes.set_xticks([places[text] for text in named], labels, **style)
    axes.set_xlim(-0.5, len(places) - 0.5)
    return np.array([places[text] for text in texts])

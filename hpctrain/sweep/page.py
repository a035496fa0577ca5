"""A sweep's `report.html`: its ranking, its curves, and the effect of each setting."""

from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from hpctrain.errors import InputError
from hpctrain.report import drawing
from hpctrain.report.page import METRIC_NAMES, as_text, duration, number, write_page
from hpctrain.runs.folder import RunFolder
from hpctrain.sweep.folder import Sweep, trial_name
from hpctrain.sweep.results import rank

MOST_TRIALS = 2000
_MOST_POINTS = 80_000  # of all curves together
_MOST_SETTINGS = 24
_MOST_LABELS = 16
_OUTLYING = 100

Curve = tuple[np.ndarray, np.ndarray]  # epochs and values


def write_sweep_page(sweep: Sweep) -> Path:
    ranking = rank(sweep)
    shown = ranking.trials[:MOST_TRIALS]
    by_epoch = ranking.metric if ranking.metric.startswith("valid_") else "train_loss"
    trials = []
    for index, (n, state, scores, reason) in enumerate(shown):
        run, curve = RunFolder(sweep.out / trial_name(n)), []
        with suppress(InputError):  # one damaged file should not cost the whole page
            curve = [epoch.get(by_epoch) for epoch in run.read_metrics()] if scores else []
        page = f"{run.path.name}/report.html"
        trials.append(
            Trial(
                n, ranking.place(index), state, sweep.values(n), scores, reason,
                thin_curve(curve, len(shown)), page if (sweep.out / page).exists() else None,
            )
        )  # fmt: skip
    return _write(sweep.out, trials, ranking.metric, by_epoch, ranking.counts(), sweep.settings)


class Trial(NamedTuple):
    number: int
    rank: int | None
    state: str
    values: dict[str, Any]
    scores: dict[str, Any]
    reason: str
    curve: Curve
    page: str | None  # its own report, seen from the sweep's


def thin_curve(values: list[float | None], trials: int) -> Curve:
    """One trial's share of the page's points."""
    curve = drawing.numbers(values)
    kept = drawing.thinned(curve, min(2000, _MOST_POINTS // trials))
    return kept + 1, curve[kept]


def _write(
    folder: Path,
    trials: list[Trial],
    metric: str,
    curve_metric: str,
    counts: dict[str, int],
    settings: dict[str, Any],
) -> Path:
    """`trials` come best first."""
    keys, ranked = list(trials[0].values), [trial for trial in trials if trial.rank]
    with drawing.styled():
        curves = _curves(trials, METRIC_NAMES[curve_metric])
        effects = [_effect(ranked, key, metric) for key in keys[:_MOST_SETTINGS] if ranked]
    headline = {state.capitalize(): number(count) for state, count in counts.items()}
    if ranked:
        best = {"Best trial": str(ranked[0].number)}
        headline = best | {METRIC_NAMES[metric]: number(ranked[0].scores[metric])} | headline
    headline["Training time"] = duration(sum(t.scores.get("train_seconds", 0) for t in trials))
    return write_page(
        folder, "sweep.html", trials=trials, total=sum(counts.values()), keys=keys, metric=metric,
        metric_name=METRIC_NAMES[metric], headline=headline, curves=curves, effects=effects,
        settings=settings,
    )  # fmt: skip


def _curves(trials: list[Trial], label: str) -> Markup | None:
    if not (drawn := [trial for trial in trials if np.isfinite(trial.curve[1]).any()]):
        return None
    axes = drawing.new_axes("Epoch", label, width=10.2, height=3.6)
    for trial in reversed(drawn):
        style: dict[str, Any] = {"color": drawing.GREY, "linewidth": 0.8, "alpha": 0.6}
        if trial.rank and trial.rank <= len(drawing.COLOURS):
            style = {"color": drawing.COLOURS[trial.rank - 1], "label": f"Trial {trial.number}"}
        marker = "." if len(trial.curve[0]) == 1 else None
        axes.plot(*trial.curve, gid=f"curve-{trial.number}", marker=marker, **style)
    _frame(axes, [trial.curve[1] for trial in drawn])
    drawing.whole_ticks(axes.xaxis)
    if any(trial.rank and trial.rank <= len(drawing.COLOURS) for trial in drawn):
        drawing.legend_above(axes, reverse=True)
    return drawing.to_svg(axes)


def _frame(axes: Any, curves: list[np.ndarray]) -> None:
    """A curve that diverged runs off the plot, so that it does not flatten the others."""
    values = np.concatenate(curves)
    typical = median_low(np.nanmax(np.abs(curve)) for curve in curves)
    near = values[np.abs(values) <= _OUTLYING * typical]
    drawing.log_if_wide(axes, "y", near, ratio=4)
    if np.nanmax(np.abs(values)) > _OUTLYING * typical and near.min() < near.max():
        axes.dataLim.intervaly = near.min(), near.max()
        axes.autoscale_view()


def _effect(ranked: list[Trial], key: str, metric: str) -> Markup:
    values = [trial.values[key] for trial in ranked]
    scores = drawing.numbers([trial.scores[metric] for trial in ranked])
    axes = drawing.new_axes(key, METRIC_NAMES[metric], width=3.5, height=2.7)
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
    for place, score, colour in reversed(list(zip(places, scores, drawing.COLOURS, strict=False))):
        axes.plot(place, score, ".", color=colour, markersize=10)
    drawing.log_if_wide(axes, "y", scores, ratio=4)
    return drawing.to_svg(axes)


def _as_categories(axes: Any, texts: list[str], ranked: list[Trial]) -> np.ndarray:
    """In the order of the sweep's file."""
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

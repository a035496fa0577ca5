"""Writes a run's `report.html`, from whatever its folder holds so far."""

from bisect import bisect_right
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from hpctrain.base.errors import InputError
from hpctrain.base.scores import (
    USUAL_KEYS,
    is_score,
    label,
    metric_of,
    part_of,
    place_of,
    pools_units,
    stands_in_for_pooled,
)
from hpctrain.report import drawing, fields, speed
from hpctrain.report.leads import leads_sentence
from hpctrain.report.page import Record, duration, number, write_page
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.runs.lease import is_in_use
from hpctrain.settings.definitions import Settings
from hpctrain.settings.yaml_file import read_settings

_MOST_BARS = 32
_MOST_CLASSES = 20
_MOST_MARKS = 100
_MOST_SERIES = 12


def write_run_page(folder: Path) -> Path:
    """Write the page into the run's folder, and give its path."""
    run = RunFolder(folder)
    # A run says how it ended before it lets its folder go, so the lease is looked at first.
    is_alive = is_in_use(run.path)
    if "status" not in (summary := read_json(run.summary)):
        raise InputError(f"{folder} holds no run or sweep. Give the folder that out named.")
    status, error = summary["status"], summary.get("error")
    if status == "running" and not (is_alive or is_in_use(run.path)):
        status, error = "failed", "The job died without saying why. The same command resumes it."
    epochs = run.read_metrics()
    # A comparison that an earlier finish left would belong to other weights.
    comparison = read_json(run.comparison) if status == "finished" else {}
    settings = read_settings(run.config) if run.config.exists() else {}
    clocks, stragglers = summary.get("rank_seconds") or [], speed.stragglers(summary)
    latest = _latest(summary, epochs)
    with drawing.styled():
        figures = {
            "losses": _losses(epochs, summary),
            "curves": _other_curves(epochs),
            "rows": _rows_over_time(epochs),
            "learning_rate": _learning_rate(epochs),
            "by_lead": fields.errors_by_lead(latest),
            "maps": fields.maps(comparison),
            "predictions": _predictions(comparison),
            "time_by_rank": _time_by_rank(clocks, stragglers),
        }
    return write_page(
        run.path,
        "run.html",
        status=status,
        error=error,
        summary=summary,
        headline=_headline(latest, epochs),
        parts=_by_part(latest),
        limit=speed.limit_sentence(summary),
        hidden=speed.hidden_sentence(summary),
        leads=leads_sentence(summary),
        calibration=fields.calibration_sentence(latest, settings),
        compared=comparison.get("data"),
        confusion=_confusion(comparison),
        clocks=clocks,
        stragglers=stragglers,
        chosen={name: value for name, value in settings.items() if not _is_default(name, value)},
        defaults={name: value for name, value in settings.items() if _is_default(name, value)},
        **figures,
    )


def _latest(summary: Record, epochs: list[Record]) -> Record:
    """Return a run's newest numbers.

    An unfinished run's summary is only as new as its last checkpoint, so its epochs are used.
    """
    if summary["status"] == "finished" or not epochs:
        return summary
    seconds, rows = (sum(epoch[name] for epoch in epochs) for name in ("seconds", "rows"))
    speed_so_far = rows / seconds if seconds else None
    return epochs[-1] | {"train_seconds": seconds, "rows_per_second": speed_so_far}


def _headline(latest: Record, epochs: list[Record]) -> dict[str, str]:
    others = [key for key in latest if is_score(key) and not part_of(key)]
    keys = [key for key in sorted({*USUAL_KEYS, *others}, key=place_of) if key != "train_seconds"]
    found = {label(key): number(latest.get(key)) for key in keys if not pools_units(key, latest)}
    found |= {"Epochs": number(len(epochs)), "Training time": duration(latest.get("train_seconds"))}
    return {heading: text for heading, text in found.items() if text}


def _by_part(latest: Record) -> dict[str, dict[str, str]]:
    """Return the formatted numbers of each term or target, under their headings."""
    keys = [key for key in latest if is_score(key) and part_of(key)]
    heads = sorted({key.partition("/")[0] for key in keys}, key=place_of)
    return {
        part: {label(head): number(latest.get(f"{head}/{part}")) for head in heads}
        for part in map(part_of, keys)
    }


def _is_default(name: str, value: object) -> bool:
    return name in Settings.model_fields and value == Settings.model_fields[name].default


class Confusion(NamedTuple):
    labels: list[str]
    counts: list[list[int]]  # by true class, then by predicted class


def _losses(epochs: list[Record], summary: Record) -> Markup | None:
    curves = {
        "Training": _column(epochs, "train_loss"),
        "Validation": _column(epochs, "valid_loss"),
    }
    if not (curves := {name: c for name, c in curves.items() if np.isfinite(c).any()}):
        return None
    axes = drawing.new_axes("Epoch", "Loss")
    for (name, curve), colour in zip(curves.items(), drawing.COLOURS, strict=False):
        drawing.plot_by_epoch(axes, curve, colour, name)
    steps = [epoch["step"] for epoch in epochs]
    for count, attempt in enumerate(summary.get("attempts", [])[1:][-_MOST_MARKS:]):
        done = bisect_right(steps, attempt["from_step"])
        legend = None if count else "Restart"
        axes.axvline(done + 0.5, color=drawing.GREY, linestyle=":", label=legend)
    if 0 < summary.get("kept_epoch", 0) < summary.get("epochs", 0):
        axes.axvline(summary["kept_epoch"], color=drawing.GREEN, linestyle="--", label="Kept")
    drawing.log_if_wide(axes, "y", np.concatenate(list(curves.values())))
    drawing.whole_ticks(axes.xaxis)
    drawing.legend_above(axes)
    return drawing.to_svg(axes)


def _other_curves(epochs: list[Record]) -> dict[str, Markup]:
    """Draw each term's loss and each metric beyond the usual ones, and key them by heading."""
    if not epochs:
        return {}
    keys = [key for key in epochs[-1] if is_score(key)]
    figures: dict[str, dict[str, str]] = {}
    for key in keys:
        data = "Validation" if key.startswith("valid_") else "Training"
        if metric_of(key) == "loss" and part_of(key):
            figures.setdefault(f"Loss of {part_of(key)}", {})[data] = key
        elif key.partition("/")[0] not in USUAL_KEYS and (
            stands_in_for_pooled(key, keys) if part_of(key) else not pools_units(key, keys)
        ):
            figures[label(key)] = {data: key}
    colours, drawn = {"Training": drawing.BLUE, "Validation": drawing.ORANGE}, {}
    for heading, shown in list(figures.items())[:_MOST_SERIES]:
        curves = {data: _column(epochs, key) for data, key in shown.items()}
        axes = drawing.new_axes("Epoch", heading)
        for data, curve in curves.items():
            drawing.plot_by_epoch(axes, curve, colours[data], data)
        drawing.log_if_wide(axes, "y", np.concatenate(list(curves.values())))
        drawing.whole_ticks(axes.xaxis)
        drawing.legend_above(axes)
        drawn[heading] = drawing.to_svg(axes)
    return drawn


def _rows_over_time(epochs: list[Record]) -> Markup | None:
    """Draw the size of the data in each epoch, if the run has followed it."""
    curves = {
        "Training": _column(epochs, "train_rows"),
        "Validation": _column(epochs, "valid_rows"),
    }
    if not np.isfinite(curves["Training"]).any():
        return None
    axes = drawing.new_axes("Epoch", "Rows")
    for (name, curve), colour in zip(curves.items(), drawing.COLOURS, strict=False):
        if np.isfinite(curve).any():
            drawing.plot_by_epoch(axes, curve, colour, name)
    axes.set_ylim(bottom=0)
    drawing.whole_ticks(axes.xaxis)
    drawing.legend_above(axes)
    return drawing.to_svg(axes)


def _learning_rate(epochs: list[Record]) -> Markup | None:
    if not np.isfinite(rates := _column(epochs, "lr")).any():
        return None
    axes = drawing.new_axes("Epoch", "Learning rate")
    drawing.plot_by_epoch(axes, rates, drawing.BLUE)
    axes.set_ylim(0, 1.05 * np.nanmax(rates) or 1)
    drawing.whole_ticks(axes.xaxis)
    return drawing.to_svg(axes)


def _predictions(comparison: Record) -> list[Markup]:
    figures = []
    for series in comparison.get("series", [])[:_MOST_SERIES]:
        true, predicted = (drawing.numbers(series[side]) for side in ("true", "predicted"))
        if not (known := np.isfinite(true + predicted)).any():
            continue
        axes = drawing.new_axes(f"True {series['name']}", f"Predicted {series['name']}")
        axes.plot(true, predicted, ".", color=drawing.BLUE, markersize=5, alpha=0.4, mew=0)
        ends = [true[known].min(), true[known].max()]
        axes.plot(ends, ends, color=drawing.ORANGE, linewidth=1)
        figures.append(drawing.to_svg(axes))
    return figures


def _confusion(comparison: Record) -> Confusion | None:
    """Build the confusion matrix. With many classes, the rarest share one row and column."""
    if not (cells := comparison.get("confusion")):
        return None
    seen: Counter[int] = Counter()
    for true, predicted, count in cells:
        seen.update({true: count})
        seen.update({predicted: 0})
    shown = sorted(one for one, _ in seen.most_common(_MOST_CLASSES))
    places = {one: place for place, one in enumerate(shown)}
    labels = list(map(str, shown))
    if len(seen) > len(shown):
        labels.append("others")
    counts = [[0] * len(labels) for _ in labels]
    for true, predicted, count in cells:
        counts[places.get(true, -1)][places.get(predicted, -1)] += count
    return Confusion(labels, counts)


def _time_by_rank(clocks: list[Record], stragglers: list[int]) -> Markup | None:
    seconds = np.array([[clock[phase] for clock in clocks] for phase in speed.PHASES])
    if not seconds.any():
        return None
    axes = drawing.new_axes("Rank", "Seconds")
    ranks, tops = np.arange(len(clocks)), seconds.cumsum(0)
    colours = (drawing.ORANGE, drawing.BLUE, drawing.GREY)
    for phase, own, top, colour in zip(speed.PHASES, seconds, tops, colours, strict=True):
        legend = phase.capitalize()
        if len(clocks) <= _MOST_BARS:
            axes.bar(ranks, own, 0.7, top - own, label=legend, color=colour)
        else:
            axes.fill_between(
                ranks, top - own, top, step="mid", linewidth=0, label=legend, color=colour
            )
    if stragglers:
        above = np.full(len(stragglers), 1.05 * tops.max())
        axes.plot(stragglers, above, "v", color=drawing.COLOURS[3], label="Straggler")
    axes.set_xlim(-0.75, len(clocks) - 0.25)
    axes.grid(False, axis="x")
    drawing.whole_ticks(axes.xaxis)
    drawing.legend_above(axes)
    return drawing.to_svg(axes)


def _column(epochs: list[Record], name: str) -> np.ndarray:
    return drawing.numbers([epoch.get(name) for epoch in epochs])

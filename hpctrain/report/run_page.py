"""A run's `report.html`, from whatever its folder holds so far."""

from pathlib import Path
from typing import Any

from hpctrain.errors import InputError
from hpctrain.report import drawing, run_figures, speed
from hpctrain.report.page import METRIC_NAMES, duration, number, write_page
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.runs.lease import is_in_use
from hpctrain.settings.schema import Settings
from hpctrain.settings.yaml_file import read_settings


def write_run_page(folder: Path) -> Path:
    run = RunFolder(folder)
    # A run says how it ended before it lets its folder go, so the lease is looked at first.
    is_alive = is_in_use(run.path)
    if not (summary := read_json(run.summary)):
        raise InputError(f"{folder} holds no run or sweep. Give the folder that out named.")
    status, error = summary["status"], summary.get("error")
    if status == "running" and not (is_alive or is_in_use(run.path)):
        status, error = "failed", "The job died without saying why. The same command resumes it."
    epochs = run.read_metrics()
    # One that an earlier finish left would belong to other weights.
    comparison = read_json(run.comparison) if status == "finished" else {}
    settings = read_settings(run.config) if run.config.exists() else {}
    clocks, stragglers = summary.get("rank_seconds") or [], speed.stragglers(summary)
    with drawing.styled():
        figures = {
            "losses": run_figures.losses(epochs, summary),
            "learning_rate": run_figures.learning_rate(epochs),
            "predictions": run_figures.predictions(comparison),
            "time_by_rank": run_figures.time_by_rank(clocks, stragglers),
        }
    return write_page(
        run.path,
        "run.html",
        status=status,
        error=error,
        summary=summary,
        headline=_headline(summary, epochs),
        limit=speed.limit_sentence(summary),
        compared=comparison.get("data"),
        confusion=run_figures.confusion(comparison),
        clocks=clocks,
        stragglers=stragglers,
        chosen={name: value for name, value in settings.items() if not _is_default(name, value)},
        defaults={name: value for name, value in settings.items() if _is_default(name, value)},
        **figures,
    )


def _headline(summary: dict[str, Any], epochs: list[dict[str, Any]]) -> dict[str, str]:
    """The summary is only as new as the last checkpoint, so an unfinished run shows its epochs."""
    latest = summary
    if summary["status"] != "finished" and epochs:
        seconds, rows = (sum(epoch[name] for epoch in epochs) for name in ("seconds", "rows"))
        speed_so_far = rows / seconds if seconds else None
        latest = epochs[-1] | {"train_seconds": seconds, "rows_per_second": speed_so_far}
    found = {label: number(latest.get(name)) for name, label in METRIC_NAMES.items()}
    del found[METRIC_NAMES["train_seconds"]]
    found |= {"Epochs": number(len(epochs)), "Training time": duration(latest.get("train_seconds"))}
    return {label: text for label, text in found.items() if text}


def _is_default(name: str, value: Any) -> bool:
    return name in Settings.model_fields and value == Settings.model_fields[name].default

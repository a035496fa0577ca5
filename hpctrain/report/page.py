"""Fills an HTML template. Every value is escaped, unless it is a figure from `drawing`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hpctrain import __version__, atomic
from hpctrain.errors import InputError
from hpctrain.units import format_duration

METRIC_NAMES = {
    "valid_rmse": "Validation RMSE",
    "valid_mae": "Validation MAE",
    "valid_r2": "Validation R²",
    "valid_accuracy": "Validation accuracy",
    "valid_loss": "Validation loss",
    "train_loss": "Training loss",
    "train_seconds": "Training seconds",
    "rows_per_second": "Rows per second",
}
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def write_page(folder: Path, template: str, **values: Any) -> Path:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "text": as_text, "duration": duration}
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    html = pages.get_template(template).render(
        name=folder.resolve().name, version=__version__, written=written, **values
    )
    target = folder / "report.html"
    try:
        with atomic.replacing(target) as partial:
            partial.write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    return target


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds < 60 else format_duration(seconds)


def one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def as_text(value: Any) -> str:
    """A setting's value as one would write it in YAML."""
    return str(value) if type(value) in (str, int, float) else _to_json(value)

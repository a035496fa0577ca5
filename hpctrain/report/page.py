"""Fills an HTML template. Every value is escaped, unless it is a figure from `drawing`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.units import format_duration
from hpctrain.base.version import __version__

Record = dict[str, Any]
"""A JSON object from a run's or a sweep's folder, with the keys that docs/formats.md gives."""

_to_json = json.JSONEncoder(ensure_ascii=False).encode


def write_page(folder: Path, template: str, **values: object) -> Path:
    """Write the folder's `report.html`, and give its path."""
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
    with file_errors(f"Cannot write {target}"), atomic.replacing(target) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
        _require_replaceable(target)
    return target


def _require_replaceable(target: Path) -> None:
    """Refuse to replace any file but an earlier report, which is known by its title."""
    if not target.exists():
        return
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(4096)
        if not start or " · hpctrain</title>".encode() in start:
            return
    raise InputError(f"{target} exists, and is no report of hpctrain. Rename it, or remove it.")


def number(value: float | None) -> str:
    """Format a number with four digits, or a large one in full. None gives ""."""
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float | None) -> str:
    """Format a time in seconds, or from a minute up as h:m:s. None gives ""."""
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds < 60 else format_duration(seconds)


def one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters by spaces."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def as_text(value: object) -> str:
    """Write a setting's value as it would be in YAML."""
    return str(value) if type(value) in (str, int, float) else _to_json(value)

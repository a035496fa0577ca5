"""The note that a forecast's training and validation losses cover different leads."""

from collections.abc import Mapping
from typing import Any


def leads_sentence(summary: Mapping[str, Any]) -> str | None:
    """Return why the two losses cannot be compared, or None if they can."""
    leads = summary.get("leads")
    if not leads or leads["training"] == leads["validation"]:
        return None
    training, validation = (_span(leads[side]) for side in ("training", "validation"))
    return (
        f"The training loss is over {training} and the validation loss over {validation}, so a "
        "gap between them does not show overfitting."
    )


def _span(leads: int) -> str:
    return "lead 1" if leads == 1 else f"leads 1 to {leads}"

"""The names of the packages in which each run imports the user's files for itself."""

import re

RUN_PREFIX = "_run_code_"


def without_run_names(text: str) -> str:
    """Return text with the user's modules under their usual names."""
    return re.sub(rf"{RUN_PREFIX}[0-9a-f]+\.?", "", text)

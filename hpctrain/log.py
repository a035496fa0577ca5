"""The one logger, named `hpctrain`. A host program may give it other handlers."""

import logging
import sys


class _ToStandardError(logging.Handler):
    """Unlike a StreamHandler, this follows `sys.stderr` when a program replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        line = f"hpctrain: {record.levelname.lower()}: {record.getMessage()}"
        print(line, file=sys.stderr, flush=True)


logger = logging.getLogger("hpctrain")
logger.addHandler(_ToStandardError())
logger.setLevel(logging.WARNING)
logger.propagate = False  # a host program's root handler would print each line again

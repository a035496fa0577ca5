"""The one logger, named `hpctrain`. A host program may give it other handlers."""

import atexit
import errno
import logging
import os
import sys
from functools import cache
from typing import TextIO


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed for lack of room: a full disk, a quota or a size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_now(stream: TextIO, text: str) -> None:
    """Print at once. A log on a full disk loses the text, and the job goes on."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        if not is_disk_full(error):
            raise
        _spare_the_exit_status(stream)


def discard(stream: TextIO) -> None:
    """Send whatever is still written to this stream nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@cache
def _spare_the_exit_status(stream: TextIO) -> None:
    """Discard what cannot be flushed at exit, where a failed flush would give status 120."""

    @atexit.register
    def flush_or_discard() -> None:
        try:
            if not stream.closed:
                stream.flush()
        except OSError:
            discard(stream)


class _ToStandardError(logging.Handler):
    """Writes to the current `sys.stderr`. A StreamHandler would keep one that was replaced."""

    def emit(self, record: logging.LogRecord) -> None:
        write_now(sys.stderr, f"hpctrain: {record.levelname.lower()}: {record.getMessage()}\n")


logger = logging.getLogger("hpctrain")
logger.addHandler(_ToStandardError())
logger.setLevel(logging.WARNING)
logger.propagate = False  # a host program's root handler would print each line again

"""Waits until a simulation has written enough whole files for a run to begin."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from hpctrain.base.errors import DataChanged, InputError, Interrupted, TooLittleData, listing
from hpctrain.base.log import logger
from hpctrain.builders.files.admission import seen_by_all
from hpctrain.cluster import signals
from hpctrain.data.reader.scanning import each_on_one_rank
from hpctrain.data.sources.arrivals import Arrival, Arrivals
from hpctrain.data.sources.file_states import FileState
from hpctrain.data.sources.formats import source_of
from hpctrain.distributed.group import Group

_SECONDS_BETWEEN_LOOKS = 0.25


def open_once_there(
    paths: list[str],
    group: Group,
    open_files: Callable[[dict[str, FileState]], None],
    scan: Callable[[str], object],
    patience: float,
) -> None:
    """Call `open_files` with the whole files under `paths`, until they are enough. Collective.

    `scan` raises for a file that lacks what the run reads. The wait ends with an error once
    nothing has come for `patience` seconds.
    """
    arrivals = None if group.rank else Arrivals(paths)
    if arrivals:
        arrivals.settle()
    tried: list[Arrival] = []
    lack = nothing = f"There is no whole file in {listing(paths)}."
    since, has_said_so = time.monotonic(), False
    while True:
        if (found := seen_by_all(arrivals, group)) != tried:
            tried, since, lack = found, time.monotonic(), nothing
            try:
                if files := _passing({one.path: one.state for one in found}, _open, group):
                    return _open_sound_files(files, open_files, scan, group)
            except (TooLittleData, DataChanged) as error:
                lack = str(error)
        if group.bcast(time.monotonic() - since > patience):
            raise InputError(
                f"Nothing new has come for {patience:.0f} s. See that the simulation writes its "
                f"files, or raise stall_timeout. {lack}"
            )
        if any(group.allgather(bool(signals.received))):
            raise Interrupted
        if group.rank == 0 and not has_said_so:
            logger.warning(f"Waiting for data. {lack}")
            has_said_so = True
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _open_sound_files(
    files: dict[str, FileState],
    open_files: Callable[[dict[str, FileState]], None],
    scan: Callable[[str], object],
    group: Group,
) -> None:
    """Open all files, or else those that can be scanned. If none can, a setting is wrong."""
    try:
        open_files(files)
    except InputError:
        if len(sound := _passing(files, scan, group)) in (0, len(files)):
            raise
        open_files(sound)


def _passing(
    files: dict[str, FileState], test: Callable[[str], object], group: Group
) -> dict[str, FileState]:
    def passes(path: str) -> bool:
        with suppress(InputError, OSError):
            test(path)
            return True
        return False

    verdicts = each_on_one_rank(list(files), passes, group)
    return {path: files[path] for path, is_sound in zip(files, verdicts, strict=True) if is_sound}


def _open(path: str) -> None:
    with closing(source_of(path)) as file:
        file.open()

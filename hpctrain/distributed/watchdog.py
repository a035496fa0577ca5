"""A thread on each rank that ends the job when a collective can no longer finish.

A blocked collective cannot tell who is missing. So each rank that has waited long leaves a marker
file, and the lowest of them names the ranks that left none. A wait in a collective of the user's
counts too, so that such a rank is not taken for a silent one.
"""

import os
import shutil
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hpctrain.base.errors import listing
from hpctrain.cluster import slurm
from hpctrain.distributed.failure import Verdict, abort, abort_for_silence
from hpctrain.distributed.foreign_collectives import foreign_collective
from hpctrain.distributed.group import Group

_TICK_SECONDS = 0.25
_TIME_TO_REPORT, _TIME_TO_REQUEUE = 10.0, 90.0
_FOREIGN = "in your code's "
_ADVICE = (
    " Not all ranks reach that collective: a rank without rows does not call the model or the "
    "loss, and callbacks run on rank 0 alone. Leave it out, as hpctrain itself sums the gradients "
    "and the metrics, and use BatchNorm in place of SyncBatchNorm."
)


def start(group: Group) -> None:
    """Start this rank's watchdog thread. Collective."""
    folder_name = group.bcast(f".stalled-{os.urandom(6).hex()}")
    hosts = group.allgather(socket.gethostname())
    arguments = (group, folder_name, hosts, threading.get_ident())
    threading.Thread(target=_watch, args=arguments, daemon=True).start()


def _watch(group: Group, folder_name: str, hosts: list[str], thread: int) -> None:
    seen, ticks, wait_ended = -1, 0, None
    while True:
        time.sleep(_TICK_SECONDS)
        is_ours = group.is_waiting()
        if group.waits != seen or not (place := _place(group, is_ours, thread)):
            if wait_ended:
                wait_ended.set()
            seen, ticks, wait_ended = group.waits, 0, None
            continue
        ticks += 1  # not the clock, which also runs while the whole job is suspended
        if is_ours and (gone := group.departed()) is not None:
            reason = f"rank {gone} has exited, and rank {group.rank} waits for it {place}."
            abort(group, Verdict(1, reason, ""))
        if group.stall_timeout is None:
            continue
        if ticks * _TICK_SECONDS >= group.stall_timeout / 2 and not wait_ended:
            wait_ended = threading.Event()
            # The file system may be what hangs, so this thread does not touch it.
            arguments = (group, group.stall_folder / folder_name, hosts, place, wait_ended)
            threading.Thread(target=_mark_then_name, args=arguments, daemon=True).start()
        if ticks * _TICK_SECONDS >= group.stall_timeout + _patience(group):
            group.last_words = None
            reason = f"rank {group.rank} has waited past stall_timeout {place}."
            abort_for_silence(group, reason, None)


def _patience(group: Group) -> float:
    """Return how long this rank waits for another one to report a stall.

    A requeue may be slow. The first and last ranks give up sooner, so that not all ask SLURM.
    """
    if not (group.come_back and slurm.own_id()):
        return _TIME_TO_REPORT
    return _TIME_TO_REQUEUE * (1 if group.rank in (0, group.size - 1) else 2)


def _mark_then_name(
    group: Group, folder: Path, hosts: list[str], place: str, ended: threading.Event
) -> None:
    timeout, marker = group.stall_timeout or 0, folder / str(group.rank)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(place)
        if any(ended.wait(_TICK_SECONDS) for _ in range(int(timeout / 2 / _TICK_SECONDS) + 2)):
            marker.unlink()
            folder.rmdir()
            return
        # Most ranks need one look to see that they are not the lowest. Only that one reads all.
        if any((folder / str(rank)).exists() for rank in reversed(range(group.rank))):
            return
        markers = {int(path.name): path for path in folder.iterdir()}
        if min(markers, default=None) == group.rank:
            places = {rank: path.read_text() for rank, path in markers.items()}
            shutil.rmtree(folder, ignore_errors=True)
            silent = sorted({host for rank, host in enumerate(hosts) if rank not in places})
            reason = _explanation(places, hosts, timeout)
            if not silent and any(one.startswith(_FOREIGN) for one in places.values()):
                abort(group, Verdict(1, reason + _ADVICE, ""))  # A requeue would end the same way.
            abort_for_silence(group, reason, silent)


def _explanation(places: dict[int, str], hosts: list[str], timeout: float) -> str:
    silent = [f"rank {rank} on {host}" for rank, host in enumerate(hosts) if rank not in places]
    waiting = "; ".join(
        f"{count} {'rank waits' if count == 1 else 'ranks wait'} {place}"
        for place, count in Counter(places.values()).most_common(3)
    )
    cause = f"{listing(silent)} stopped answering" if silent else "the ranks wait for each other"
    return f"{cause} for {timeout:g} s (stall_timeout). {waiting}."


def _place(group: Group, is_ours: bool, thread: int) -> str | None:
    """Return where this rank waits, or None if it does not."""
    if is_ours:
        return f"in {group.waiting_in} during {group.phase}"
    if group.stall_timeout is not None and (call := foreign_collective(thread)):
        return f"{_FOREIGN}{call}, during {group.phase}"
    return None

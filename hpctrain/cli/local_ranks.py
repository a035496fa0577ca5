"""Runs a command on as many local ranks as the setting `ranks` asks for."""

from collections.abc import Callable

from hpctrain.cluster import signals
from hpctrain.distributed.startup import join
from hpctrain.settings.unused import warn_of_other_ranks


def on_ranks(ranks: int | None, work: Callable[[], int | None]) -> int | None:
    """Do `work` on that many local ranks, or right here if a launcher has started this one."""
    warn_of_other_ranks(ranks, join())
    if (ranks or 1) == 1 or join().size > 1:
        return work()
    from hpctrain.distributed.local import RanksFailed, run_on_ranks

    try:
        return run_on_ranks(ranks or 1, work, saves=signals.is_listening())
    except RanksFailed as failed:
        return failed.status

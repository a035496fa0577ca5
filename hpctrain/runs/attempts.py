"""A run's attempts as its summary lists them, and whether its job comes back for another."""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from hpctrain.base.errors import RunError, listing
from hpctrain.base.log import logger
from hpctrain.cluster import requeueing, signals, slurm
from hpctrain.runs.folder import RunFolder, read_json, write_json
from hpctrain.runs.lease import Claim

Summary = dict[str, Any]
Attempt = dict[str, Any]

# Marks an attempt that added to the cache of checksums, so that the next has less to read.
CACHED_CHECKSUMS = "cached_checksums"


def with_new_attempt(summary: Summary, ranks: object, step: int) -> list[Attempt]:
    """Return the attempts with a new one. An earlier one that recorded no end counts as lost."""
    earlier = [one | {"ended": one["ended"] or "lost"} for one in summary.get("attempts", ())]
    started = datetime.now(UTC).isoformat(timespec="seconds")
    new = {"started": started, "job": slurm.this_job(), "ranks": ranks, "from_step": step}
    return [*earlier, new | {"ended": None}]


def requeue(
    summary: Summary, write: Callable[[], object], most: int, silent_hosts: Collection[str] = ()
) -> None:
    """Requeue the job if it may be, and have `write` record what came of that.

    The record comes first, since SLURM may end this process as soon as it has been asked.
    """
    if not (job := slurm.this_job()):
        return
    facts, attempt = slurm.facts_now(), summary["attempts"][-1]
    ours = [one for one in summary["attempts"] if one["job"] == job]
    if reason := requeueing.obstacle(facts) or _reason_to_give_up(ours, summary, most):
        _decline(attempt, write, reason)
        return
    before, nodes = (summary["status"], attempt["ended"]), requeueing.avoidable(silent_hosts)
    summary["status"], attempt["ended"] = "interrupted", "requeued"
    attempt |= {"avoids": nodes} if nodes else {}
    write()
    without = f", without {listing(nodes)}" if nodes else ""
    signals.write_out(f"Requeueing job {job}{without}\n")
    try:
        requeueing.requeue()
    except RunError as error:
        summary["status"], attempt["ended"] = before
        attempt.pop("avoids", None)
        _decline(attempt, write, str(error).rstrip("."))
        return
    try:  # A node is avoided for one attempt, so that the choice never shrinks for good.
        requeueing.exclude(nodes, {n for one in ours[:-1] for n in one.get("avoids", ())})
    except RunError as error:
        logger.warning(f"The job's nodes stay as they were: {error}")
        attempt.pop("avoids", None)
        write()


def note_failure(folder: RunFolder, claim: Claim, reason: str) -> None:
    """Record a failure in the summary. Any rank may call this before it aborts the job."""
    if claim.is_held() and (summary := read_json(folder.summary)).get("status") == "running":
        summary["attempts"][-1] |= {"ended": "failed", "error": reason}
        write_json(folder.summary, summary | {"status": "failed", "error": reason})


def come_back(
    folder: RunFolder, claim: Claim, most: int, silent_hosts: Collection[str] | None
) -> None:
    """Requeue a job that has stalled, after `note_failure`.

    If `silent_hosts` is None, the file system may be what hangs, so nothing is written.
    """
    if silent_hosts is None:
        facts = slurm.facts_now()
        if facts and not requeueing.obstacle(facts) and int(facts.RestartCnt) < most:
            requeueing.requeue()
    elif claim.is_held():
        summary = read_json(folder.summary)

        def write() -> None:
            with suppress(OSError):  # a full disk must not keep the job from coming back
                write_json(folder.summary, summary)

        # An attempt has not ended if its failure could not be noted.
        if (attempts := summary.get("attempts")) and attempts[-1]["ended"] in ("failed", None):
            requeue(summary, write, most, silent_hosts)


def _reason_to_give_up(ours: list[Attempt], summary: Summary, most: int) -> str | None:
    if (used := sum(one["ended"] == "requeued" for one in ours)) >= most:
        return f"it has used its {used} requeues (max_requeues)"
    *earlier, now = ours
    if earlier and summary.get("step", 0) <= now["from_step"] and not now.get(CACHED_CHECKSUMS):
        last = earlier[-1]
        got_nowhere = last["from_step"] == now["from_step"] and not last.get(CACHED_CHECKSUMS)
        if last.get("error") or last["ended"] == "lost" or got_nowhere:
            return f"it has stopped again with no step saved since step {now['from_step']:,}"
    return None


def _decline(attempt: Attempt, write: Callable[[], object], reason: str) -> None:
    attempt["not_requeued"] = reason
    write()
    logger.warning(f"The job is not requeued: {reason}. Submit it again to go on.")

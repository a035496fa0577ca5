"""Ends all ranks when one of them fails, and reports the reason once."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NamedTuple, NoReturn

from hpctrain.base.collectives import PeerFailure
from hpctrain.base.errors import InputError, Interrupted, RunError, listing, plural
from hpctrain.base.log import write_now
from hpctrain.base.run_names import without_run_names
from hpctrain.distributed.group import Group

_GRACE_SECONDS = 3.0
_VERDICT = "hpctrain_verdict"


class Verdict(NamedTuple):
    """The exit status and the message for a failure."""

    status: int
    reason: str  # one line
    report: str  # with the traceback, if that helps


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """Let an error out only if every rank has one. Otherwise the others may wait, so abort."""
    try:
        yield
    except Interrupted:
        raise
    except BaseException as error:
        verdict = agree_on_error(group, error)
        if isinstance(error, SystemExit) and group.size > 1:  # Python would leave without a word
            failed = RunError(verdict.reason)
            setattr(failed, _VERDICT, verdict)
            raise failed from error
        raise


def agree_on_error(group: Group, error: BaseException) -> Verdict:
    """Return the ranks' common verdict on an error. Abort the job if only some have failed."""
    if not has_verdict(error):
        mine = _judge(error)
        everyone = group.fellow_failures((isinstance(error, PeerFailure), mine), _GRACE_SECONDS)
        if everyone is None:
            # If several ranks fail alike, the lowest ends the job before the others speak.
            time.sleep(min(group.rank, 6) * 0.5)
            abort(group, mine if isinstance(error, PeerFailure) else _blaming([group.rank], mine))
        first = min(everyone, key=lambda failure: failure[0])
        ranks = [rank for rank, failure in enumerate(everyone) if failure == first]
        setattr(
            error, _VERDICT, first[1] if len(ranks) == group.size else _blaming(ranks, first[1])
        )
    return getattr(error, _VERDICT)


def has_verdict(error: BaseException) -> bool:
    return hasattr(error, _VERDICT)


def report(group: Group, error: BaseException) -> int:
    """Print the verdict on rank 0, and return its exit status."""
    verdict = agree_on_error(group, error)
    if group.rank == 0:
        _print(verdict)
    return verdict.status


def reason_for(error: BaseException) -> str:
    return _judge(error).reason


def abort(group: Group, verdict: Verdict) -> NoReturn:
    _last_words(group, verdict)
    group.abort(verdict.status)


def abort_for_silence(group: Group, reason: str, hosts: Sequence[str] | None) -> NoReturn:
    """Abort because ranks have stopped answering, and let the job requeue itself.

    `hosts` are those of the silent ranks. With None they are unknown, and no file is touched.
    """
    _last_words(group, Verdict(1, reason, ""))
    if group.come_back:
        with suppress(Exception):
            group.come_back(hosts)
    group.abort(1)


def _last_words(group: Group, verdict: Verdict) -> None:
    _print(verdict)
    if group.last_words:
        with suppress(Exception):
            group.last_words(verdict.reason)


def guard_uncaught_errors(group: Group) -> None:
    """Make an uncaught error in the caller's code end the job. Only the first call counts."""
    if sys.excepthook is not sys.__excepthook__:
        return

    def hook(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
        report(group, error)

    sys.excepthook = hook


def _judge(error: BaseException) -> Verdict:
    if isinstance(error, InputError | RunError):
        return Verdict(2 if isinstance(error, InputError) else 1, str(error), "")
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) and error.code % 256 else 1
        return Verdict(status, f"exit({error.code!r}) was called.", trace)
    first_line = without_run_names("".join(str(error).splitlines()[:1]))
    return Verdict(1, f"{type(error).__name__}: {first_line}", trace)


def _blaming(ranks: list[int], verdict: Verdict) -> Verdict:
    who = f"{plural('rank', len(ranks))} {listing(ranks)}"
    return verdict._replace(reason=f"on {who}: {verdict.reason}")


def _print(verdict: Verdict) -> None:
    write_now(sys.stdout, "")  # what is still in its buffer comes first
    write_now(sys.stderr, f"{verdict.report}hpctrain: error: {verdict.reason}\n")

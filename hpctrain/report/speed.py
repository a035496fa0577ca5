"""Finds what limits a run's speed, from the times that its ranks measured."""

from statistics import fmean, median_low

from hpctrain.base.errors import listing, plural
from hpctrain.report.page import Record

# Each phase of a step: its name in a sentence, and what helps if it limits the speed.
_LIMITS = {
    "reading": (
        "Reading the data",
        "set workers, or run `hpctrain inspect` to look for a slow layout",
    ),
    "computing": ("Computing", "more ranks, threads or a GPU should help"),
    "exchanging": ("Exchanging gradients", "raise batch_size, use fewer ranks, or set compression"),
}
PHASES = tuple(_LIMITS)
# A straggler works this much longer than the typical rank, and costs this share of the time.
_SLOWER, _SHARE = 1.25, 0.1


def stragglers(summary: Record) -> list[int]:
    """Return the working ranks that the others wait for, slowest first."""
    clocks = _working(summary)
    if len(clocks) < 2:
        return []
    busy = [_busy(clock) for clock in clocks]
    typical, total = median_low(busy), max(map(_total, clocks))
    least = max(_SLOWER * typical, typical + _SHARE * total)
    return sorted((rank for rank, own in enumerate(busy) if own > least), key=lambda r: -busy[r])


def limit_sentence(summary: Record) -> str | None:
    """Say what limits the speed and what would help, or return None if no step was timed."""
    clocks = _working(summary)
    if not any(map(_total, clocks)):
        return None
    if slow := stragglers(summary):
        worst, typical = clocks[slow[0]], median_low(map(_busy, clocks))
        excess = {p: worst[p] - median_low(clock[p] for clock in clocks) for p in PHASES[:2]}
        return (
            f"Waiting for {plural('rank', len(slow))} {listing(slow, 5)} limits the speed: rank "
            f"{slow[0]} on {worst['host']} was busy for {_busy(worst):.3g} s against a typical "
            f"{typical:.3g} s, and lost the most in {max(excess, key=excess.__getitem__)}."
        )
    means = {phase: fmean(clock[phase] for clock in clocks) for phase in PHASES}
    in_steps = sum(means.values())
    # The clocks start again with each attempt, while train_seconds covers all of them.
    whole = summary["train_seconds"] if len(summary.get("attempts", ())) == 1 else in_steps
    if whole - in_steps > max(means.values()):
        return (
            f"Work between the steps limits the speed, with {1 - in_steps / whole:.0%} of the "
            "time: validate on fewer rows, or save and call back less often."
        )
    phase = max(PHASES if summary.get("ranks", 1) > 1 else PHASES[:2], key=means.__getitem__)
    doing, advice = _LIMITS[phase]
    return f"{doing} limits the speed, with {means[phase] / in_steps:.0%} of each step: {advice}."


def hidden_sentence(summary: Record) -> str | None:
    """Say how much of the exchange overlapped the model's work, if several ranks measured it."""
    if summary.get("ranks", 1) == 1 or "hidden_exchange" not in summary:
        return None
    if (hidden := summary["hidden_exchange"]) is None:
        return "None of the exchange is hidden: it starts after the backward pass."
    return f"{hidden:.0%} of the exchange is hidden behind the model ({summary['exchange']})."


def _working(summary: Record) -> list[Record]:
    return (summary.get("rank_seconds") or [])[: summary.get("working")]


def _busy(clock: Record) -> float:
    return clock["reading"] + clock["computing"]


def _total(clock: Record) -> float:
    return _busy(clock) + clock["exchanging"]

"""Successive halving through the sweep's folder, for which no trial waits.

The first trial of a group to reach a rung decides for all of it. A decision appears whole and only
once, so the others, and a trial that is killed and comes that way again, find the same.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

from hpctrain import atomic
from hpctrain.errors import InputError, file_errors, near_choices
from hpctrain.report.page import Record
from hpctrain.runs.folder import RunFolder, read_json, write_json
from hpctrain.scores import is_score
from hpctrain.sweep.folder import Sweep, SweepFolder, trial_name

_FILE = "decision.json"


def is_rung(epoch: int, prune: Mapping[str, int]) -> bool:
    rung = prune["min_epochs"]
    while rung < epoch:
        rung *= prune["factor"]
    return rung == epoch


def goes_on(sweep: Sweep, number: int, record: Record) -> bool:
    """For a trial that has just ended the epoch of `record`, and has more to go."""
    if not is_rung(record["epoch"], sweep.prune):
        return True
    place = _place_of_decision(sweep, number, record["epoch"])
    if not place.exists():
        _record(place, _decision(sweep, number, record))
    return bool(read_json(place / _FILE)["goes_on"])


def _decision(sweep: Sweep, number: int, record: Record) -> Record:
    metric = sweep.metric_among(record.__contains__)
    if metric not in record:
        hint = near_choices(metric, filter(is_score, record))
        raise InputError(f"prune ranks by {metric}, which this trial does not measure. {hint}")
    sign = sweep.sign_of(metric)

    def badness(of_epoch: Record) -> float:
        value = of_epoch.get(metric)
        return math.inf if value is None or not math.isfinite(value) else sign * value

    ours = badness(record)
    others = [
        _reached(sweep, group, number, record["epoch"])
        for group in sweep.groups
        if number not in group
    ]
    means = [sum(map(badness, records)) / len(records) for records in others if records]
    place, reached = 1 + sum(mean < ours for mean in means), 1 + len(means)
    return {
        "trial": number,
        "epoch": record["epoch"],
        "metric": metric,
        "value": record[metric],
        "place": place,
        "of": reached,
        "goes_on": place <= max(1, reached // sweep.prune["factor"]),
    }


def _reached(sweep: Sweep, group: list[int], like: int, epoch: int) -> list[Record]:
    """Another group's records. One fold may be harder than the rest, so the same one wins."""
    found = {n: r for n in group if (r := RunFolder(sweep.out / trial_name(n)).read_epoch(epoch))}
    if len(found) < 2:
        return list(found.values())
    ours = sweep.values(like)
    alike = (
        n for n in found if all(sweep.values(n)[key] == ours[key] for key in sweep.average_over)
    )
    return [found[number] for number in alike] or list(found.values())


def _place_of_decision(sweep: Sweep, number: int, epoch: int) -> Path:
    """Named by the group's settings, so that it never passes to others under the same number."""
    identity = sweep.identity_of(number)
    shared = {k: v for k, v in identity.items() if k not in ("epochs", *sweep.average_over)}
    digest = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:12]
    first = next(group[0] for group in sweep.groups if number in group)
    return SweepFolder(sweep.out).decisions / f"{trial_name(first)}-epoch-{epoch}-{digest}"


def _record(place: Path, decision: Record) -> None:
    """Unless another has been first. No file system renames a folder over one that is not empty."""
    draft = atomic.partial_name(place)
    with file_errors(f"Cannot write {place}"):
        draft.mkdir(parents=True)
        try:
            write_json(draft / _FILE, decision)
            atomic.publish(draft, place)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not place.exists():
                raise

"""The ranking of a sweep's trials: as a table, as `results.csv`, and as `best.yaml`."""

import csv
from collections import Counter
from dataclasses import dataclass

from hpctrain import atomic
from hpctrain.errors import InputError, plural
from hpctrain.log import logger
from hpctrain.report.page import as_text, duration, one_line
from hpctrain.runs.folder import RunFolder
from hpctrain.scores import more_is_better, part_of, place_of
from hpctrain.settings.yaml_file import read_settings, to_text
from hpctrain.sweep.folder import Sweep, SweepFolder, trial_name
from hpctrain.sweep.states import STATES, Standing, survey

_DEFAULT_METRICS = ("valid_rmse", "valid_accuracy", "valid_loss")
_WIDEST_VALUE = 40


@dataclass(frozen=True)
class Ranking:
    """The trials that have a rank come first, in its order. The others follow by state."""

    sweep: Sweep
    metric: str
    trials: list[Standing]

    def counts(self) -> dict[str, int]:
        """How many trials are in each state."""
        counts = Counter(trial.state for trial in self.trials)
        return {state: counts[state] for state in STATES if counts[state]}


def rank(sweep: Sweep) -> Ranking:
    """The trials as they stand now, by the sweep's metric or monitor, or by a usual one."""
    trials = survey(sweep)
    known = (name for name in _DEFAULT_METRICS if any(name in trial.scores for trial in trials))
    metric = sweep.metric or sweep.monitor or next(known, _DEFAULT_METRICS[0])
    mode = str(sweep.settings.get("monitor_mode")).lower() if metric == sweep.monitor else None
    sign = -1 if mode == "max" or (mode != "min" and more_is_better(metric)) else 1
    scored, others = [], []
    for trial in trials:
        if trial.state != "finished":
            others.append(trial)
        elif metric in trial.scores:
            scored.append(trial)
        else:
            others.append(trial._replace(reason=f"It has no {metric}, and so no rank."))
    scored.sort(key=lambda trial: sign * trial.scores[metric])
    others.sort(key=lambda trial: STATES.index(trial.state))
    ranked = [trial._replace(rank=place) for place, trial in enumerate(scored, start=1)]
    return Ranking(sweep, metric, ranked + others)


def show_status(sweep: Sweep) -> None:
    """Print the ranking, and write its files if the sweep has a folder yet."""
    ranking, folder = rank(sweep), SweepFolder(sweep.out)
    lines = _table(ranking)
    if folder.manifest.exists():
        try:
            _write_csv(ranking, folder)
            best = f" and {folder.best.name}" if _write_best(ranking, folder) else ""
            lines.append(f"Wrote {folder.results}{best}")
        except OSError as error:
            logger.warning(f"Cannot write the results in {folder.path}: {error.strerror}.")
        except InputError as error:
            logger.warning(f"Cannot write {folder.best}. {error}")
    print("\n".join(lines), flush=True)


def _table(ranking: Ranking) -> list[str]:
    sweep = ranking.sweep
    rows = [["Rank", "Trial", "State", ranking.metric, *sweep.keys, "Epochs", "Time"]]
    for number, state, scores, _, place in ranking.trials:
        score = f"{scores[ranking.metric]:.6g}" if ranking.metric in scores else ""
        values = map(_cell, sweep.values(number).values())
        effort = [str(scores.get("epochs", "")), duration(scores.get("train_seconds"))]
        rows.append([str(place or ""), str(number), state, score, *values, *effort])
    shape = "  ".join(f"{{:{max(map(len, column))}}}" for column in zip(*rows, strict=True))
    lines = [shape.format(*row).rstrip() for row in rows]
    lines += ["", ", ".join(f"{count:,} {state}" for state, count in ranking.counts().items())]
    by_reason: dict[str, list[str]] = {}
    for trial in ranking.trials:
        if trial.reason:
            by_reason.setdefault(trial.reason, []).append(str(trial.number))
    for reason, numbers in by_reason.items():
        lines.append(f"{plural('Trial', len(numbers))} {', '.join(numbers)}: {one_line(reason)}")
    return lines


def _cell(value: object) -> str:
    text = one_line(as_text(value))
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"


def _write_csv(ranking: Ranking, folder: SweepFolder) -> None:
    sweep = ranking.sweep
    present = {name for trial in ranking.trials for name in trial.scores}
    others = sorted(present - {ranking.metric, "epochs"}, key=lambda k: (part_of(k), place_of(k)))
    metrics = [ranking.metric, *others]
    with (
        atomic.replacing(folder.results) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["rank", "trial", "state", *sweep.keys, *metrics, "epochs_done", "reason"])
        for number, state, scores, reason, place in ranking.trials:
            values = map(_inert, sweep.values(number).values())
            numbers = map(scores.get, [*metrics, "epochs"])
            writer.writerow([place, number, state, *values, *numbers, _inert(reason)])


def _inert(value: object) -> str:
    """A spreadsheet takes text that starts like a formula as one, unless a quote comes first."""
    if not isinstance(value, str):
        return as_text(value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def _write_best(ranking: Ranking, folder: SweepFolder) -> bool:
    folder_of_best = folder.path / trial_name(ranking.trials[0].number)
    if not ranking.trials[0].rank:
        folder.best.unlink(missing_ok=True)
        return False
    settings = read_settings(RunFolder(folder_of_best).config)
    # Its own out, so that training it further never changes the trial.
    settings["out"] = str(folder.path / folder_of_best.name.replace("trial", "best"))
    settings["report"] = ranking.sweep.settings.get("report", True)
    score = ranking.trials[0].scores[ranking.metric]
    metric = one_line(ranking.metric)
    comment = f"# The settings of {folder_of_best.name}, whose {metric} is {score:.6g}.\n"
    atomic.write_text(folder.best, comment + to_text(settings))
    return True

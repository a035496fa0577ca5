"""The ranking of a sweep's trials: as a table, as CSV files, and as `best.yaml`."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, listing, plural
from hpctrain.base.log import logger
from hpctrain.base.scores import part_of, place_of
from hpctrain.report.page import as_text, duration, one_line
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.yaml_file import read_settings, to_text
from hpctrain.sweep.folder import Sweep, SweepFolder, trial_name
from hpctrain.sweep.ranking import Ranking, rank

_WIDEST_VALUE = 40


def show_status(sweep: Sweep) -> None:
    """Print the ranking, and write its files if the sweep has a folder yet."""
    ranking, folder = rank(sweep), SweepFolder(sweep.out)
    lines = [*_table(ranking), *_table_of_groups(ranking), *_counts_and_reasons(ranking)]
    if folder.manifest.exists():
        try:
            lines += _write_files(ranking, folder)
        except OSError as error:
            logger.warning(f"Cannot write the results in {folder.path}: {error.strerror}.")
        except InputError as error:
            logger.warning(f"Cannot write {folder.best}. {error}")
    print("\n".join(lines), flush=True)


def _write_files(ranking: Ranking, folder: SweepFolder) -> list[str]:
    """Write the files that are the sweep's to write, and give lines that say so."""
    lines: list[str] = []
    written: list[str] = []
    for path, write, is_due in (
        (folder.results, _write_results, True),
        (folder.averages, _write_averages, ranking.averages),
        (folder.best, _write_best, ranking.trials[0].rank),
    ):
        if not folder.may_replace(path):
            if is_due:
                lines.append(f"{path} is not the sweep's, and stays as it is. Move it away.")
        elif is_due:
            write(ranking, folder)
            written.append(path.name if written else str(path))
        else:
            path.unlink(missing_ok=True)
    if len(written) > 1:
        lines.append(f"Wrote {', '.join(written[:-1])} and {written[-1]}")
    elif written:
        lines.append(f"Wrote {written[0]}")
    return lines


def _table(ranking: Ranking) -> list[str]:
    sweep = ranking.sweep
    rows = [["Rank", "Trial", "State", ranking.metric, *sweep.keys, "Epochs", "Time"]]
    for number, state, scores, _, place, _ in ranking.trials:
        values = map(_cell, sweep.values(number).values())
        effort = [str(scores.get("epochs", "")), duration(scores.get("train_seconds"))]
        rows.append(
            [
                str(place or ""),
                str(number),
                state,
                _digits(scores.get(ranking.metric)),
                *values,
                *effort,
            ]
        )
    return _aligned(rows)


def _table_of_groups(ranking: Ranking) -> list[str]:
    if not ranking.averages:
        return []
    sweep = ranking.sweep
    rows = [["Rank", "Trials", "State", ranking.metric, "Deviation", *sweep.values_of_group(0), ""]]
    for group in ranking.averages:
        values = map(_cell, sweep.values_of_group(group.numbers[0]).values())
        numbers = _digits(group.mean), _digits(group.deviation)
        rows.append(
            [
                str(group.rank or ""),
                listing(group.numbers, 6),
                group.state,
                *numbers,
                *values,
                group.reason,
            ]
        )
    return ["", f"Averaged over {listing(sweep.average_over)}:", *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    shape = "  ".join(f"{{:{max(1, *map(len, column))}}}" for column in zip(*rows, strict=True))
    return [shape.format(*row).rstrip() for row in rows]


def _digits(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def _counts_and_reasons(ranking: Ranking) -> list[str]:
    lines = ["", ", ".join(f"{count:,} {state}" for state, count in ranking.counts().items())]
    by_reason: dict[str, list[str]] = {}
    for trial in ranking.trials:
        if trial.reason:
            by_reason.setdefault(trial.reason, []).append(str(trial.number))
    for reason, numbers in by_reason.items():
        lines.append(f"{plural('Trial', len(numbers))} {', '.join(numbers)}: {one_line(reason)}")
    if ranking.objection:
        lines.append(f"No trial has a rank. {one_line(ranking.objection)}")
    return lines


def _cell(value: object) -> str:
    text = one_line(as_text(value))
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"


def _write_results(ranking: Ranking, folder: SweepFolder) -> None:
    sweep = ranking.sweep
    present = {name for trial in ranking.trials for name in trial.scores}
    others = sorted(present - {ranking.metric, "epochs"}, key=lambda k: (part_of(k), place_of(k)))
    metrics = [ranking.metric, *others]
    rows = (
        [
            place,
            number,
            state,
            *map(_inert, sweep.values(number).values()),
            *map(scores.get, [*metrics, "epochs"]),
            _inert(reason),
        ]
        for number, state, scores, reason, place, _ in ranking.trials
    )
    _write_csv(
        folder.results,
        ["rank", "trial", "state", *sweep.keys, *metrics, "epochs_done", "reason"],
        rows,
    )


def _write_averages(ranking: Ranking, folder: SweepFolder) -> None:
    of_group, rows = ranking.sweep.values_of_group, []
    for group in ranking.averages:
        values, trials = (
            map(_inert, of_group(group.numbers[0]).values()),
            " ".join(map(str, group.numbers)),
        )
        rows.append(
            [group.rank, trials, group.state, *values, group.mean, group.deviation, group.reason]
        )
    _write_csv(
        folder.averages,
        ["rank", "trials", "state", *of_group(0), ranking.metric, "deviation", "reason"],
        rows,
    )


def _write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic.replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _inert(value: object) -> str:
    """Return a value as CSV text, with a quote before anything that looks like a formula."""
    if not isinstance(value, str):
        return as_text(value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def _write_best(ranking: Ranking, folder: SweepFolder) -> None:
    folder_of_best = folder.path / trial_name(ranking.trials[0].number)
    settings = read_settings(RunFolder(folder_of_best).config)
    # Its own out, so that training it further never changes the trial.
    settings["out"] = str(folder.path / folder_of_best.name.replace("trial", "best"))
    settings["report"] = ranking.sweep.settings.get("report", True)
    metric = one_line(ranking.metric)
    why = f"whose {metric} is {_digits(ranking.trials[0].scores[ranking.metric])}"
    if ranking.averages:
        group = ranking.averages[0]
        why = f"one of the trials {listing(group.numbers)}, whose mean {metric} is "
        why += _digits(group.mean)
    comment = f"# The settings of {folder_of_best.name}, {why}.\n"
    atomic.write_text(folder.best, comment + to_text(settings))

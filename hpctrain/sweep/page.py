"""Gathers the numbers for a sweep's `report.html`."""

from contextlib import suppress
from pathlib import Path

from hpctrain.errors import InputError
from hpctrain.report.sweep_page import MOST_TRIALS, Trial, thin_curve, write_sweep_page
from hpctrain.runs.folder import RunFolder
from hpctrain.sweep.definition import Sweep
from hpctrain.sweep.folder import trial_name
from hpctrain.sweep.results import rank


def write_page(sweep: Sweep) -> Path:
    ranking = rank(sweep)
    shown = ranking.trials[:MOST_TRIALS]
    by_epoch = ranking.metric if ranking.metric.startswith("valid_") else "train_loss"
    trials = []
    for index, (number, state, scores, reason) in enumerate(shown):
        run, curve = RunFolder(sweep.out / trial_name(number)), []
        with suppress(InputError):  # one damaged file should not cost the whole page
            curve = [epoch.get(by_epoch) for epoch in run.read_metrics()] if scores else []
        page = f"{run.path.name}/report.html"
        trials.append(
            Trial(
                number, ranking.place(index), state, sweep.values(number), scores, reason,
                thin_curve(curve, len(shown)), page if (sweep.out / page).exists() else None,
            )
        )  # fmt: skip
    return write_sweep_page(
        sweep.out, trials, ranking.metric, by_epoch, ranking.counts(), sweep.settings
    )

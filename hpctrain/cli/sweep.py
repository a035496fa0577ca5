"""Submit, run or rank the trials of a sweep: a settings file with one more key, sweep."""

import argparse
from contextlib import chdir
from pathlib import Path

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.sweep.folder import Sweep, SweepFolder
from hpctrain.sweep.opening import open_sweep, proposed_sweep
from hpctrain.sweep.results import show_status
from hpctrain.sweep.states import OVER, trial_states

_ACTIONS = {
    "submit": "Submit the trials that are neither finished nor queued, as one SLURM array.",
    "run": "Train one trial, or all in turn, on the ranks at hand.",
    "status": "Rank the trials, and write results.csv and best.yaml.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="submit|run|status")
    parsers = {n: actions.add_parser(n, help=job, description=job) for n, job in _ACTIONS.items()}
    for action in parsers.values():
        action.add_argument(
            "file", type=Path, metavar="FILE", help="The sweep's YAML file, or later its folder."
        )
    parsers["submit"].epilog = "Other options after FILE go to sbatch, and win over the file's."
    add = parsers["submit"].add_argument
    add("--dry_run", "--dry-run", action="store_true", help="Write and show the script only.")
    add("--max_running", type=int, metavar="N", help="The most tasks at a time.")
    add("--trials_per_task", type=int, metavar="N", help="Trials that one task takes in turn. [1]")
    add = parsers["run"].add_argument
    add("--index", type=int, metavar="N", help="The trial. Unset, the array's task, or else all.")
    add("--job_seconds", type=float, metavar="S", help="The job's age, which counts to max_time.")


def run(arguments: argparse.Namespace, other_words: list[str]) -> int | None:
    if arguments.action == "submit":
        _submit(arguments, other_words)
    elif other_words:
        raise InputError(
            f"`sweep {arguments.action}` does not take {other_words[0]}. See its --help. "
            "Settings go in the sweep's file."
        )
    elif arguments.action == "run":
        return _train(arguments)
    else:
        show_status(open_sweep(arguments.file, to_train=False))
    return None


def _submit(arguments: argparse.Namespace, sbatch_words: list[str]) -> None:
    from hpctrain.sweep.resources import Resources, parse_words
    from hpctrain.sweep.submitting import submit

    extra = parse_words(sbatch_words)
    sweep = _open_whole_sweep(arguments.file, Group(), trains_here=False)
    resources = Resources.of(sweep.slurm).overridden(
        extra, arguments.max_running, arguments.trials_per_task
    )
    submit(sweep, resources, extra, arguments.dry_run)


def _train(arguments: argparse.Namespace) -> int:
    from hpctrain.cli.flags import process_start
    from hpctrain.distributed.startup import join
    from hpctrain.sweep.running import array_task, run_trials, trials_left

    group, started = join(), process_start() - (arguments.job_seconds or 0)
    index = array_task() if arguments.index is None else arguments.index
    if index is None:
        sweep = _open_whole_sweep(arguments.file, group, trains_here=True)
        has_failures = run_trials(sweep, group.run_on_root(lambda: trials_left(sweep)), started)
        group.run_on_root(lambda: show_status(sweep))
        return 1 if has_failures else 0
    sweep = group.run_on_root(lambda: open_sweep(arguments.file, to_train=True))
    if not 0 <= index < sweep.count:
        raise InputError(f"There is no trial {index}. The sweep has 0 to {sweep.count - 1}.")
    return run_trials(sweep, [index], started)


def _open_whole_sweep(path: Path, group: Group, trains_here: bool) -> Sweep:
    """Open a sweep to train, and store its edits once its finished trials have been rechecked."""
    from hpctrain.sweep.rechecking import recheck, trials_to_recheck
    from hpctrain.sweep.resources import Resources

    sweep, is_stored = group.run_on_root(lambda: proposed_sweep(path, to_train=True))
    trials = group.run_on_root(lambda: trial_states(sweep))
    trains_on = any(trial.state not in OVER for trial in trials)
    # A task's setup lines may provide data or modules that are not here. Its trial checks itself.
    if trains_here or not trains_on or not Resources.of(sweep.slurm).setup:
        numbers = group.run_on_root(lambda: trials_to_recheck(sweep, trials))
        with chdir(sweep.directory if Path(sweep.directory).is_dir() else "."):
            recheck(sweep, numbers, group, trains_on)
    if not is_stored:
        group.run_on_root(lambda: SweepFolder(sweep.out).write(sweep))
    return sweep

"""Finds the sweep that a command names, and keeps an edited file away from old results."""

from dataclasses import replace
from pathlib import Path

from hpctrain.base.errors import InputError, blaming, listing
from hpctrain.base.options import checked_path, working_directory
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.yaml_file import read_settings
from hpctrain.sweep.folder import Sweep, SweepFolder, TrialFolder, changes, trial_name
from hpctrain.sweep.states import Queue, own_files, standing_of
from hpctrain.sweep.yardstick import require_one_yardstick


def open_sweep(path: Path, to_train: bool) -> Sweep:
    """Open a sweep from its file or folder. Only with `to_train` does it claim the folder."""
    sweep, is_stored = proposed_sweep(path, to_train)
    if to_train and not is_stored:
        SweepFolder(sweep.out).write(sweep)
    return sweep


def proposed_sweep(path: Path, to_train: bool) -> tuple[Sweep, bool]:
    """Return the sweep that a file or folder gives, and whether it is the stored one."""
    if path.is_dir():
        return _stored_sweep(path, to_train), True
    source = read_settings(path)
    folder = SweepFolder(_out(path, source))
    stored = folder.read()
    if stored and _is_current(stored, source, to_train) and (not to_train or folder.is_own(stored)):
        return stored, True
    from hpctrain.sweep.trials import make_sweep  # its imports take longer than a status

    with blaming(path):
        sweep = make_sweep(source, folder.path, runs_code=to_train)
        require_one_yardstick(sweep, stored)
    if stored:
        sweep = replace(sweep, has_former_ranking=stored.has_former_ranking)
        _require_same_trials(path, stored, sweep)
    else:
        _require_vacant(folder)
    if stored and not to_train:  # so that the report ranks as the status did
        averaged = [key for key in sweep.average_over if key in stored.keys]
        if (stored.metric, stored.average_over) != (sweep.metric, averaged):
            folder.write_ranking(sweep.metric, averaged)
    return sweep, False


def _stored_sweep(path: Path, to_train: bool) -> Sweep:
    folder = SweepFolder(path.absolute())
    if not (stored := folder.read()):
        raise InputError(f"{path} holds no sweep. Give the sweep's YAML file.")
    if to_train and not folder.is_own(stored):
        raise InputError(
            f"{path} is not signed as your own sweep, so the code and the shell lines that it "
            "names are not run unasked. Give the sweep's YAML file instead."
        )
    return stored


def _out(path: Path, source: dict[str, object]) -> Path:
    if "sweep" not in source:
        raise InputError(
            f"{path} has no key sweep. Add one such as `sweep: {{lr: [0.001, 0.01]}}`, or train "
            "it with `hpctrain fit --config`."
        )
    out = source.get("out")
    if not isinstance(out, str | int | float) or out == "":
        raise InputError(f"{path}: Set out to a folder for the sweep, as in `out: runs/sweep`.")
    with blaming(f"{path}: out"):
        return Path(checked_path(str(out))).absolute()


def _is_current(stored: Sweep, source: dict[str, object], to_train: bool) -> bool:
    """Whether the stored sweep, which has been checked, is what the file would give."""
    if repr(stored.source) != repr(source):  # the order of the swept settings counts
        return False
    if not to_train:
        return True
    from hpctrain.optim.spec_parser import read_optimizer_lines

    return stored.directory == str(working_directory()) and all(
        read_optimizer_lines(name) == lines for name, lines in stored.optimizer_files.items()
    )


def _require_same_trials(path: Path, old: Sweep, new: Sweep) -> None:
    """Refuse an edit of the file that changes a trial which has results or is under way."""
    queue = Queue(old.out)
    for number in range(old.count):
        found = ["it is no longer in the sweep"]
        if number < new.count:
            found = changes(old.identity_of(number), new.identity_of(number))
        if not found:
            continue
        state = standing_of(old, number, queue).state
        is_active = state in ("queued", "running")
        if not is_active and number < new.count and _has_trained_as(new, number):
            continue  # An extension that never began is taken back.
        if is_active or RunFolder(old.out / trial_name(number)).has_results():
            raise InputError(
                f"{path} has changed since {old.out / trial_name(number)} "
                f"{'was submitted' if state == 'queued' else 'started'}: {'; '.join(found[:8])}. "
                f"Undo that, set another out, or {'cancel' if is_active else 'remove'} the trials "
                "that it changes."
            )


def _has_trained_as(sweep: Sweep, number: int) -> bool:
    """Whether a trial's results fit this sweep."""
    try:
        return all(own_files(sweep, number, TrialFolder(sweep.out, number)))
    except InputError:
        return False


def _require_vacant(folder: SweepFolder) -> None:
    ours = (
        folder.results,
        folder.averages,
        folder.best,
        folder.script,
        folder.path / "summary.json",
    )
    # Another task of the same array may have claimed the folder just now.
    if (taken := [path.name for path in ours if path.exists()]) and not folder.manifest.exists():
        raise InputError(
            f"{folder.path} holds {listing(taken)} from something else. Set another out."
        )

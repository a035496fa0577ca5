"""Sends the trials that are neither finished nor under way to SLURM, as one array."""

import math
import re
import shutil
from contextlib import chdir, suppress

from hpctrain import atomic
from hpctrain.cluster import slurm
from hpctrain.errors import InputError, RunError
from hpctrain.log import logger
from hpctrain.runs.lease import Lease
from hpctrain.sweep.definition import Sweep
from hpctrain.sweep.folder import SweepFolder
from hpctrain.sweep.resources import Options, Resources
from hpctrain.sweep.script import Tasks, sbatch_script, spans
from hpctrain.sweep.states import survey

_USUAL_MAX_ARRAY_SIZE = 1001
_LONGEST_SPANS = 2000
_MOST_PATHS_CHECKED = 100


def submit(sweep: Sweep, resources: Resources, extra: Options, dry_run: bool) -> None:
    """`extra` holds the options from the command line, which `resources` has as well."""
    if "ranks" in sweep.keys:
        raise InputError("An array's tasks all have the same ranks. Sweep parallel_processes.")
    has_slurm = bool(shutil.which("sbatch"))
    if not (has_slurm or dry_run):
        raise InputError("There is no sbatch on PATH. Without SLURM, use `hpctrain sweep run`.")
    folder = SweepFolder(sweep.out)
    try:
        folder.logs.mkdir(exist_ok=True)
        try:
            lease = Lease(folder.path)
        except InputError:
            raise InputError(f"Another submit is at work in {folder.path}. Try again.") from None
        try:
            _submit(sweep, resources, extra, dry_run)
        finally:
            lease.release()
    except OSError as error:
        raise InputError(f"Cannot write in {folder.path}: {error.strerror}.") from None


def _submit(sweep: Sweep, resources: Resources, extra: Options, dry_run: bool) -> None:
    folder = SweepFolder(sweep.out)
    try:
        live, (ids, size) = slurm.live_jobs(), _array_limits()
    except RunError as error:
        if not dry_run:
            raise
        logger.warning(f"{error} The script assumes an empty queue and the usual MaxArraySize.")
        live, ids, size = {}, _USUAL_MAX_ARRAY_SIZE, _USUAL_MAX_ARRAY_SIZE
    done = ("finished", "running", "queued")
    numbers = [trial.number for trial in survey(sweep, live) if trial.state not in done]
    if not numbers:
        print(f"Nothing to submit: all {sweep.count:,} trials are finished, running or queued.")
        return
    _warn_of_missing_data(sweep)
    packed = max(resources.trials_per_task, math.ceil(len(numbers) / size))
    if packed > resources.trials_per_task:
        print(f"An array holds {size:,} tasks here, so each takes up to {packed} trials in turn.")
    tasks = _tasks(numbers, packed, ids)
    script = sbatch_script(sweep, resources, tasks)
    atomic.write_text(folder.script, script)
    what = (
        f"{len(numbers):,} of {sweep.count:,} trials in {len(tasks):,} task{'s' * (len(tasks) > 1)}"
    )
    if dry_run:
        print(f"{script}\nWrote {folder.script} for {what}, and submitted nothing.")
        return
    # On the command line too, where they win over the SBATCH_ variables.
    words = [f"--{name}" if value is None else f"--{name}={value}" for name, value in extra.items()]
    answer = slurm.command("sbatch", "--parsable", *words, str(folder.script))
    if not (job := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise RunError(f"sbatch named no job, and said {answer!r}. Look at squeue before retrying.")
    folder.note_submission(job[1], tasks)
    print(f"Submitted array {job[1]}: {what}. The logs go to {folder.logs}.")


def _array_limits() -> tuple[int, int]:
    """The site's bounds on task ids, and on the number of tasks."""
    config = slurm.command("scontrol", "show", "config")
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", config, re.MULTILINE)
    ids = int(found[1]) if found else _USUAL_MAX_ARRAY_SIZE
    found = re.search(r"\bmax_array_tasks=(\d+)", config)
    if not (size := min(ids, int(found[1])) if found else ids):
        raise InputError("This SLURM allows no arrays. Use `hpctrain sweep run` in a plain job.")
    return ids, size


def _tasks(numbers: list[int], packed: int, ids: int) -> Tasks:
    """Where it can be, a task's id is its trial's number."""
    if packed == 1 and numbers[-1] < ids and len(spans(numbers)) <= _LONGEST_SPANS:
        return {number: [number] for number in numbers}
    return dict(enumerate(numbers[at : at + packed] for at in range(0, len(numbers), packed)))


def _warn_of_missing_data(sweep: Sweep) -> None:
    """Not an error, since an earlier job or the setup lines may yet put it there."""
    from hpctrain.data.sources.paths import find_files

    for name in ("train", "valid"):
        swept = sweep.grid.get(name) or sweep.drawn.get(name)
        distinct = {str(paths): paths for paths in swept or [sweep.settings.get(name)] if paths}
        for paths in list(distinct.values())[:_MOST_PATHS_CHECKED]:
            with suppress(OSError), chdir(sweep.directory):
                try:
                    find_files(map(str, paths if isinstance(paths, list) else [paths]))
                except InputError as error:
                    logger.warning(f"{error} Trials fail if that is still so when they start.")

"""Sends the trials that are neither finished nor under way to SLURM, as one array."""

import math
import re
import shlex
import shutil
import sys
from contextlib import chdir, suppress

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, RunError, file_errors, plural
from hpctrain.base.log import logger
from hpctrain.base.options import as_list
from hpctrain.cluster import slurm
from hpctrain.runs.lease import Lease
from hpctrain.sweep.folder import Sweep, SweepFolder
from hpctrain.sweep.resources import Options, Resources
from hpctrain.sweep.states import OVER, trial_states
from hpctrain.sweep.trials import settings_of

_USUAL_MAX_ARRAY_SIZE = 1001
_LONGEST_SPANS = 2000
_MOST_PATHS_CHECKED = 100
Tasks = dict[int, list[int]]  # each array task's trials

_WARNING_SECONDS = 120

_TRAIN = """\
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID

# srun ends with status 1 if a busy controller does not answer. A trial that it has not reached
# gets more tries.
train() {{
  local note status
  note={out}/$(printf trial-%04d "$1")/trial.json
  for pause in 2 10 30 60 120 ''; do
    {srun} \\
      {run} --index "$1" --job_seconds "$SECONDS"
    status=$?
    [ $status = 1 ] && [ "$pause" ] || return $status
    grep -qsE "\\"job\\": \\"$task\\", .*\\"ended\\": (null|\\"failed\\")" "$note" && return 1
    sleep $((pause + RANDOM % pause))
  done
}}

"""

_ONE_TRIAL = """\
train "$SLURM_ARRAY_TASK_ID"
"""

_SEVERAL_TRIALS = """\
trials_of_task=(
{table}
)

# Repeats a command of SLURM for as long as its controller is busy.
patiently() {{
  local said
  until said=$("$@" 2>&1); do
    echo "$said" >&2
    grep -qE 'timed out|Unable to contact|Unexpected m|Zero Bytes|failure|Rate limit' <<<"$said" ||
      return 1
    sleep $((1 + RANDOM % 4))
  done
}}

# This shell takes the warning of the time limit, which would be lost between two trials.
warned=
trap 'warned=yes; patiently scancel --signal=USR1 "$task"' USR1

worst=0
for trial in ${{trials_of_task[$SLURM_ARRAY_TASK_ID]}}; do
  if [ "$warned" ]; then
    [ "${{SLURM_RESTART_COUNT:-0}}" -lt {most_requeues} ] && patiently scontrol requeue "$task" ||
      echo "hpctrain: error: the task is not requeued. Run hpctrain sweep submit again." >&2
    exit 75
  fi
  train "$trial" &  # with an srun of its own, so that a crash ends only that trial
  wait $!
  status=$?
  if [ "$warned" ]; then  # the signal has cut the wait short
    wait $!
    status=$?
  fi
  if [ $status = 75 ]; then exit 75; fi  # saved, and requeued if the job may be
  if [ $status != 0 ]; then worst=$status; fi
done
exit $worst
"""


def submit(sweep: Sweep, resources: Resources, extra: Options, dry_run: bool) -> None:
    """Submit the sweep. `extra` holds the command line's options, which `resources` has too."""
    if "ranks" in sweep.keys:
        raise InputError("An array's tasks all have the same ranks. Sweep parallel_processes.")
    if not (dry_run or shutil.which("sbatch")):
        raise InputError("There is no sbatch on PATH. Without SLURM, use `hpctrain sweep run`.")
    folder = SweepFolder(sweep.out)
    with file_errors(f"Cannot write in {folder.path}"):
        folder.logs.mkdir(exist_ok=True)
        try:
            lease = Lease(folder.path)
        except InputError:
            raise InputError(f"Another submit is at work in {folder.path}. Try again.") from None
        try:
            _submit(sweep, resources, extra, dry_run)
        finally:
            lease.release()


def _submit(sweep: Sweep, resources: Resources, extra: Options, dry_run: bool) -> None:
    folder = SweepFolder(sweep.out)
    if not folder.may_replace(folder.script):
        raise InputError(f"{folder.script} is not the sweep's. Move it away.")
    try:
        live, (ids, size) = slurm.live_jobs(), _array_limits()
    except RunError as error:
        if not dry_run:
            raise
        logger.warning(f"{error} The script assumes an empty queue and the usual MaxArraySize.")
        live, ids, size = {}, _USUAL_MAX_ARRAY_SIZE, _USUAL_MAX_ARRAY_SIZE
    done = (*OVER, "running", "queued")
    numbers = [trial.number for trial in trial_states(sweep, live) if trial.state not in done]
    if not numbers:
        print(f"Nothing to submit: all {sweep.count:,} trials are finished, running or queued.")
        return
    _warn_of_missing_data(sweep)
    packed = max(resources.trials_per_task, math.ceil(len(numbers) / size))
    if packed > resources.trials_per_task:
        print(f"An array holds {size:,} tasks here, so each takes up to {packed} trials in turn.")
    tasks = _tasks(numbers, packed, ids)
    script = _script(sweep, resources, tasks)
    atomic.write_text(folder.script, script)
    what = (
        f"{len(numbers):,} of {sweep.count:,} trials in {len(tasks):,} {plural('task', len(tasks))}"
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
    """Return the site's bounds on task ids and on the number of tasks in an array."""
    config = slurm.command("scontrol", "show", "config")
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", config, re.MULTILINE)
    ids = int(found[1]) if found else _USUAL_MAX_ARRAY_SIZE
    found = re.search(r"\bmax_array_tasks=(\d+)", config)
    if not (size := min(ids, int(found[1])) if found else ids):
        raise InputError("This SLURM allows no arrays. Use `hpctrain sweep run` in a plain job.")
    return ids, size


def _tasks(numbers: list[int], packed: int, ids: int) -> Tasks:
    """Assign trials to array tasks. Where possible, a task's id is its trial's number."""
    if packed == 1 and numbers[-1] < ids and len(_spans(numbers)) <= _LONGEST_SPANS:
        return {number: [number] for number in numbers}
    return dict(enumerate(numbers[at : at + packed] for at in range(0, len(numbers), packed)))


def _warn_of_missing_data(sweep: Sweep) -> None:
    """Warn of data that is not there. An earlier job or the setup lines may still create it."""
    from hpctrain.data.sources.paths import find_files

    for name in ("train", "valid"):
        swept = sweep.grid.get(name) or sweep.drawn.get(name)
        distinct = {str(paths): paths for paths in swept or [sweep.settings.get(name)] if paths}
        for paths in list(distinct.values())[:_MOST_PATHS_CHECKED]:
            with suppress(OSError), chdir(sweep.directory):
                try:
                    find_files(map(str, as_list(paths)))
                except InputError as error:
                    logger.warning(f"{error} Trials fail if that is still so when they start.")


def _script(sweep: Sweep, resources: Resources, tasks: Tasks) -> str:
    is_direct = all(trials == [task] for task, trials in tasks.items())
    options = _defaults(sweep, resources, tasks, is_direct) | resources.options
    cpus = '${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}'
    body = (_TRAIN + (_ONE_TRIAL if is_direct else _SEVERAL_TRIALS)).format(
        out=shlex.quote(str(sweep.out)),
        srun=f"{shlex.join(['srun', '--kill-on-bad-exit=1', *resources.srun])} {cpus}",
        run=shlex.join([sys.executable, "-m", "hpctrain", "sweep", "run", str(sweep.out)]),
        most_requeues=settings_of(sweep, 0).max_requeues * max(map(len, tasks.values())),
        table="\n".join(f'  [{t}]="{" ".join(map(str, trials))}"' for t, trials in tasks.items()),
    )
    lines = [
        "#!/bin/bash",
        "# Written by `hpctrain sweep submit`. The trials' settings are in sweep.json.",
        *(_directive(name, value) for name, value in options.items()),
        "",
        "export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is set here",
        f"cd {shlex.quote(sweep.directory)} || exit",
        *(["set -e", *resources.setup, "set +e"] if resources.setup else []),
        "",
    ]
    return "\n".join([*lines, body])


def _spans(numbers: list[int]) -> str:
    """Write rising numbers as sbatch takes them: 0-3,7."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][-1] == number - 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return ",".join("-".join(map(str, ends)) for ends in spans)


def _defaults(sweep: Sweep, resources: Resources, tasks: Tasks, is_direct: bool) -> Options:
    logs = str(SweepFolder(sweep.out).logs)
    if "\\" in logs or not logs.isprintable():
        raise InputError(f"SLURM cannot keep logs in {logs!r}. Set out to a plainer path.")
    cap = f"%{resources.max_running}" if resources.max_running else ""
    # In a short job, the usual warning would come before any training.
    warning = min(_WARNING_SECONDS, max(15, (resources.time_limit() or 10**6) // 4))
    options: Options = {
        "job-name": sweep.out.name,
        "array": _spans(list(tasks)) + cap,
        "output": f"{logs.replace('%', '%%')}/%A_%a.log",
        "open-mode": "append",
        "signal": f"{'' if is_direct else 'B:'}USR1@{warning}",
    }
    if "no-requeue" not in resources.options:
        options["requeue"] = None
    counts_tasks = any(name.startswith(("ntasks", "nodes")) for name in resources.options)
    if str(sweep.settings.get("ranks")).isdecimal() and not counts_tasks:
        options["ntasks"] = str(sweep.settings["ranks"])
    if str(sweep.settings.get("threads")).isdecimal() and "cpus-per-gpu" not in resources.options:
        options["cpus-per-task"] = str(sweep.settings["threads"])
    return options


def _directive(name: str, value: str | None) -> str:
    """Return an #SBATCH line. sbatch reads it with its own rules for quotes, and no expansion."""
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"

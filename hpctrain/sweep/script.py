"""The sbatch script of a sweep's array."""

import re
import shlex
import sys
from itertools import groupby

from hpctrain.errors import InputError
from hpctrain.sweep.definition import Sweep
from hpctrain.sweep.folder import SweepFolder
from hpctrain.sweep.resources import Options, Resources
from hpctrain.sweep.trials import settings_of

Tasks = dict[int, list[int]]  # each array task's trials

_WARNING_SECONDS = 120

_ONE_TRIAL = """\
{srun} \\
  {run}
"""

_SEVERAL_TRIALS = """\
trials_of_task=(
{table}
)

# This shell takes the warning of the time limit, which would be lost between two trials.
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
warned=
trap 'warned=yes; scancel --signal=USR1 "$task"' USR1

worst=0
for trial in ${{trials_of_task[$SLURM_ARRAY_TASK_ID]}}; do
  if [ "$warned" ]; then
    if [ "${{SLURM_RESTART_COUNT:-0}}" -lt {most_requeues} ]; then scontrol requeue "$task"; fi
    exit 75
  fi
  # One srun for each trial, so that a crash ends only that one.
  {srun} \\
    {run} --index "$trial" --job_seconds "$SECONDS" &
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


def sbatch_script(sweep: Sweep, resources: Resources, tasks: Tasks) -> str:
    is_direct = all(trials == [task] for task, trials in tasks.items())
    options = _defaults(sweep, resources, tasks, is_direct) | resources.options
    cpus = '${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}'
    body = (_ONE_TRIAL if is_direct else _SEVERAL_TRIALS).format(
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
        f"cd {shlex.quote(sweep.directory)} || exit",
        *(["set -e", *resources.setup, "set +e"] if resources.setup else []),
        "",
    ]
    return "\n".join([*lines, body])


def spans(numbers: list[int]) -> str:
    """Rising numbers as sbatch takes them: 0-3,7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _defaults(sweep: Sweep, resources: Resources, tasks: Tasks, is_direct: bool) -> Options:
    logs = str(SweepFolder(sweep.out).logs)
    if "\\" in logs or not logs.isprintable():
        raise InputError(f"SLURM cannot keep logs in {logs!r}. Set out to a plainer path.")
    cap = f"%{resources.max_running}" if resources.max_running else ""
    # In a short job, the usual warning would come before any training.
    warning = min(_WARNING_SECONDS, max(15, (resources.time_limit() or 10**6) // 4))
    options: Options = {
        "job-name": sweep.out.name,
        "array": spans(list(tasks)) + cap,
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
    """sbatch reads these lines itself, with its own rules for quotes and no expansion."""
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"

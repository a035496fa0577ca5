#!/bin/bash
# A sweep as an array of your own, in which task N trains trial N. For 12 trials, 4 at a time:
#   sbatch --array=0-11%4 slurm/array.sbatch sweep.yaml
# `hpctrain sweep status sweep.yaml` lists the trials. Finished ones return at once.
#SBATCH --job-name=sweep
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
# Before the time limit, the trial saves and requeues its own task.
#SBATCH --requeue
#SBATCH --open-mode=append
export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is loaded below

# Load your MPI module and activate the environment here, unless the submitting shell has.

: "${SLURM_ARRAY_TASK_ID:?submit this script with --array, as in --array=0-11}"

# srun gives up if SLURM's controller is too busy to answer. So it is tried again, until a task has
# started and removed this file.
unstarted=$(mktemp)
for pause in 0 10 30 60 120; do
  sleep $pause
  srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    sh -c 'rm -f "$0"; exec "$@"' "$unstarted" \
    hpctrain sweep run "$@" && exit
  status=$?
  [ -e "$unstarted" ] || break
done
exit $status

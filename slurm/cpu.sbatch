#!/bin/bash
# Trains on CPU nodes. Words after the script's name go to `hpctrain fit`, and sbatch's own
# options replace the lines below:
#
#   sbatch --nodes=4 slurm/cpu.sbatch --train data/ --valid_fraction 0.1 --out runs/first
#
#SBATCH --job-name=hpctrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#
# Before the time limit, and after preemption or a stall, the job requeues itself, and the same
# command resumes. Without append, each restart would empty the log.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is loaded below

# Load the MPI that Horovod was built with, and the Python environment, for example:
#   module load openmpi
#   source ~/venvs/hpctrain/bin/activate

# srun gives up if SLURM's controller is too busy to answer. So it is tried again, until a task has
# started and removed this file.
unstarted=$(mktemp)
for pause in 0 10 30 60 120; do
  sleep $pause
  # If `hpctrain check` says that MPI sees one rank, add --mpi=pmix (see `srun --mpi=list`).
  # Some versions of srun do not inherit --cpus-per-task from the job, so it is passed on.
  srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    sh -c 'rm -f "$0"; exec "$@"' "$unstarted" \
    python -m hpctrain.fit "$@" && exit
  status=$?
  [ -e "$unstarted" ] || break
done
exit $status

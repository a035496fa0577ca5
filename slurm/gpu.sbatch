#!/bin/bash
# Trains on GPU nodes, with one rank for each GPU. Words after the script's name go to
# `hpctrain fit`, and sbatch's own options replace the lines below:
#
#   sbatch --partition=gpu --nodes=2 slurm/gpu.sbatch --config run.yaml
#
#SBATCH --job-name=hpctrain
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#
# Keep these two equal. Every rank then sees all GPUs of its node, which NCCL needs for its direct
# links, and takes the one of its local rank. On Intel's GPUs, add --device xpu.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#
# Cores for the readers that keep each GPU fed.
#SBATCH --cpus-per-task=4
#
# Before the time limit, and after preemption or a stall, the job requeues itself, and the same
# command resumes. Without append, each restart would empty the log.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is loaded below

# Load the MPI and CUDA that Horovod was built with, and the Python environment, for example:
#   module load openmpi cuda nccl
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
    python -m hpctrain.fit --device cuda --workers 2 "$@" && exit
  status=$?
  [ -e "$unstarted" ] || break
done
exit $status

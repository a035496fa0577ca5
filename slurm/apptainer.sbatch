#!/bin/bash
# Trains in an Apptainer container that holds hpctrain and its MPI. The first word is the image,
# and the others go to `hpctrain fit`. This script has not been run with a real Apptainer.
#
#   sbatch --nodes=2 slurm/apptainer.sbatch hpctrain.sif --config run.yaml
#
#SBATCH --job-name=hpctrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A container has none of SLURM's commands. So this shell takes the warning, and requeues the job.
#SBATCH --signal=B:USR1@120
set -uo pipefail
export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is loaded below
image=${1:?name the image first}
shift
most_requeues=10

warned=
trap 'warned=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# srun gives up if SLURM's controller is too busy to answer. So it is tried again, until a task has
# started and removed this file.
unstarted=$(mktemp)
for pause in 0 10 30 60 120; do
  sleep $pause
  # The MPI in the image must speak srun's plugin. Add --nv for NVIDIA GPUs, or --rocm for AMD's.
  # With --cleanenv, the ranks would not find each other.
  srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    sh -c 'rm -f "$0"; exec "$@"' "$unstarted" \
    apptainer exec "$image" python -m hpctrain.fit "$@" &
  wait $! && exit
  status=$?
  [ -e "$unstarted" ] && [ -z "$warned" ] || break
done
if [ "$warned" ]; then  # the signal has cut the wait short
  wait $!
  status=$?
  if [ $status = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt $most_requeues ]; then
    for pause in 2 5 10 20 40; do
      scontrol requeue "$SLURM_JOB_ID" && break
      sleep $pause
    done
  fi
fi
exit $status

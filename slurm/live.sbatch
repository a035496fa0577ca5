#!/bin/bash
# Runs a simulation and `hpctrain fit --follow` side by side in one allocation. The words before
# `--` are the simulation's command, and those after it go to `hpctrain fit`:
#
#   sbatch slurm/live.sbatch python -m mpi4py docs/examples/pendulums.py shards run \
#     -- --train shards --valid_fraction 0.1 --epoch_steps 200 --epochs 50 --out run
#
#SBATCH --job-name=hpctrain-live
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#
# Before the time limit, training requeues the whole job. The simulation then starts again too, so
# it must be able to go on from its own output.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export SLURM_EXPORT_ENV=ALL  # or after --export=NONE, srun would drop what is loaded below

# Load the MPI that Horovod was built with, and the Python environment, for example:
#   module load openmpi
#   source ~/venvs/hpctrain/bin/activate

# How many of each node's tasks train. The others simulate.
trainers=1

simulation=()
while [ "${1?Put -- between the simulation and the settings of fit.}" != -- ]; do
  simulation+=("$1")
  shift
done
shift

# With --exact and a share of the memory, neither step waits for the other to end.
step() {
  local tasks=$1 memory=()
  shift
  if [ -n "${SLURM_MEM_PER_NODE:-}" ]; then
    memory=(--mem=$((SLURM_MEM_PER_NODE * tasks / SLURM_NTASKS_PER_NODE)))
  fi
  srun --exact --ntasks=$((tasks * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$tasks" "${memory[@]}" \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 "$@"
}

step $((SLURM_NTASKS_PER_NODE - trainers)) "${simulation[@]}" &
simulating=$!

# The simulation's output is worth having even if training fails, so the job waits for both.
status=0
step "$trainers" python -m hpctrain.fit --follow "$@" || status=$?
wait $simulating || status=$?
exit $status

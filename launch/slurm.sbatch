#!/usr/bin/env bash
# Runs a dist-iova command under torchrun, with a rank for each GPU. With dist_iova's environment active:
#   sbatch --nodes 4 launch/slurm.sbatch train DATA --out RUN
#SBATCH --job-name=dist-iova
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Not TERM, which the script could not tell from scancel.
#SBATCH --signal=B:USR1@300
set -euo pipefail

command=${1:?give a command, such as: train DATA --out RUN}
restarts=${SLURM_RESTART_COUNT:-0}
most_restarts=20 # or a time limit too short for any progress would requeue for ever
if [[ $command == train ]] && ((restarts > 0)); then
  set -- "$@" --resume
fi

# The time that ranks get to save; torchrun's own is 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

out_of_time=false
# Through scancel, since srun answers a SIGTERM by killing its tasks.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
trap : TERM # outlive a scancel or a preemption, while the ranks save

# One node's exit must not kill another that is still saving.
# shellcheck disable=SC2016 # each node expands its own variables
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" \
  bash -c 'exec torchrun --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"' - \
  --nnodes "$SLURM_JOB_NUM_NODES" --master-addr "${hosts%%$'\n'*}" --master-port $((20000 + SLURM_JOB_ID % 10000)) \
  -m dist_iova "$@" &
step=$!

# A trapped signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $out_of_time && [[ $command == train ]] && ((status != 0 && restarts < most_restarts)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

#!/usr/bin/env bash
# Usage, in an activated environment: sbatch slurm.sbatch EXPERIMENT --out /shared/runs/NAME
# Every node must see the output folder and the data.
#SBATCH --job-name=advjury
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit, SIGUSR1 comes to this script and ends its `wait`.
warned=
trap 'warned=yes' USR1

# One task for each GPU; advjury reads the devices and nodes from SLURM.
# Do not bind tasks to GPUs, as --gpus-per-task does: NCCL has to see a task's peers.
srun --kill-on-bad-exit advjury run "$@" &
step=$!
wait "$step"
status=$?

# The tasks finish their batch, save, and exit with 128 + 10. If that takes too long, the job is
# requeued anyway, and goes on from its latest checkpoint.
if [ -n "$warned" ]; then
    kill -USR1 "$step"
    timeout "${SECONDS_TO_SAVE:-240}" tail --pid="$step" -f /dev/null && wait "$step"
    status=$?
fi
if [ "$status" -eq 138 ] || { [ -n "$warned" ] && [ "$status" -ne 0 ]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

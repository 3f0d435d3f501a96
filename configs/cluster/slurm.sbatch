#!/usr/bin/env bash
# Usage, in an activated environment: sbatch slurm.sbatch EXPERIMENT --out /shared/runs/NAME
# Every node must see the output folder and the data.
#SBATCH --job-name=advjury
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# One task for each GPU; advjury reads the devices and nodes from SLURM.
srun advjury run "$@"
status=$?

# Five minutes before the limit every task gets SIGUSR1, saves, and exits with 128 + 10.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

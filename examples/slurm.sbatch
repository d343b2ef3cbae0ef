#!/bin/bash
# A job that saves two minutes before its time is up, and goes back into the queue until the run is finished.
#   sbatch examples/slurm.sbatch experiment=resnet50_cifar10
#SBATCH --time=04:00:00
#SBATCH --gpus=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

srun python -m harness train resume=auto "$@"
status=$?
if [ "$status" -eq 138 ]; then  # 128 + SIGUSR1: stopped, and saved
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

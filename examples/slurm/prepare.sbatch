#!/bin/sh
#SBATCH --job-name=prepare
#SBATCH --partition=cpu
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=2:00:00
#SBATCH --requeue

exec prebake prepare "$1" -o "$2" --part auto --workers "$SLURM_CPUS_PER_TASK"

#!/usr/bin/env bash
# Runs an overlap command under Slurm. Submit it from the project's folder, with the Python
# environment active. Options on sbatch's command line override those below:
#
#   sbatch --nodes 8 launch/slurm.sbatch train my.yaml train.save_every=100 --out runs/a
#
#SBATCH --job-name=overlap
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

NODES=$SLURM_JOB_NUM_NODES
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
JOB=$SLURM_JOB_ID
export NODES HEAD JOB

# One torchrun on each node, with all of its cores and GPUs.
exec srun --ntasks="$NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 \
  "$SLURM_SUBMIT_DIR/launch/torchrun.sh" "$@"

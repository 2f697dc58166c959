#!/usr/bin/env bash
# A template: change the resources and the last line, then run `sbatch launch/slurm.sbatch` from the checkout.
# The checkout, its .venv and the checkpoint folder must be on storage that all nodes share.
#SBATCH --job-name=deepcompile
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
source .venv/bin/activate

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export NODES=$SLURM_JOB_NUM_NODES HEAD=$head_node:$((20000 + SLURM_JOB_ID % 10000)) JOB=$SLURM_JOB_ID

# One torchrun on each node, which starts a rank for each GPU. A requeued job keeps its id, and so resumes.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit launch/nodes.sh --max-restarts 3 \
  examples/train.py --checkpoint "build/checkpoint-$SLURM_JOB_ID" "$@"

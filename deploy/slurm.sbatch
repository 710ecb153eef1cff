#!/usr/bin/env bash
# Several machines under Slurm: sbatch deploy/slurm.sbatch RECIPE [OPTIONS of `rlhf run`]
# Submit it from a folder that every node sees, since the workspace lies there. A requeued job resumes its round.
#SBATCH --job-name=rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail
gpus=$SLURM_GPUS_ON_NODE
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus" \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" --no-python \
  rlhf run "$@" --set hardware.processes="$gpus" --set hardware.nodes="$SLURM_NNODES" --set hardware.ray=null

#!/bin/bash
# Trains on several nodes of a Slurm cluster. The arguments are paramd-run's:
#
#   sbatch --job-name run1 --nodes 4 --gpus-per-node 8 deploy/slurm.sbatch --nproc-per-node 8 train.py
#
# The job's name is the run's, so submitting it again continues the run, as a requeue does. For that,
# the next first node must see the same working directory, or the snapshots must be in S3.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# At the time limit Slurm leaves 30 s by default, which is too little to save a large model.
#SBATCH --signal=TERM@600
set -euo pipefail

if [[ $SLURM_JOB_NAME == *.sbatch ]]; then
  echo "Give sbatch a --job-name, or this run would continue any earlier one without a name." >&2
  exit 2
fi

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The first node may still be saving when another has exited, so srun must not end it.
exec srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  bash -c 'exec paramd-run --node-rank "$SLURM_NODEID" "$@"' paramd-run \
  --nnodes "$SLURM_JOB_NUM_NODES" --master-addr "$first" \
  --job-name "$SLURM_JOB_NAME" --data-dir "paramd-$SLURM_JOB_NAME" "$@"

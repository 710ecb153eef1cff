#!/usr/bin/env bash
# One machine under accelerate: deploy/accelerate.sh GPUS RECIPE [OPTIONS of `rlhf run`]
# The recipe's `hardware` chooses precision and sharding. With `--cpu`, accelerate would start only one process.
set -euo pipefail
gpus=$1
shift
exec accelerate launch --multi_gpu --num_processes "$gpus" --num_machines 1 --no_python \
  rlhf run "$@" --set hardware.processes="$gpus"

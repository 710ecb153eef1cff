#!/usr/bin/env bash
# One machine under torchrun: deploy/torchrun.sh GPUS RECIPE [OPTIONS of `rlhf run`]
# torchrun listens on every interface, so use it only on a network that you trust.
set -euo pipefail
gpus=$1
shift
exec torchrun --master-addr 127.0.0.1 --nproc-per-node "$gpus" --no-python \
  rlhf run "$@" --set hardware.processes="$gpus"

#!/usr/bin/env bash
# One rank for each GPU of this machine, over NCCL.
#   [CUDA_VISIBLE_DEVICES=0,1] launch/gpus.sh [OPTIONS OF torchrun] SCRIPT [ARGUMENTS]
set -euo pipefail
: "${1:?name the script to run, such as examples/train.py}"

export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
# Otherwise restarted ranks would find the addresses of the dead ones in the store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node gpu "$@"

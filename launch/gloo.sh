#!/usr/bin/env bash
# Ranks on this machine's CPUs, over gloo and loopback, whether or not it has GPUs.
#   [RANKS=2] launch/gloo.sh [OPTIONS OF torchrun] SCRIPT [ARGUMENTS]
set -euo pipefail
: "${1:?name the script to run, such as examples/train.py}"

export CUDA_VISIBLE_DEVICES= GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Otherwise restarted ranks would find the addresses of the dead ones in the store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# glibc keeps freed blocks of up to 32 MiB for reuse. Otherwise a step's activations are paged in afresh each time.
export MALLOC_MMAP_THRESHOLD_=${MALLOC_MMAP_THRESHOLD_:-$((32 << 20))}
export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-$((64 << 20))}
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-2}" "$@"

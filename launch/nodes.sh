#!/usr/bin/env bash
# Several nodes. Run the same line on each; RANKS is per node, by default one for each GPU.
#   NODES=2 HEAD=HOST:PORT [RANKS=8] [JOB=name] launch/nodes.sh [OPTIONS OF torchrun] SCRIPT [ARGUMENTS]
set -euo pipefail
: "${NODES:?set it to the number of nodes}"
: "${HEAD:?set it to HOST:PORT, the name of one of the nodes and a free port on it}"
: "${1:?name the script to run, such as examples/train.py}"

# Otherwise restarted ranks would find the addresses of the dead ones in the store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nnodes "$NODES" --nproc-per-node "${RANKS:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "$HEAD" --rdzv-id "${JOB:-deepcompile}" "$@"

#!/usr/bin/env bash
# Set everything up and fine-tune a chat model with TRL: on the GPUs if there are some, otherwise on two gloo ranks.
#   launch/sft.sh [ARGUMENTS OF examples/sft_lora.py]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
set_up trl
exec "$(launcher)" "$CHECKOUT/examples/sft_lora.py" "$@"

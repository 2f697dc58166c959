#!/usr/bin/env bash
# Set everything up and train the example: on the GPUs if there are some, otherwise on two gloo ranks.
#   launch/quickstart.sh [ARGUMENTS OF examples/train.py]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
set_up
exec "$(launcher)" "$CHECKOUT/examples/train.py" "$@"

#!/usr/bin/env bash
# Set everything up and run the tests, against the pinned torch or another in an environment of its own.
#   launch/test.sh [--torch VERSION] [ARGUMENTS OF pytest]
set -euo pipefail
source "$(dirname "$0")/setup.sh"

torch=$PINNED_TORCH
pytest_arguments=()
while (($#)); do
  case $1 in
    --torch) torch=${2:?"--torch needs a version, such as $PINNED_TORCH"} && shift ;;
    --torch=*) torch=${1#*=} ;;
    *) pytest_arguments+=("$1") ;;
  esac
  shift
done

set_up test "$torch"
cd "$CHECKOUT"
exec python -m pytest "${pytest_arguments[@]}"

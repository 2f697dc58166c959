#!/usr/bin/env bash
# Set everything up and run the tests, against the pinned torch or another in an environment of its own.
#   launch/test.sh [--quick] [--torch VERSION] [ARGUMENTS OF pytest]
# --quick tests only the core, and leaves out its slow cases.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

torch=$PINNED_TORCH
pytest_arguments=()
while (($#)); do
  case $1 in
    --quick) pytest_arguments+=(tests/core -m "not slow") ;;
    --torch) torch=${2:?"--torch needs a version, such as $PINNED_TORCH"} && shift ;;
    --torch=*) torch=${1#*=} ;;
    *) pytest_arguments+=("$1") ;;
  esac
  shift
done

set_up test "$torch"
cd "$CHECKOUT"
# A test often keeps just one core busy, so two run at once. A file stays whole, since its cases share graphs.
exec python -m pytest -n 2 --dist loadfile "${pytest_arguments[@]}"

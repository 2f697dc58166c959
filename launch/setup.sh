# shellcheck shell=bash
# Source this file, then call:  set_up [EXTRAS [TORCH_VERSION]]
# It makes a virtual environment in the checkout, installs that torch and the package, and activates it.

PINNED_TORCH=2.13.0
CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

set_up() {
  local extras=${1:-} torch=${2:-$PINNED_TORCH} python=${PYTHON:-python3} venv=$CHECKOUT/.venv
  if [[ ! $torch =~ ^[0-9]+\.[0-9]+[0-9a-z.+]*$ ]]; then
    echo "'$torch' is not a torch version. Give one such as $PINNED_TORCH." >&2
    return 2
  fi
  [[ $torch == "$PINNED_TORCH" ]] || venv+=-torch-$torch

  if [[ ! -x $venv/bin/pip ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "deepcompile needs Python 3.11 or later. Install one, and name it: PYTHON=python3.12 $0" >&2
      return 1
    fi
    "$python" -m venv "$venv" || return
  fi

  # A copy of pyproject.toml records what was installed, so that later runs need no network.
  local record=$venv/installed${extras:+-$extras}.toml
  if ! cmp -s "$CHECKOUT/pyproject.toml" "$record"; then
    echo "Installing torch $torch and deepcompile into $venv" >&2
    (cd "$CHECKOUT" && "$venv/bin/pip" install "torch==$torch" --editable ".${extras:+[$extras]}") || return
    cp "$CHECKOUT/pyproject.toml" "$record"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

# Prints the script that suits this machine.
launcher() {
  if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$CHECKOUT/launch/gpus.sh"
  else
    echo "$CHECKOUT/launch/gloo.sh"
  fi
}

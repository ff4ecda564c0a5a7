#!/usr/bin/env bash
# Usage: install.sh VENV [EXTRA]. Makes a virtual environment and installs jaxlm into it, unless that is done already.
# PYTHON picks the interpreter for a new environment.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1 extra=${2:-}

if [ ! -x "$venv/bin/python" ]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "jaxlm needs Python 3.11 or later. Set PYTHON to such an interpreter." >&2
    exit 2
  fi
  "$python" -m venv "$venv"
fi

stamp=$venv/installed-${extra:-plain}.toml
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing jaxlm into $venv. The first time takes a few minutes." >&2
  "$venv/bin/python" -m pip install --quiet --editable ".${extra:+[$extra]}"
  cp pyproject.toml "$stamp"
fi

#!/usr/bin/env bash
# Installs jaxlm into .venv and trains a small minGRU. Arguments go to `jaxlm train`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh .venv
exec .venv/bin/python -m jaxlm.train --config=configs/mingru.py:quick "$@"

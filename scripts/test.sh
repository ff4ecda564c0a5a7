#!/usr/bin/env bash
# Installs jaxlm and its test tools into .venv and runs the offline tests. Arguments go to pytest: try `-m slow`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh .venv test
export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}  # real weights fault in far fewer pages
exec .venv/bin/python -m pytest -q --numprocesses=2 "$@"

#!/usr/bin/env bash
# Usage: check_wheel.sh VENV. Builds the wheel, installs it in place of that environment's editable jaxlm, and trains
# away from the checkout. The environment must not have PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
bin=$(cd "$1/bin" && pwd) scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .
rm -f "$1"/installed-*.toml  # so that install.sh puts the editable one back
"$bin/python" -m pip install --quiet --no-deps --force-reinstall "$scratch"/jaxlm-*.whl
cd "$scratch"
"$bin/python" - <<'PYTHON'
import importlib.metadata, importlib.util, sys, jaxlm
assert jaxlm.__file__.startswith(sys.prefix), jaxlm.__file__
assert importlib.util.find_spec("torch") is None
assert {"py.typed", "LICENSE"} <= {path.name for path in importlib.metadata.files("jaxlm")}
PYTHON
"$bin/jaxlm" train --config=mingru --workdir=run --config.train.steps=20
test -s run/report.html

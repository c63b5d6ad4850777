#!/usr/bin/env bash
# venv.sh NAME PYTHON [REQUIREMENT...] puts the checkout, as it is now, into .venv-NAME.
set -euo pipefail
venv=.venv-$1 python=$2
shift 2
test -d "$venv" || "$python" -m venv "$venv"
rm -rf build
"$venv/bin/python" -m pip install --quiet "$@"
rm -rf build

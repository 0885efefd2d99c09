#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and trains with each outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export FREEWHEEL_CACHE=$scratch/cache

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$repository"
for origin in wheels/freewheel-*.whl "git+file://$repository"; do
  venv/bin/pip install --quiet --constraint "$repository/constraints.txt" "$origin"
  venv/bin/freewheel train vault-ppo run.steps=2 warm_start.{episodes=50,excerpt_steps=5,steps=5}
  venv/bin/freewheel init "$(mktemp -d -p .)"
  venv/bin/pip uninstall --quiet --yes freewheel
done

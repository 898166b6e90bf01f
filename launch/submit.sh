#!/usr/bin/env bash
# Runs a dist-iova command on a Ray cluster, with this checkout's code:
#   RAY_ADDRESS=http://HEAD:8265 launch/submit.sh train /shared/data --out /shared/run --workers 8
# The nodes need the dependencies installed. Paths must be absolute, on a disk that every node sees.
set -euo pipefail
exec ray job submit --address "${RAY_ADDRESS:?set it to the address of the dashboard}" \
  --working-dir "$(dirname "$0")/.." -- python -m dist_iova "$@"

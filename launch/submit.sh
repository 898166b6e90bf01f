#!/usr/bin/env bash
# Runs a dist-iova command on a Ray cluster, with this checkout's code:
#   RAY_ADDRESS=http://HEAD:8265 launch/submit.sh train DATA --out RUN --workers 8
# The nodes need the dependencies installed. DATA and RUN are s3:// addresses, or absolute paths that every node sees.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# Ray quotes each word for the head's shell, so quoting them here too would change them.
exec ray job submit --address "${RAY_ADDRESS:?set it to the address of the dashboard}" \
  --runtime-env "$here/runtime-env.yaml" --working-dir "$here/.." -- python -m dist_iova "$@"

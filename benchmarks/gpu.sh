#!/usr/bin/env bash
# Every GPU check and timing, in under ten minutes, on a machine that has torch, Triton and Numba but no network.
#
#   benchmarks/gpu.sh pack dense_vae.py   with a network: fills gpu-bundle/, which then travels with the checkout
#   benchmarks/gpu.sh [OUT]               on the GPU machine: writes each result to OUT as it comes
#
# Packing takes MovieLens-1M and Gowalla from DIST_IOVA_DATA, and wheels for the Python version GPU_PYTHON (3.12).
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
bundle=$root/gpu-bundle

if [ "${1:-}" = pack ]; then
  set -e
  yardstick=${2:?give the path of dense_vae.py} data=${DIST_IOVA_DATA:?name the folder of the public data sets}
  rm -rf "$bundle" && mkdir -p "$bundle/data"
  cp "$yardstick" "$bundle/dense_vae.py"
  cp -r --no-preserve=mode "$data/ml-1m" "$data/gowalla" "$bundle/data"
  exec python3 -m pip download --quiet --only-binary :all: --python-version "${GPU_PYTHON:-3.12}" \
    --platform=manylinux_2_{17,26,27,28}_x86_64 --dest "$bundle/wheels" pydantic duckdb
fi

out=$(realpath "${1:-gpu-results}") site=$(mktemp -d) status=0
trap 'rm -rf "$site"' EXIT
mkdir -p "$out" && cd "$root" || exit
python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$bundle"/wheels/*.whl || exit
export PYTHONPATH=$root:$site PYTHONUNBUFFERED=1 DIST_IOVA_DATA=$bundle/data
python3 -c 'import torch; assert torch.cuda.is_available(), "no GPU can be seen"' || exit

# Runs a command for at most so many seconds, and never past the ten minutes. A failure does not stop the rest.
step() {
  local name=$1 seconds=$(($2 < 570 - SECONDS ? $2 : 570 - SECONDS))
  shift 2
  timeout "$((seconds > 0 ? seconds : 1))" "$@" 2>&1 | tee "$out/$name" || status=1
  echo "$name ended at $SECONDS s."
}

# The yardstick fills its compilation cache while the checks run. Nothing is timed until both have ended.
for case in ml-20m:500 ml-20m:4096 msd:500 msd:4096 ml-1m:500 small-sparse:500; do
  for model in iova mult-vae; do
    OMP_NUM_THREADS=1 timeout 150 python3 "$bundle/dense_vae.py" --shape "${case%:*}" --batch "${case#*:}" \
      --model $model --way compiled --steps 1 &>/dev/null &
  done
done
OMP_NUM_THREADS=2 step checks.txt 150 python3 -m pytest -q --tb=short tests/ops/test_triton.py -k 'not sm_90'
wait
step default.md 150 python3 benchmarks/devices.py
step table.md 570 python3 benchmarks/table.py --yardstick "$bundle/dense_vae.py" --json "$out/reports.jsonl"
exit $status

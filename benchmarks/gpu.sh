#!/usr/bin/env bash
# Every GPU check and timing:  benchmarks/gpu.sh path/to/dense_vae.py [OUT]
# The MovieLens-1M check needs DIST_IOVA_DATA. PYTHON names the interpreter (default: .venv's).
set -euo pipefail
yardstick=$(realpath "${1:?give the path of the yardstick script}")
out=$(realpath "${2:-gpu-results}")
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import torch; assert torch.cuda.is_available(), "no GPU can be seen"'
mkdir -p "$out"

# Fill the yardstick's compilation cache while the checks run; nothing is timed until all of it has ended.
for case in ml-20m:500 msd:500 ml-20m:4096 msd:4096 ml-1m:500 small-sparse:500; do
  for model in iova mult-vae; do
    "$python" "$yardstick" --shape "${case%:*}" --batch "${case#*:}" --model $model --way compiled --steps 1 &>/dev/null &
  done
done
status=0
"$python" -m pytest -q tests/test_triton.py tests/test_real_data.py -k 'not counts and not publishers' | tee "$out/checks.txt" || status=$?
wait
"$python" benchmarks/table.py --yardstick "$yardstick" --json "$out/reports.jsonl" | tee "$out/table.md"
exit $status

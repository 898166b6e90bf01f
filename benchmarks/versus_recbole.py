"""Times an epoch of Mult-VAE beside RecBole's: same synthetic matrix, layers, optimiser and batch.

python benchmarks/versus_recbole.py PYTHON, where PYTHON is an environment of its own with `pip install recbole`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.tools.bench import SHAPES, bench

USERS = 20_000  # RecBole pads every history to the longest
RECBOLE = {
    "benchmark_filename": None,
    "eval_args": {"split": {"RS": [1.0, 0.0, 0.0]}},
    "mlp_hidden_size": [600],
    "latent_dimension": 256,  # means and variances together
    "train_batch_size": 500,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path)
    peer = parser.parse_args().python.absolute()
    events = planted_tastes(*SHAPES["ml-20m"])[:USERS].tocoo()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "split", "split.inter")
        log.parent.mkdir()
        table = pa.table({"user_id:token": events.row, "item_id:token": events.col})
        pyarrow.csv.write_csv(table, log, pyarrow.csv.WriteOptions(delimiter="\t", quoting_header="none"))
        store = dist_iova.prepare(log, Path(folder, "data"), split="none")
        ours = bench(str(store.path), config="yardstick-mult-vae")["train_users_per_s"]
        script = Path(__file__).with_name("peers.py").resolve()
        job = json.dumps(["recbole", "MultiVAE", RECBOLE])
        printed = subprocess.run([peer, script, job], cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    theirs = USERS / json.loads(printed.splitlines()[-1])[0]
    print(f"dist_iova {ours:,.0f} users/s, RecBole {theirs:,.0f} users/s: {ours / theirs:.1f}×")


if __name__ == "__main__":
    main()

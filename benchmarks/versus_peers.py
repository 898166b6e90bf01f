"""Times each model beside RecBole's and implicit's, on the same split, with the same sizes and batches of users.

python benchmarks/versus_peers.py PYTHON DATA [--only MODEL ...]

PYTHON is an environment of its own with `pip install recbole implicit`. DATA is a store with a per-user split.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from dist_iova import models
from dist_iova.cluster.launch import local_device
from dist_iova.evaluation.metrics import Tally
from dist_iova.evaluation.ranking import score_test_split
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.store.folder import Store
from dist_iova.store.matrix import TEST, TRAIN, VALIDATION
from dist_iova.store.rows import Rows
from dist_iova.training.loop import Trainer

BATCH = 500  # users; RecBole's pairwise models get as many events
_PAIRS = {"train_neg_sample_args": {"distribution": "uniform", "sample_num": 1}}
_KNN = {"k": 100, "shrink": 0.0}
RECBOLE: dict[str, tuple[dict[str, Any], str, dict[str, Any]]] = {  # our settings; its model and settings
    "mult-vae": ({}, "MultiVAE", {"mlp_hidden_size": [600], "latent_dimension": 128}),
    "mult-dae": ({"layers": [600, 64, 600]}, "MultiDAE", {"mlp_hidden_size": [600], "latent_dimension": 64}),
    "cdae": ({"width": 64}, "CDAE", {"embedding_size": 64}),
    "recvae": ({}, "RecVAE", {}),
    "macridvae": ({}, "MacridVAE", {"kfac": 7, "embedding_size": 100, "encoder_hidden_size": [100]}),
    "enmf": ({}, "ENMF", {"dropout_prob": 0.3}),
    "bpr": ({}, "BPR", _PAIRS),
    "neumf": ({"network_factors": 64, "layers": [128, 64], "negatives": 1}, "NeuMF", _PAIRS | {"dropout_prob": 0.0}),
    "pop": ({}, "Pop", _PAIRS),
    "item-knn": ({"neighbours": 100}, "ItemKNN", _KNN),
    "user-knn": ({"neighbours": 100}, "ItemKNN", _KNN | {"knn_method": "user"}),
    "ease": ({"penalty": 1000}, "EASE", {"reg_weight": 1000.0}),
}
IMPLICIT: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # whole fits of 64 factors, or 400 neighbours
    "wmf": ({"train.epochs": 10}, {"factors": 64, "iterations": 10, "regularization": 50.0, "alpha": 3.0}),
    "bpr": ({"train.epochs": 50}, {"factors": 64, "iterations": 100, "learning_rate": 0.005, "regularization": 0.001}),
    "item-knn": ({"model.neighbours": 400}, {"K": 401}),
}


def ours(store: Store, name: str, settings: dict[str, Any]) -> tuple[list[float], float, float]:
    """Seconds of training in each epoch, seconds to score the test split, and the last epoch's NDCG@10."""
    group = Group(local_device("auto"))
    for _ in range(2):  # the first loads the kernels
        config = models.configure({"model.name": name, "train.validation_users": 1} | settings)
        trainer = Trainer(config, store, group, Link())
        records = [record for _ in range(int(trainer.config.train.epochs)) for record in trainer.epoch() if record]
        start = time.perf_counter()
        score = score_test_split(trainer.model, store, group)["ndcg@10"]
        scoring = time.perf_counter() - start
    return [store.matrix.users / record["users_per_second"] for record in records], scoring, score


def theirs(python: Path, folder: Path, *arguments: Any) -> Any:
    command = python, Path(__file__).with_name("peers.py").resolve(), json.dumps(arguments)
    done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def export(store: Store, folder: Path) -> Rows:
    """Write the split as RecBole's files, and return the test rows."""
    matrix = store.matrix
    bounds = torch.from_numpy(np.column_stack([np.arange(matrix.users), matrix.bounds(np.arange(matrix.users))]))
    (folder / "split").mkdir()
    for name, part in (("train", TRAIN), ("valid", VALIDATION), ("test", TEST)):
        rows = Rows(torch.from_numpy(matrix.indices), bounds[:, [0, 1 + part.start, 1 + part.stop]])
        table = pa.table([column.numpy() for column in rows.entries()], ["user_id:token", "item_id:token"])
        options = pyarrow.csv.WriteOptions(delimiter="\t", quoting_header="none")
        pyarrow.csv.write_csv(table, folder / "split" / f"split.{name}.inter", options)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", default=[*RECBOLE, *IMPLICIT])
    parser.add_argument("--peers", nargs="+", default=["recbole", "implicit"])
    arguments = parser.parse_args()
    store, python = Store.open(arguments.data), arguments.python.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        test = export(store, folder)
        print("| Model | Epoch, s | RecBole | Ratio | Evaluation, s | RecBole | Ratio |\n|---|--:|--:|--:|--:|--:|--:|")
        events = BATCH * store.summary.train // store.matrix.users
        for name, (settings, peer, peer_settings) in RECBOLE.items():
            if name in arguments.only and "recbole" in arguments.peers:
                epochs, scoring, _ = ours(store, name, {"model": settings, "train": {"epochs": 2, "batch_size": BATCH}})
                size = {"bpr": events, "pop": events, "neumf": 2 * events}.get(name, BATCH)  # NeuMF's counts negatives
                epoch, peer_scoring = theirs(
                    python, folder, "recbole", peer, {"train_batch_size": size} | peer_settings
                )
                pairs = (min(epochs), epoch), (scoring, peer_scoring)
                print(
                    f"| `{name}` |" + "".join(f" {a:.3f} | {b:.3f} | **{b / a:.1f}×** |" for a, b in pairs), flush=True
                )
        print("\n| Model | Fit, s | NDCG@10 | implicit, s | NDCG@10 |\n|---|--:|--:|--:|--:|")
        for name, (settings, peer_settings) in IMPLICIT.items():
            if name in arguments.only and "implicit" in arguments.peers:
                epochs, _, score = ours(store, name, settings)
                seconds, lists = theirs(python, folder, "implicit", name, peer_settings)
                tally, cpu = Tally(store.matrix.items, torch.device("cpu"), [10]), Group(torch.device("cpu"))
                tally.add(torch.tensor(lists), test)
                peer_score = tally.means(int(test.lengths.count_nonzero()), cpu)["ndcg@10"]
                print(f"| `{name}` | {sum(epochs):.2f} | {score:.4f} | {seconds:.2f} | {peer_score:.4f} |", flush=True)


if __name__ == "__main__":
    main()

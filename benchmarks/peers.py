"""The peers' half of versus_*.py. It runs in their environment, beside split/, and prints its figures as JSON."""

import json
import os
import sys
import time
import timeit
from typing import Any

_RECBOLE = {
    "data_path": ".",
    "benchmark_filename": ["train", "valid", "test"],
    "load_col": {"inter": ["user_id", "item_id"]},
    "train_neg_sample_args": None,
    "metrics": ["Precision", "Recall", "NDCG"],
    "topk": [10, 20, 50, 100],
    "valid_metric": "NDCG@10",
    "eval_batch_size": 2**21,  # scores at once; its default, 4,096, ranks one user at a time
    "show_progress": False,
}


def recbole(name: str, settings: dict[str, Any]) -> tuple[float, float | None]:
    """Seconds for the faster of two epochs or, for a closed form, to build it; and to score the test split."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.utils import get_model, get_trainer

    config = Config(model=name, dataset="split", config_dict=_RECBOLE | settings)
    train, _, test = data_preparation(config, create_dataset(config))
    start = time.perf_counter()
    model = get_model(name)(config, train._dataset).to(config["device"])
    times = [time.perf_counter() - start]
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    trainer.eval_collector.data_collect(train)
    if name not in ("EASE", "ItemKNN"):
        times = []
        for epoch in range(2):
            start = time.perf_counter()
            trainer._train_epoch(train, epoch)
            times.append(time.perf_counter() - start)
    if not config["benchmark_filename"]:  # the log is not split
        return min(times), None
    scoring = timeit.repeat(
        lambda: trainer.evaluate(test, load_best_model=False), number=1, repeat=1 + (name != "NeuMF")
    )
    return min(times), min(scoring)


def implicit(name: str, settings: dict[str, Any]) -> tuple[float, list[list[int]]]:
    """Seconds to fit, and each user's ten items."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as it asks, because it has threads of its own
    import numpy as np
    import scipy.sparse as sp
    from implicit import als, bpr, nearest_neighbours

    pairs = [np.loadtxt(f"split/split.{part}.inter", np.int32, skiprows=1).T for part in ("train", "valid", "test")]
    shape = np.concatenate(pairs, 1).max(1) + 1
    train, valid, _ = (sp.csr_matrix((np.ones(part.shape[1]), tuple(part)), shape) for part in pairs)
    kinds = {
        "wmf": als.AlternatingLeastSquares,
        "bpr": bpr.BayesianPersonalizedRanking,
        "item-knn": nearest_neighbours.CosineRecommender,
    }
    for _ in range(2):
        model, start = kinds[name](**settings), time.perf_counter()
        model.fit(train, show_progress=False)
        seconds = time.perf_counter() - start
    scores = (train @ model.similarity).toarray() if name == "item-knn" else model.user_factors @ model.item_factors.T
    scores[(train + valid).nonzero()] = -np.inf
    return seconds, (-scores).argsort(1)[:, :10].tolist()


if __name__ == "__main__":
    peer, name, settings = json.loads(sys.argv.pop())
    print(json.dumps({"recbole": recbole, "implicit": implicit}[peer](name, settings)))

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import dist_iova
from dist_iova.evaluation import ranking
from dist_iova.evaluation.metrics import Tally
from dist_iova.ops.select import open_catalogue
from dist_iova.store.folder import Store
from dist_iova.store.matrix import TEST, TRAIN, VALIDATION, Matrix
from helpers import ALONE, CPU, SMALL, distance, events, rows_of, weights_of


def score(lists, held_out, k):
    tally = Tally(100, CPU, [k])
    tally.add(torch.tensor(lists), rows_of(*held_out))
    return {name.partition("@")[0]: value for name, value in tally.means(len(lists), ALONE).items()}


def evaluate_fixed_scores(scores, users, tmp_path):
    """`users` holds (training, validation, test) items; every user gets the same `scores`."""
    lengths = np.array([[len(part) for part in user] for user in users])
    matrix = Matrix.from_lengths(
        lengths, np.array([item for user in users for part in user for item in part]), len(scores)
    )
    ids = pa.array(range(len(users))), pa.array(range(len(scores)))
    store = Store.write(tmp_path / "store", matrix, *ids, {"unknown_test_users": 0}, {})
    model = dist_iova.models.build(
        dist_iova.models.configure(SMALL), open_catalogue(store.summary, "numba", "fp32", ALONE)
    )
    model.initialise(0, torch.full((len(scores),), 0.5))
    model.autoencoder.head.weight.values.zero_()
    model.autoencoder.head.bias.values.copy_(torch.tensor(scores))
    return ranking.score_test_split(model, store, ALONE)


def test_the_worked_case():
    found = score([[1, 50, 2]], [[1, 2, 3, 4, 5]], k=3)
    wanted = {"capped_recall": 2 / 3, "recall": 0.4, "precision": 2 / 3, "ndcg": 0.70392, "coverage": 0.03}
    assert found == pytest.approx(wanted, abs=1e-5)


def test_precision_divides_by_k():
    found = score([list(range(10))], [[0]], k=10)
    assert (found["precision"], found["recall"]) == (0.1, 1)


def test_ranks_past_k_never_matter():
    assert score([[0, 1, 2]], [[0, 1, 2]], k=2)["ndcg"] == pytest.approx(1, abs=1e-15)


def test_a_user_with_no_list_scores_zero_and_is_counted():
    found = score([[4, 5], [-1, -1]], [[4], [4]], k=2)
    assert (found["recall"], found["ndcg"], found["coverage"]) == (0.5, 0.5, 0.02)


def test_a_user_with_nothing_held_out_is_skipped_and_reported(tmp_path):
    found = evaluate_fixed_scores([3.0, 2, 1], [([0], [], [1]), ([0], [], []), ([0], [], [2])], tmp_path)
    assert (found["users"], found["skipped_users"]) == (2, 1)
    assert found["ndcg@10"] == pytest.approx((1 + 1 / math.log2(3)) / 2)


def test_training_and_validation_items_are_hidden(tmp_path):
    assert evaluate_fixed_scores([4.0, 3, 2, 1], [([0], [1], [2])], tmp_path)["ndcg@10"] == 1


def test_a_constant_scorer_does_no_better_than_chance(tmp_path):
    held_out = np.random.default_rng(0).integers(1000, size=5000)
    found = evaluate_fixed_scores([0.0] * 1000, [([], [], [item]) for item in held_out], tmp_path)
    assert found["recall@10"] == pytest.approx((held_out < 10).mean()) == pytest.approx(0.01, abs=0.005)


def test_a_short_last_block_counts_and_padding_is_never_listed(tmp_path, monkeypatch):
    monkeypatch.setitem(ranking._USERS_AT_ONCE, "cpu", 8)
    found = evaluate_fixed_scores([-5.0, -4, -3, -2, -1], [([4], [], [0])] * 11, tmp_path)
    assert (found["users"], found["recall@100"], found["coverage@100"]) == (11, 1, 0.8)
    assert found["ndcg@100"] == pytest.approx(1 / math.log2(5))


def log(pairs):
    return pa.table({"user": [pair[0] for pair in pairs], "item": [pair[1] for pair in pairs]})


def evaluate_given(test, tmp_path):
    store = dist_iova.prepare(log(["ux", "va", "vb", "vc"]), tmp_path / "data", test=log(test), split="none")
    return dist_iova.evaluate(dist_iova.train(store, tmp_path / "run", settings=SMALL, refit=False, quiet=True))


def test_a_repeated_test_row_is_one_hit(tmp_path):
    assert evaluate_given(["ua", "ua"], tmp_path)["precision@10"] == pytest.approx(1 / 10)


def test_test_events_that_no_model_could_rank_count_as_misses(tmp_path):
    found = evaluate_given(["ua", "u?", "v?", "?a"], tmp_path)
    assert (found["users"], found["recall@10"]) == (3, pytest.approx(0.5 / 3))


def test_test_data_changes_nothing_that_is_trained(store, tmp_path):
    known, test = log(sorted(events(store, TRAIN) | events(store, VALIDATION))), sorted(events(store, TEST))
    stores = [
        dist_iova.prepare(known, tmp_path / f"data{number}", test=log(pairs))
        for number, pairs in enumerate((test, [*test[:9], (0, 10**6), (10**6, 0)]))
    ]
    runs = [dist_iova.train(each, f"{each.path}-run", settings=SMALL, refit=False, quiet=True) for each in stores]
    assert distance(*map(weights_of, runs)) == 0


def test_evaluate_agrees_with_lists_scored_by_hand(store, run):
    training, hidden, truth = ({}, {}, {})
    for parts, target in ((TRAIN, training), (VALIDATION, hidden), (TEST, truth)):
        for user, item in events(store, parts):
            target.setdefault(user, set()).add(item)
    lists = {user: [] for user in truth}
    for row in dist_iova.load(run).recommend({user: training[user] for user in truth}, k=200).to_pylist():
        if row["item"] not in hidden.get(row["user"], ()):
            lists[row["user"]].append(row["item"])

    def ndcg(user):
        gains = [1 / math.log2(rank + 2) for rank in range(20)]
        return sum(gain for gain, item in zip(gains, lists[user], strict=False) if item in truth[user]) / sum(
            gains[: len(truth[user])]
        )

    found = dist_iova.evaluate(run)
    assert found["users"] == len(truth)
    assert found["ndcg@20"] == pytest.approx(np.mean([ndcg(user) for user in truth]))
    assert found["recall@50"] == pytest.approx(
        np.mean([len(truth[u] & set(lists[u][:50])) / len(truth[u]) for u in truth])
    )
    assert found["coverage@10"] == len({item for items in lists.values() for item in items[:10]}) / store.matrix.items

import numpy as np
import pytest
import torch

import dist_iova
from dist_iova import models
from dist_iova.config import Statistics
from dist_iova.models.neighbourhood import sparse_ease
from dist_iova.ops import item_item
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.select import open_catalogue
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.store.rows import Rows
from dist_iova.training.planning.resolve import resolve_for_data
from dist_iova.training.shared_rows import SharedRows
from helpers import ALONE, rows_of, run_epoch, trainer_for

PLUS = {"model.latent": 8, "model.width": 16, "train.batch_size": 100, "train.device": "cpu"}


def dense_definition(rows, items, neighbours, kept, penalty):
    x = np.zeros((rows.size, items))
    x[tuple(rows.entries())] = 1
    weights = x.sum(1).clip(1) ** -0.5
    gram = x.T @ (x * (weights * x.sum() / (weights @ x.sum(1)))[:, None])
    cosine = gram / (np.sqrt(np.outer(gram.diagonal(), gram.diagonal())) + item_item.SHRINK)
    np.fill_diagonal(cosine, 0)
    table = np.zeros((items, items))
    for item in range(items):
        near = np.argsort(-cosine[item].astype(np.float32), kind="stable")[: min(neighbours, (cosine[item] > 0).sum())]
        popularity = (gram.diagonal()[near] + 1) / x.sum(0).mean()
        ridge = np.diag(penalty * (np.arange(len(near)) + 8) / 16 * popularity**0.5)
        solved = np.linalg.solve(gram[np.ix_(near, near)] + ridge, gram[near, item])
        largest = np.argsort(-abs(solved))[:kept]
        table[near[largest], item] = solved[largest]
    return table


@pytest.mark.parametrize(("neighbours", "kept"), [(6, 64), (203, 203), (24, 12)])
def test_the_regression_is_its_dense_definition(neighbours, kept, store, monkeypatch):
    monkeypatch.setattr(item_item, "LEAST_KEPT", kept)
    monkeypatch.setattr(item_item, "GRAM_VALUES_AT_ONCE", 70 * neighbours**2)
    data = SharedRows(store.matrix, ALONE)
    layer = item_item.ItemItem(open_catalogue(store.summary, "numba", "fp32", ALONE), neighbours)
    layer.fit(data.rows, 7.0, 0.5, data.split)
    found = layer(rows_of(*([item] for item in range(203))))[:, :203]
    assert found.numpy() == pytest.approx(dense_definition(data.rows, 203, neighbours, kept, 7.0), abs=1e-5)


def dense_ease(rows, items, covered, penalty):
    x = np.zeros((rows.size, items))
    x[tuple(rows.entries())] = 1
    weights = x.sum(1).clip(1) ** -0.5
    gram = (x.T @ (x * (weights * x.sum() / (weights @ x.sum(1)))[:, None]))[np.ix_(covered, covered)]
    inverse = np.linalg.inv(gram + np.diag(penalty * np.sqrt(gram.diagonal() + 1)))
    table = np.zeros((items, items))
    table[np.ix_(covered, covered)] = np.eye(len(covered)) - inverse / inverse.diagonal()
    return table


def table_of(by_source):
    table = np.zeros((by_source.size,) * 2)
    source, target, weights = by_source.valued_entries()
    table[source, target] = weights
    return table


@pytest.mark.parametrize(
    ("users", "covered", "largest_inverse", "error"),
    [(None, 203, 5000, 1e-5), (90, 203, 100, 1e-5), (None, 150, 5000, 1e-5), (None, 203, 10, 0.1)],
    ids=["by items", "by users", "popular items", "approximate"],
)
def test_the_mean_with_ease_is_its_dense_definition(users, covered, largest_inverse, error, store, monkeypatch):
    for name, value in {"MOST_ITEMS": covered, "LARGEST_INVERSE": largest_inverse, "RANK": 160}.items():
        monkeypatch.setattr(sparse_ease, name, value)
    data = SharedRows(store.matrix, ALONE)
    data.rows = Rows.of_lengths(data.rows.take(slice(users)).entries()[1].int(), data.rows.lengths[:users])
    layer = trainer_for(PLUS | {"model.ease_penalty": 7}, store).model.item_item
    layer.solve(data)
    popular = np.argsort(-data.counts().numpy(), kind="stable")[:covered]
    ease, tables = dense_ease(data.rows, 203, popular, 7), {}
    for share in 0, 0.75:
        layer.ease_share.fill_(share)
        tables[share] = table_of(layer.by_source)
    tables[0][np.ix_(popular, popular)] *= 0.25
    assert np.linalg.norm(tables[0.75] - tables[0] - 0.75 * ease) < error * np.linalg.norm(0.75 * ease)


def test_ease_keeps_each_items_strongest_weights_as_a_source(store):
    data = SharedRows(store.matrix, ALONE)
    layer = trainer_for(PLUS | {"model.ease_weights": 20, "model.ease_share": 1}, store).model.item_item
    layer.solve(data)
    found, whole = table_of(layer.by_source), dense_ease(data.rows, 203, np.arange(203), 20)
    assert (found != 0).sum(1).max() == 20
    assert found[found != 0] == pytest.approx(whole[found != 0], abs=1e-5)
    assert abs(found).sum() > 0.99 * np.sort(abs(whole))[:, -20:].sum()


def test_validation_moves_the_share_of_ease_away_from_wrong_neighbours(store):
    trainer = trainer_for(PLUS | {"model.share": 0.1}, store)
    run_epoch(trainer)
    layer = trainer.model.item_item
    layer.weights.values.mul_(-3)
    assert trainer._validate(4)["solve/ease_share"] == float(trainer.model.ease_share) == 1


def test_the_shares_are_tuned_however_seldom_validation_comes(store):
    trainer = trainer_for(PLUS | {"model.share": 0.1, "train.validate_every": 5}, store)
    run_epoch(trainer)
    trainer.model.item_item.weights.values.mul_(-3)
    assert trainer._validate(5)["solve/ease_share"] == 1


def test_a_very_long_row_is_thinned_evenly(monkeypatch):
    monkeypatch.setattr(item_item, "LONGEST_ROW", 3)
    thinned = item_item.thinned(Rows.of_lengths(torch.arange(13).int(), torch.tensor([2, 9, 2])))
    assert (thinned.items.tolist(), thinned.lengths.tolist()) == ([0, 1, 2, 5, 8, 11, 12], [2, 3, 2])


def test_it_is_the_default_and_sets_itself_from_the_length_of_histories(store, tmp_path):
    short = trainer_for(PLUS, store).config.model
    long = trainer_for(PLUS, dist_iova.prepare(planted_tastes(60, 900, 30_000), tmp_path)).config.model
    assert (short.name, short.depth, short.power) == ("iova-plus", 0, 0.5)
    assert (long.depth, long.power) == (3, 1)


def test_one_more_event_for_each_user_changes_no_setting_much():
    def settings(length):
        found = models.configure({}).model.resolved(Statistics(5000, 5000, 3000, 5000 * length))
        names = "dropout", "beta", "power", "neighbours", "penalty"
        return [found.optimizer.learning_rate, *(getattr(found, name) for name in names)]

    for length in range(20, 80):
        assert settings(length + 1) == pytest.approx(settings(length), rel=0.13)


def test_a_score_is_the_mixture_of_the_two_parts(store):
    trainer = trainer_for(PLUS | {"model.share": 0.25}, store)
    run_epoch(trainer)
    model, history = trainer.model, rows_of([0, 7, 14])
    head = model.averaged.head
    broad = (model.embed(history) @ head.weight.values.T + head.bias.values).sigmoid().sqrt()
    ranking = model.rank(history, Constraints(history), 200)
    wanted = (0.25 * broad + 0.75 * model.item_item(history)[:, :203]).gather(1, ranking.items)
    torch.testing.assert_close(ranking.scores, wanted.detach())


def test_validation_moves_the_share_towards_the_part_that_is_right(store):
    trainer = trainer_for(PLUS, store)
    run_epoch(trainer)
    trainer.model.averaged.head.bias.values.normal_(0, 3, generator=torch.Generator().manual_seed(0))
    assert trainer._validate(4)["solve/share"] <= 0.1
    assert float(trainer.model.share) < 0.11


def test_the_scoring_weights_are_a_moving_average_of_the_trained_ones(store):
    trainer = trainer_for(PLUS, store)
    trained, average = (part.head.weight.values for part in (trainer.model.autoencoder, trainer.model.averaged))
    run_epoch(trainer)
    first = trained.clone()
    run_epoch(trainer)
    assert not torch.equal(first, trained)
    torch.testing.assert_close(average, 0.25 * first + 0.75 * trained)


@pytest.mark.parametrize(
    ("users", "items", "events", "wanted"),
    [
        (30_000, 41_000, 730_000, (1024, 12, 8, 4, 3273, 0.02)),
        (3_000, 41_000, 73_000, (64, 1000, 8, 1, 20_000, 0.008)),
        (30_000, 41_000, 3_000_000, (1024, 48, 10, 4, 3273, 0.002)),
        (2_000_000, 1_000_000, 40_000_000, (16_384, 12, 8, 4, 2000, 0.005)),
    ],
)
def test_large_data_gets_fewer_epochs_and_larger_batches(store, users, items, events, wanted):
    sizes = {"users": users, "training_users": users, "items": items, "train": events}
    config = resolve_for_data(models.configure({}), store.summary.model_copy(update=sizes))
    train, model = config.train, config.model
    found = train.batch_size, train.epochs, train.patience, train.validate_every, train.validation_users
    assert (*found, model.optimizer.learning_rate) == pytest.approx(wanted)
    assert model.autoencoder_steps == 4


def test_only_a_validated_epoch_is_the_best_or_ends_the_wait(store, tmp_path):
    settings = PLUS | {"train.validate_every": 3, "train.patience": 1, "model.optimizer.learning_rate": 0.1}
    run = dist_iova.train(store, tmp_path, settings=settings, refit=False, quiet=True)
    scores = {each["epoch"]: each["validation/ndcg@10"] for each in run.metrics() if "validation/ndcg@10" in each}
    assert list(scores) == [1, *range(3, len(run.metrics()) + 1, 3)]
    assert run.best_epoch == max(scores, key=scores.get) == list(scores)[-2]
    assert max(scores) == len(run.metrics())

"""The parts that read time, each against a plain definition."""

from collections import Counter
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import torch

import dist_iova
from dist_iova.models.temporal.history import PAIR_FEATURES, USER_FEATURES, WEIGHTINGS, describe
from dist_iova.models.temporal.trends import ALL_TIME, LAST_PERIOD, Trends
from dist_iova.ops.interface import BlendTerms
from dist_iova.ops.item_item import Follows
from dist_iova.ops.layers import Catalogue
from dist_iova.ops.plain import PlainOps
from dist_iova.ops.select import load_ops
from dist_iova.store.rows import Rows
from helpers import ALONE, CPU, real_data, rows_of

ITEMS, PERIOD = 20, 10.0
CATALOGUE = Catalogue(ITEMS, PlainOps(), ALONE, period=PERIOD)


def events_of(*histories):
    """From lists of (item, time)."""
    times = torch.tensor([time for history in histories for _, time in history], dtype=torch.float64)
    return rows_of(*([item for item, _ in history] for history in histories))._replace(times=times)


@pytest.fixture(scope="module")
def histories():
    rng = np.random.default_rng(0)
    drawn = (
        zip(rng.integers(ITEMS, size=n), np.sort(rng.integers(30, size=n)), strict=True) for n in (60, 0, 1, 9, 35)
    )
    return [[(int(item), float(time)) for item, time in history] for history in drawn]


@pytest.fixture(scope="module")
def trends(histories):
    trends = Trends(CATALOGUE)
    trends.fit(events_of(*histories))
    return trends


def test_trends_are_counts_that_halve_with_age(histories, trends):
    recent, ever = np.zeros((2, ITEMS))
    for item, time in chain(*histories):
        recent[item] += 0.5 ** ((float(trends.now) - time) / PERIOD)
        ever[item] += 1
    np.testing.assert_allclose(trends.features[:, [LAST_PERIOD, ALL_TIME]].exp().T - 0.3, [recent, ever], rtol=1e-5)


def test_follows_counts_pairs_by_the_distance_between_their_baskets(histories):
    now, totals, counts = max(time for _, time in chain(*histories)), np.zeros((ITEMS, ITEMS)), np.zeros(ITEMS)
    for history in histories:
        sizes = Counter(time for _, time in history)
        starts = {time: sum(size for other, size in sizes.items() if other < time) for time in sizes}
        for item, time in history:
            weight = 0.5 ** ((now - time) / (3 * PERIOD)) + 0.02
            counts[item] += weight
            for other, then in history:
                early, late = sorted((time, then))
                if other != item and starts[late] - starts[early] - sizes[early] < 24:
                    apart = starts[late] - starts[early] + (sizes[late] - sizes[early]) / 2 or sizes[time] / 2
                    totals[other, item] += weight * (0.5 if then > time else 1) / (2 + apart)
    layer = Follows(CATALOGUE)
    layer.fit(events_of(*histories), lambda count, work, at_once: torch.cat([work(slice(0, 7)), work(slice(7, count))]))
    found = layer(rows_of(*([item] for item in range(ITEMS))))[:, :ITEMS]
    np.testing.assert_allclose(found, totals / (counts[:, None] + 2), rtol=1e-4)


def test_a_history_is_described_alike_in_any_batch_and_any_order_of_a_basket(histories, trends):
    together = describe(events_of(*histories), trends)
    assert [each.shape[1] for each in together[2:]] == [WEIGHTINGS, PAIR_FEATURES, USER_FEATURES]
    for user, history in enumerate(histories):
        alone = describe(events_of(sorted(history, key=lambda event: (event[1], -event[0]))), trends)
        assert alone.pairs.items.tolist() == sorted({item for item, _ in history})
        torch.testing.assert_close(alone.weightings, together.weightings[together.row == user])
        torch.testing.assert_close(alone.pair_features, together.pair_features[together.row == user])
        torch.testing.assert_close(alone.user_features[0], together.user_features[user])


def test_a_history_without_times_ends_now_and_keeps_its_order(trends):
    now, gap = float(trends.now), float(trends.gap)
    untimed = describe(events_of([(5, np.nan), (2, np.nan), (5, np.nan)]), trends)
    timed = describe(events_of([(5, now - 2 * gap), (2, now - gap), (5, now)]), trends)
    torch.testing.assert_close(untimed[2:], timed[2:])


def test_the_blends_kernel_matches_its_plain_definition(histories, trends):
    torch.manual_seed(0)
    history, width = describe(events_of(*histories), trends), 64
    layers = [
        Rows.of_table(torch.arange(width).expand(ITEMS, -1), w.exp() * w, w.abs() > 1)
        for w in 2 * torch.randn(2, ITEMS, width)
    ]
    weighted = [history.weighted(history.weightings[:, way]) for way in (0, 2)]
    scales = torch.randn(len(histories), 5).split([1, 1, 3], 1)
    terms = BlendTerms(*scales, torch.randn(3, width), weighted, layers, history.pairs.items.long())
    fast, plain = torch.randn(len(histories), width).expand(2, -1, -1).clone()
    linked = load_ops("numba", CPU).blend(fast, terms)
    torch.testing.assert_close((fast, linked), (plain, PlainOps().blend(plain, terms)), atol=1e-4, rtol=1e-5)
    assert linked.max() > 3


def test_few_users_and_many_rare_items_do_not_mislead_the_blend(tmp_path):
    names = ["user", "item", "rating", "time"]
    log = pd.read_csv(real_data("ml-100k") / "u.data", sep="\t", names=names)
    store = dist_iova.prepare(log, tmp_path / "data", min_rating=4, window="14d")
    settings = {"train.epochs": 2, "model.latent": 16, "model.neighbours": 32}
    before, blended = dist_iova.train(store, tmp_path / "run", settings=settings, refit=False, quiet=True).metrics()
    assert blended["validation/ndcg@10"] > 1.5 * before["validation/ndcg@10"]

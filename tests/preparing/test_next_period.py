"""The split by period, and the views of it, against a plain definition."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import dist_iova
from dist_iova.preparing.synthetic import timed_log
from dist_iova.store import chunks, views
from dist_iova.store.matrix import EVERYTHING, TEST, TRAIN, VALIDATION
from helpers import events

DAY = 86_400


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(chunks, "_EVENTS_AT_ONCE", 500)
        patched.setattr("dist_iova.ingest.sorting.ROWS_AT_ONCE", 700)
        yield


@pytest.fixture(scope="module")
def log():
    """With returns, and with hours for times, so that many are equal."""
    table = timed_log(400, 300, 4000)
    quantity = np.random.default_rng(0).choice([1, 2, 5, -1], len(table), p=[0.5, 0.2, 0.2, 0.1])
    return table.set_column(2, "time", [table["time"].to_numpy() // 3600 * 3600]).append_column("units", [quantity])


def rows_of(log):
    return list(zip(*(column.to_pylist() for column in log.columns), strict=True))


def likings(log, start, stop):
    """The events of a period that had not been taken back by its end."""
    back = {(user, item): time for user, item, time, units in rows_of(log) if units < 0 and time < stop}
    return [row for row in rows_of(log) if row[3] > 0 and start <= row[2] < stop and row[2] > back.get(row[:2], -1)]


def core(pairs, least):
    by_user, by_item = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    kept = {(user, item) for user, item in pairs if by_user[user] >= least and by_item[item] >= least}
    return kept if kept == pairs else core(kept, least)


def listed(store, matrix, parts):
    """Its entries as (user, item, time, weight), in their order."""
    users, items = store.user_ids.to_pylist(), store.item_ids.to_pylist()
    times = np.zeros(len(matrix.indices)) if matrix.times is None else matrix.times
    weights = np.ones(len(matrix.indices)) if matrix.weights is None else matrix.weights
    return [
        (users[user], items[matrix.indices[at]], times[at], weights[at])
        for user, bounds in enumerate(matrix.bounds(np.arange(matrix.users)))
        for at in range(bounds[parts.start], bounds[parts.stop])
    ]


@pytest.mark.parametrize("least", [1, 4])
def test_each_view_is_the_log_as_it_stood_at_its_cut(log, least, tmp_path):
    store = dist_iova.prepare(log, tmp_path, weight="units", min_user=least, min_item=least)
    earlier = views.earlier_period(store, 2)
    now, then = store.summary.periods, earlier.summary.periods
    assert store.summary.split == "next-period"
    assert (then.end, then.test) == pytest.approx((2 * now.test - now.end, 3 * now.test - 2 * now.end), abs=1e-3)
    for view, part, cut, end in [
        (views.until_validation(store), VALIDATION, now.validation, now.test),
        (views.until_test(store), TEST, now.test, now.end),
        (earlier, VALIDATION, then.validation, then.test),
        (pickle.loads(pickle.dumps(views.until_test(earlier))), TEST, then.test, then.end),
    ]:
        past = likings(log, 0, cut)
        pairs = core({row[:2] for row in past}, least)
        users, items = map(set, zip(*pairs, strict=True))
        assert (set(view.user_ids.to_pylist()), set(view.item_ids.to_pylist())) == (users, items)
        assert (events(view, TRAIN), view.summary.train, view.summary.items) == (pairs, len(pairs), len(items))
        found = listed(view, view.matrix.events, TRAIN)
        assert sorted(found) == sorted(row for row in past if row[:2] in pairs)
        assert [row[2] for row in found] == [row[2] for row in sorted(found, key=lambda row: (row[0], row[2]))]
        assert sum(row[3] for row in listed(view, view.matrix, TRAIN)) == sum(row[3] for row in found)
        assert view.summary.times.last == max(row[2] for row in found)

        later = {row[:2] for row in likings(log, cut, end) if row[0] in users}
        reachable = {pair for pair in later if pair[1] in items}
        assert events(view, part) == reachable - pairs != reachable
        assert sorted(row[:2] for row in listed(view, view.matrix.with_repeats(), part)) == sorted(reachable)
        missed = Counter(user for user, _ in later - reachable if least == 1)
        assert view.unreachable_in(part).tolist() == [missed[user] for user in view.user_ids.to_pylist()]


def test_the_whole_input_has_every_user_and_item_and_what_was_sent_back_is_hidden(log, tmp_path):
    last_word = log[:1].to_pylist()[0] | {"time": log["time"][-1].as_py() + DAY, "units": -1}
    log = pa.concat_tables([log, pa.Table.from_pylist([last_word])])
    store = dist_iova.prepare(log, tmp_path, weight="units")
    whole, liked = views.whole_input(views.until_validation(store)), likings(log, 0, np.inf)
    assert whole.item_ids.equals(store.item_ids)
    assert sorted(listed(whole, whole.matrix.events, TRAIN)) == sorted(liked)
    pairs = {row[:2] for row in liked}
    users, items = set(store.user_ids.to_pylist()), set(store.item_ids.to_pylist())
    touched = {row[:2] for row in rows_of(log) if row[0] in users and row[1] in items}
    for repeats, wanted in ((True, touched - pairs), (False, touched)):
        assert [row[:2] for row in listed(store, views.hidden(store, repeats), TRAIN)] == sorted(wanted)


@pytest.mark.parametrize(("view", "cut"), [(views.until_validation, "validation"), (views.until_test, "test")])
def test_noise_after_a_cut_changes_nothing_before_it(log, view, cut, tmp_path):
    def trained_on(table, name):
        store = dist_iova.prepare(table, tmp_path / name, weight="units", window="20d", min_user=2, min_item=3)
        seen = view(store)
        entries = [listed(seen, matrix, TRAIN) for matrix in (seen.matrix, seen.matrix.events)]
        return store.summary.periods, seen.user_ids, seen.item_ids, seen.summary.times, entries

    clean, rng = trained_on(log, "clean"), np.random.default_rng(1)
    after = log["time"].to_numpy() >= getattr(clean[0], cut)
    after[log["time"].to_numpy() == log["time"][-1].as_py()] = False  # the log ends when it did
    noise = {"user": rng.integers(500, size=len(log)), "item": rng.integers(500, size=len(log))}
    noise["units"] = rng.choice([1, -1], len(log), p=[0.8, 0.2])
    noisy = pa.table({name: np.where(after, noise.get(name, log[name]), log[name]) for name in log.column_names})
    assert trained_on(noisy, "noisy") == clean


def test_the_default_periods_are_a_twentieth_and_the_order_of_rows_leaves_no_trace(tmp_path):
    log = timed_log(1000, 300, 12_000)
    store = dist_iova.prepare(log, tmp_path / "a")
    assert [store.matrix.events.lengths(part).sum() for part in (VALIDATION, TEST)] == pytest.approx([600, 600], abs=2)
    assert (
        dist_iova.prepare(log.take(np.random.default_rng(0).permutation(len(log))), tmp_path / "b").hash == store.hash
    )


def test_a_thin_validation_period_is_widened_and_a_given_test_period_is_not(log, tmp_path, caplog):
    caplog.set_level("INFO", "dist_iova")
    periods = dist_iova.prepare(log, tmp_path, window="1d").summary.periods
    assert (periods.end - periods.test, periods.test - periods.validation) == pytest.approx((DAY, 3 * DAY), abs=DAY)
    assert periods.end - periods.test == pytest.approx(DAY)
    assert "after widening" in caplog.text


@pytest.mark.parametrize("times", ["equal", "nearly equal", "one visit each"])
def test_useless_times_fall_back_unless_periods_were_asked_for(log, times, tmp_path, caplog):
    column = {"equal": np.zeros(len(log), int), "nearly equal": np.arange(len(log)) > 9, "one visit each": log["user"]}
    table = log.set_column(2, "time", [1_700_000_000 + np.asarray(column[times]) * DAY])
    assert dist_iova.prepare(table, tmp_path / "auto").summary.split == "per-user"
    assert "not by time" in caplog.text
    with pytest.raises(dist_iova.InputError, match="cannot be split next-period"):
        dist_iova.prepare(table, tmp_path / "asked", split="next-period")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "a fortnight"}, "such as 14d"),
        ({"window": "60%"}, "below 50%"),
        ({"window": "90d"}, "would hold"),
        ({"window": "5%", "split": "per-user"}, "Leave one of them out"),
    ],
)
def test_a_window_that_cannot_be_used_is_refused(log, options, message, tmp_path):
    with pytest.raises(dist_iova.InputError, match=message):
        dist_iova.prepare(log, tmp_path / "out", **options)


def test_a_k_core_that_only_the_future_fills_is_refused(log, tmp_path):
    longest = max(Counter(user for user, _ in {row[:2] for row in rows_of(log)}).values())
    with pytest.raises(dist_iova.InputError, match="too few users before the validation period"):
        dist_iova.prepare(log, tmp_path, split="next-period", min_user=longest)


@pytest.mark.parametrize("split", ["auto", "per-user"])
def test_a_test_file_is_truth_with_its_repeats_and_never_a_history(split, tmp_path):
    log = timed_log(400, 300, 4000)
    past, future = log[:3600], log[3600:]
    store = dist_iova.prepare(past, tmp_path, test=future, split=split)
    given, coming = ({row[:2] for row in rows_of(table)} for table in (past, future))
    assert {row[:2] for row in listed(store, views.histories(store), EVERYTHING)} == given
    assert len(views.histories(store).events.indices) == len(past)
    view, (users, items) = views.until_test(store), map(set, zip(*given, strict=True))
    reachable = {(user, item) for user, item in coming if user in users and item in items}
    assert (events(view, TRAIN), events(view, TEST)) == (given, reachable - given)
    assert {row[:2] for row in listed(view, view.matrix.with_repeats(), TEST)} == reachable
    assert view.unreachable.sum() == sum(user in users for user, _ in coming - reachable) > 0


def test_night_after_night_nothing_that_was_trained_on_is_held_out(tmp_path):
    log, store, run = timed_log(300, 100, 5000), None, None
    for night, rows in enumerate((4400, 4500, 4510)):
        options = {"continues": store} if store else {"window": "8d"}
        store = dist_iova.prepare(log[night * 100 : rows], tmp_path / f"data-{night}", **options)
        settings = {"train.epochs": 1, "model.latent": 8}
        run = dist_iova.train(store, tmp_path / f"run-{night}", model="mult-vae", settings=settings, warm_start=run)
        assert (store.summary.split, store.summary.periods.window) == ("next-period", "8d")
        assert dist_iova.evaluate(run).get("test_events_seen_before", 0) == 0
    wider = dist_iova.prepare(log[:4510], tmp_path / "wider", continues=store, window="12d")
    assert wider.summary.periods.validation == store.summary.periods.validation


def test_a_log_that_has_lost_its_times_does_not_continue_a_store_with_periods(log, tmp_path):
    before = dist_iova.prepare(log, tmp_path / "before")
    with pytest.raises(dist_iova.InputError, match="has no times"):
        dist_iova.prepare(log.drop_columns("time"), tmp_path / "today", continues=before)


def test_auto_follows_an_earlier_store_that_is_split_by_user(log, tmp_path):
    before = dist_iova.prepare(log[:3500], tmp_path / "before", split="per-user")
    store = dist_iova.prepare(log, tmp_path / "today", continues=before)
    assert store.summary.split == "per-user"
    assert events(before, TRAIN) <= events(store, TRAIN)


def test_by_user_an_event_stays_with_its_pair_through_every_view(log, tmp_path):
    store = dist_iova.prepare(log, tmp_path, weight="units", split="per-user")
    moved = views.with_training(store, views.places_of(store.matrix, TEST)[::2])
    for view in (store, moved, views.until_test(store), views.whole_input(store)):
        assert sorted(listed(view, view.matrix.events, EVERYTHING)) == sorted(likings(log, 0, np.inf))
        for part in (TRAIN, VALIDATION, TEST):
            found, totals = listed(view, view.matrix.events, part), Counter()
            assert found == sorted(found, key=lambda row: (row[0], row[2]))
            for user, item, _, weight in found:
                totals[user, item] += weight
            assert {row[:2]: row[3] for row in listed(view, view.matrix, part)} == totals
    assert moved.summary.test == store.summary.test // 2

"""Properties of the splits, times, and stores that continue earlier ones."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_iova
from dist_iova.ingest import sorting
from dist_iova.preparing.split import NEW, draw_groups, held_out_sizes, split, split_by_user
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.store import chunks as chunks
from dist_iova.store.matrix import EVERYTHING, TEST, TRAIN, VALIDATION
from helpers import events

# For each user, each event's time and its part in the earlier store.
histories = st.lists(st.lists(st.tuples(st.integers(0, 6), st.integers(0, NEW)), min_size=1, max_size=35), min_size=1)
seeds = st.integers(0, 3)


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(chunks, "_EVENTS_AT_ONCE", 50)
        patched.setattr(sorting, "ROWS_AT_ONCE", 50)
        yield


def unpacked(users):
    """Each user's n-th event is on item n."""
    times, earlier = np.concatenate(users).T
    matrix = sp.csr_array(np.arange(35) < np.array([[len(user)] for user in users]))
    return matrix, times.astype(np.int32), earlier.astype(np.int8)


def divided(matrix, users):
    """Each user's three parts, as lists of their (time, earlier part), having checked that no event is lost."""
    for user, bounds in zip(users, matrix.bounds(np.arange(len(users))), strict=True):
        assert sorted(matrix.indices[bounds[0] : bounds[-1]]) == list(range(len(user)))
        assert bounds[1] > bounds[0]
        yield [[user[item] for item in matrix.indices[bounds[part] : bounds[part + 1]]] for part in range(3)]


def fresh_sizes(parts):
    return held_out_sizes(np.array([sum(map(len, parts))]), (TEST.start, VALIDATION.start))[0].tolist()


@given(histories, seeds, st.booleans())
def test_a_split_partitions_each_users_events_and_a_temporal_one_by_time(users, seed, temporal):
    matrix, times, _ = unpacked(users)
    for parts in divided(split(matrix, True, seed, times=times if temporal else None), users):
        assert list(map(len, parts)) == fresh_sizes(parts)
        in_order = [time for part in parts for time, _ in sorted(part)]
        assert not temporal or in_order == sorted(in_order)
    assert not any(len(parts[1] + parts[2]) for parts in divided(split(matrix, False, seed), users))


@given(histories.filter(lambda users: len(users) > 2), seeds)
def test_held_out_users_give_a_fifth_and_the_others_nothing(users, seed):
    groups, trained = draw_groups(len(users), 1, seed)
    for user, parts in enumerate(divided(split_by_user(unpacked(users)[0], groups, trained, seed), users)):
        assert list(map(len, parts[1:])) == [len(users[user]) // 5 * (user in group) for group in groups]
        assert trained[user] == (user not in groups)


@given(histories, seeds)
def test_continued_events_keep_their_part_and_new_ones_make_up_the_shares(users, seed):
    matrix, _, earlier = unpacked(users)
    for parts in divided(split(matrix, True, seed, earlier=earlier), users):
        moved = [(old, part) for part in range(3) for _, old in parts[part] if old not in (part, NEW)]
        assert not moved or (len(moved), moved[0][1], len(parts[0])) == (1, TRAIN.start, 1)
        spare = len(parts[0]) > 1 and any(old == NEW for _, old in parts[0])
        for part, size in list(zip(parts, fresh_sizes(parts), strict=True))[1:]:
            assert len(part) <= size or all(old != NEW for _, old in part)
            assert len(part) >= size or not spare


@given(histories, seeds)
def test_a_continued_temporal_split_holds_out_only_late_events_that_were_not_trained_on(users, seed):
    matrix, times, earlier = unpacked(users)
    for train, *held in divided(split(matrix, True, seed, times=times, earlier=earlier), users):
        for time, old in held[0] + held[1]:
            assert old != TRAIN.start
            assert all(time >= other for other, part in train if part != TRAIN.start)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 2)), min_size=60), st.randoms())
def test_ties_and_repeats_do_not_follow_the_order_of_the_rows(tmp_path_factory, rows, random):
    def prepared():
        table = pa.table(list(zip(*random.sample(rows, len(rows)), strict=True)), ["user", "item", "Timestamp"])
        return dist_iova.prepare(table, tmp_path_factory.mktemp("data"), split="temporal")

    store, first = prepared(), {(user, item): time for user, item, time in sorted(rows, reverse=True)}
    assert store.hash == prepared().hash
    assert events(store, EVERYTHING) == first.keys()
    assert all(first[a] <= first[b] for a in events(store, TRAIN) for b in events(store, TEST) if a[0] == b[0])


NOW = 1_700_000_000_000_000_000
NANOSECONDS = [NOW + 1, NOW + 2, NOW + 3]
TIMES = {
    "integers": NANOSECONDS,
    "digits": [str(time) for time in NANOSECONDS],
    "decimals": [f"1700000000.00000000{n}" for n in (1, 2, 3)],
    "decimal type": [Decimal(f"1700000000.00000000{n}") for n in (1, 2, 3)],
    "floats": [-1.5, -1.25, 0.5],
    "timestamps": pa.array(NANOSECONDS, pa.timestamp("ns", "Europe/Paris")),
    "before 1970": pa.array([-1001, -1000, -1], pa.timestamp("ms")),
    "dates": [date(1500, 1, 1), date(2024, 1, 1), date(9999, 1, 1)],
    "iso": [f"2024-01-02T03:04:05.00000000{n}Z" for n in (1, 2, 3)],
    "offsets": ["2024-01-02 12:00:00+05:30", "2024-01-02T07:00:00", "2024-01-02 01:00:00 -0800"],
    "summer times": ["2024-10-27 01:10:00 GMT", "2024-10-27 02:20:00 BST", "2024-10-26 21:30:00 EDT"],
    "commas and hours": ["2024-01-02 03:04:05,25 +01", "2024-01-02 02:04:05,5", "2024-01-02 02:04:05.75"],
    "servers": ["02/Jan/2024:09:30:00 +0200", "Tue, 02 Jan 2024 08:00:00 GMT", "20240102T081000Z"],
    "words": ["2 Feb 2023", "March 1, 2023 9:30 PM", "02.04.2023"],
    "dates and seconds": ["2023-01-01", "1700000000", "2024/1/1"],
}


def in_order(source, out, **options):
    """Twenty users have the same three times, so a tie would show."""
    store = dist_iova.prepare(source, out, split="temporal", **options)
    return [{item for _, item in events(store, part)} for part in (TRAIN, VALIDATION, TEST)]


def timed(times):
    return pa.table(
        {"user": np.repeat(range(20), 3), "item": [*"cab"] * 20, "time": pa.array(times).take([0, 1, 2] * 20)}
    )


@pytest.mark.parametrize("kind", TIMES)
def test_times_are_kept_exactly(kind, tmp_path):
    assert in_order(timed(TIMES[kind]), tmp_path) == [{"c"}, {"a"}, {"b"}]


def test_a_test_log_needs_no_times(tmp_path):
    log, test = timed([1, 2, 3]).slice(1), pa.table({"user": [0], "item": ["c"]})
    store = dist_iova.prepare(log, tmp_path, test=test, split="temporal", time="time")
    assert events(store, TEST) == {(0, "c")}


def test_times_in_files(tmp_path):
    rows = timed(TIMES["decimals"]).to_pylist()
    (tmp_path / "log.jsonl").write_text(
        "".join('{{"user":{user},"item":"{item}","time": {time}}}\n'.format(**row) for row in rows)
    )
    pq.write_table(timed(TIMES["timestamps"]), tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True)
    pq.write_to_dataset(timed(["2024-01-09", "2024-01-10", "2024-02-01"]), tmp_path / "days", ["time"])
    for name in ("log.jsonl", "spark.parquet", "days"):
        assert in_order(tmp_path / name, tmp_path / f"from-{name}") == [{"c"}, {"a"}, {"b"}], name


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024"] * 3, "--time-format"),
        (["01-02-03"] * 3, "--time-format"),
        ([1_700_000_000, 1_700_000_000_000, 1], "in one unit"),
        (["2024-01-01", "1700000000000", "2024-01-02"], "in one form"),
        (["", "NA", None], "60 have no time"),
    ],
)
def test_times_that_cannot_be_ordered_are_refused(times, message, tmp_path):
    with pytest.raises(dist_iova.InputError, match=message):
        in_order(timed(times), tmp_path)


def test_a_time_format_settles_the_day_and_a_row_with_no_time_is_counted(tmp_path):
    days = timed(["02/01/2024", "01/02/2024", "03/02/2024"])
    assert in_order(days, tmp_path / "a", time_format="%d/%m/%Y") == [{"c"}, {"a"}, {"b"}]
    assert in_order(days, tmp_path / "b", time_format="%m/%d/%Y") == [{"a"}, {"c"}, {"b"}]
    with pytest.raises(dist_iova.InputError, match="does not fit --time-format"):
        in_order(timed(["02/01/2024", "01/13/2024", "03/02/2024"]), tmp_path / "d", time_format="%d/%m/%Y")
    summary = dist_iova.prepare(timed([1.0, float("nan"), None]), tmp_path / "c", split="temporal").summary
    assert (summary.interactions, summary.dropped["no_time"]) == (20, 40)


@pytest.mark.parametrize("kind", ["per-user", "temporal"])
def test_over_many_nights_of_a_moving_window_nothing_leaks_and_the_shares_hold(kind, tmp_path):
    entries = planted_tastes(40, 400, 6000).tocoo()
    day = np.random.default_rng(0).integers(16, size=entries.nnz) + entries.row // 10  # users come and go
    log, store = pa.table({"user": entries.row, "item": entries.col, "time": day}), None
    for night in range(6):
        window = log.filter((day >= night) & (day < night + 12))
        if night % 2:  # ids match by their text
            window = window.set_column(0, "user", window["user"].cast(pa.string()))
        before, store = store, dist_iova.prepare(window, tmp_path / str(night), split=kind, continues=store)
        fresh = held_out_sizes(store.matrix.lengths(EVERYTHING), (TEST.start, VALIDATION.start)).sum(axis=0)
        assert [getattr(store.summary, part) for part in ("train", "validation", "test")] == pytest.approx(
            fresh, rel=0.1
        )
        if before:
            old, new = (
                {(str(user), item): part for part in (TRAIN, VALIDATION, TEST) for user, item in events(one, part)}
                for one in (before, store)
            )
            assert store.summary.continues.known_events == len(old.keys() & new.keys()) < len(new)
            assert all(
                new[pair] == old[pair] for pair in old.keys() & new.keys() if kind == "per-user" or old[pair] == TRAIN
            )


def test_a_test_file_loses_the_events_that_the_earlier_store_trained_on(tmp_path):
    before = dist_iova.prepare(pa.table({"user": [1, 2], "item": [1, 2]}), tmp_path / "before")
    today, test = pa.table({"user": [1, 2, 3], "item": [3, 2, 1]}), pa.table({"user": [1, 1], "item": [1, 2]})
    store = dist_iova.prepare(today, tmp_path / "today", test=test, continues=before.path)
    assert (events(store, TEST), store.summary.dropped["test_trained_on_before"]) == ({(1, 2)}, 1)


def test_a_store_is_continued_on_a_day_when_pandas_wrote_its_ids_as_floats(tmp_path):
    before = dist_iova.prepare(pa.table({"user": [1, 2], "item": [7, 8]}), tmp_path / "before")
    today = pa.table({"user": ["1.0", "2.0"], "item": ["7.0", "9.0"]})
    assert dist_iova.prepare(today, tmp_path / "today", continues=before).summary.continues.known_events == 1


def test_held_out_users_are_not_continued(store, tmp_path):
    log = planted_tastes(30, 20, 200)
    by_user = dist_iova.prepare(log, tmp_path / "by-user", split="held-out-users")
    for before, kind in ((by_user, "per-user"), (store, "held-out-users")):
        with pytest.raises(dist_iova.InputError, match="Use per-user or temporal"):
            dist_iova.prepare(log, tmp_path / "new", split=kind, continues=before)

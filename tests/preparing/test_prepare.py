import gzip
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import dist_iova
from dist_iova.preparing import split
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.store import chunks as chunks
from dist_iova.store.k_core import k_core
from dist_iova.store.matrix import EVERYTHING, TEST, VALIDATION, Matrix
from helpers import events

ROWS = [("1", "0123", "5"), ("1", "123", "4.5"), ("2", "NA", "3"), ("2", "034545104X", "4"), ("3", "123", "1")]
LIKED = {row[:2] for row in ROWS[:4]}
pairs = st.sets(st.tuples(st.integers(0, 11), st.integers(0, 24)), min_size=1, max_size=200)


def text(rows=ROWS, header=("user", "item", "rating"), sep=",", end="\n", quote=""):
    return "".join(sep.join(quote + cell + quote for cell in row) + end for row in ([header] if header else []) + rows)


def as_csr(entries):
    return sp.csr_array((np.ones(len(entries), bool), tuple(zip(*entries, strict=True))), shape=(12, 25))


BY_POSITION = {"user": 0, "item": "1", "rating": 2}
FILES = {
    "plain.csv": (text().encode(), {}),
    "bom-crlf.csv": (text(end="\r\n").encode("utf-8-sig"), {}),
    "quoted.csv": (text(header=("User-ID", "ISBN", "Book-Rating"), sep=";", quote='"').encode(), {}),
    "decimal-comma.csv": (text(sep=";").replace("4.5", "4,5").encode(), {}),
    "spaced.csv": (text(sep=", ").encode(), {}),
    "titled.csv": (("Export of ratings\n\n" + text() + "\n").encode(), {}),
    "padded-title.csv": (("Export,,\n,,\n" + text()).encode(), BY_POSITION),
    "mixed-ends.csv": (text().replace("\n", "\r\n  \n", 2).encode(), {}),
    "stray-space.csv": (text().replace("2,NA", "2 ,NA").encode(), {"trim": True}),
    "commented.csv": (("# hello, big, world\n" + text()).encode(), BY_POSITION),
    "joined.csv": ((text(ROWS[:2]) + text(ROWS[2:])).encode(), {}),
    "quoted.tsv": (text(sep="\t", quote='"').encode(), {}),
    "spaces.txt": (text(sep=" ").encode(), {}),
    "pipes-inside.csv": (text([(*row, "a|b|c|d|e") for row in ROWS], header=None).encode(), BY_POSITION),
    "numbered-header.csv": (text(header=("col1", "col2", "col3")).encode(), BY_POSITION),
    "no-last-newline.csv": (text().rstrip().encode(), {}),
    "tabs.tsv": (text(sep="\t").encode(), {}),
    "zipped.csv.gz": (gzip.compress(text().encode()), {}),
    "wide.csv": (text().encode("utf-16"), {"encoding": "utf-16"}),
    "no-header.data": (text(header=None, sep="\t").encode(), BY_POSITION),
    "odd-header.csv": (text(header=("who", "what", "how much")).encode(), BY_POSITION),
    "named.csv": (text(header=("it's", 'a"; --', "x")).encode(), {"user": "it's", "item": 'A"; --', "rating": "x"}),
    "colons.dat": (text(header=None, sep="::").encode(), BY_POSITION),
    "it's [a] *.csv": (text().encode(), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_clean_result(name, tmp_path):
    content, options = FILES[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "it's a decoy.csv").write_text(text([("9", "9", "5")]))
    store = dist_iova.prepare(tmp_path / name, tmp_path / "out", min_rating=3, **options)
    assert events(store, EVERYTHING) == LIKED
    assert store.summary.dropped["below_min_rating"] == 1


def test_a_stray_quote_in_tab_separated_text_swallows_no_row(tmp_path):
    titles = ['"Heroes', "a,b,c", 'single 12"', '"Heroes" (live)']
    (tmp_path / "log.tsv").write_text("".join(f"1\t{title}\n" for title in titles))
    assert set(dist_iova.prepare(tmp_path / "log.tsv", tmp_path / "out", user=0, item=1).item_ids.to_pylist()) == set(
        titles
    )


def test_a_frame_keeps_mixed_ids_apart_and_its_other_columns_do_not_matter(tmp_path):
    users = pd.Series([1] * 5001 + ["0123", "123", None] + [1] * 5000, dtype=object)
    frame = pd.DataFrame({"user": users, "item": 7, "rating": np.float32(3.6), "other": 1j})
    assert dist_iova.prepare(frame, tmp_path, min_rating=3.6).user_ids.to_pylist() == ["1", "123", "0123"]


def test_an_empty_output_folder_is_filled_and_not_replaced(tmp_path):
    tmp_path.chmod(0o750)
    before = tmp_path.stat()
    dist_iova.prepare(sp.eye(3), tmp_path)
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("content", ["ann,hat\nbob,cap\n", "anonymous,p1\nu1,p2\n", "7,034545104X\n8,123\n"])
def test_a_first_event_is_not_taken_for_a_header(content, tmp_path):
    (tmp_path / "log.csv").write_text(content)
    assert dist_iova.prepare(tmp_path / "log.csv", tmp_path / "out", user=0, item=1).summary.interactions == 2


def test_a_quote_far_down_the_file_is_still_a_quote(tmp_path):
    (tmp_path / "log.csv").write_text("user,item\n" + "1,'2'\n" * 50_000 + '#3,"a,""b"""\n')
    assert events(dist_iova.prepare(tmp_path / "log.csv", tmp_path / "out"), EVERYTHING) == {
        ("1", "'2'"),
        ("#3", 'a,"b"'),
    }


def test_every_kind_of_source_and_any_row_order_give_the_same_split(tmp_path):
    matrix = planted_tastes(120, 50, 2000).tocoo()
    frame = pd.DataFrame({"userId": matrix.row, "movieId": matrix.col}).sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "log.csv")
    frame.to_parquet(tmp_path / "log.parquet")
    halves = [frame[:500], pa.table(frame[400:])]
    sources = [
        matrix,
        matrix.tocsr(),
        frame,
        frame.astype(float),
        halves,
        tmp_path / "log.csv",
        tmp_path / "log.parquet",
    ]
    stores = [dist_iova.prepare(source, tmp_path / str(number)) for number, source in enumerate(sources)]
    assert len({(store.fingerprints["indices.npy"], store.fingerprints["offsets.npy"]) for store in stores}) == 1
    assert dist_iova.prepare(frame, tmp_path / "reseeded", seed=1).hash != stores[2].hash


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_text_columns_in_tiny_chunks(kind, tmp_path):
    column = pa.chunked_array([pa.array([value], kind) for value in ("b", "a", "b")])
    table = pa.table({"user": column, "item": ["x", "y", "z"]})
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=1)
    for name, source in {"table": table, "file": tmp_path / "log.parquet"}.items():
        store = dist_iova.prepare(source, tmp_path / name)
        assert events(store, EVERYTHING) == {("b", "x"), ("a", "y"), ("b", "z")}
        assert store.user_ids.type == pa.large_string()


def test_every_dropped_row_is_counted_by_cause(tmp_path):
    extra = [("1", "123", "5"), ("", "123", "5"), ("4", "", "5"), ("4", "123", ""), ("4", "7", "NA"), ("5", "123", "5")]
    (tmp_path / "log.csv").write_text(text(ROWS + extra))
    summary = dist_iova.prepare(tmp_path / "log.csv", tmp_path / "out", min_rating=3, min_user=2).summary
    assert (summary.users, summary.items, summary.interactions) == (2, 4, 4)
    causes = {"no_id": 2, "no_rating": 2, "below_min_rating": 1, "duplicate": 1, "below_min_user_or_item": 1}
    assert summary.dropped == causes


@pytest.mark.parametrize("value", [1.5, 2.0**60])
def test_a_floating_point_id_that_may_have_been_rounded_is_refused(value, tmp_path):
    with pytest.raises(dist_iova.InputError, match="floating-point user id"):
        dist_iova.prepare(pa.table({"user": [value], "item": [1]}), tmp_path / "out")


@given(pairs, st.integers(1, 5), st.integers(1, 5))
def test_k_core_repeats_until_nothing_changes(entries, min_user, min_item):
    wanted, previous = entries, None
    while wanted != previous:
        by_user, by_item = (Counter(pair[side] for pair in wanted) for side in (0, 1))
        wanted, previous = {(u, i) for u, i in wanted if by_user[u] >= min_user and by_item[i] >= min_item}, wanted
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(chunks, "_EVENTS_AT_ONCE", 16)
        users, items = k_core(as_csr(entries), min_user, min_item)
    assert [set(np.flatnonzero(kept)) for kept in (users, items)] == [
        {pair[side] for pair in wanted} for side in (0, 1)
    ]


def test_shares_of_short_and_long_histories():
    sizes = split.held_out_sizes(np.array([1, 2, 3, 9, 19, 20, 105]), (TEST.start, VALIDATION.start))
    assert sizes.tolist() == [[1, 0, 0], [1, 0, 1], [1, 1, 1], [7, 1, 1], [17, 1, 1], [16, 2, 2], [85, 10, 10]]


def test_every_event_is_as_likely_to_be_held_out():
    matrix = split.split(sp.csr_array(np.ones((5000, 10), bool)), True, 0)
    assert matrix.training_counts() / 5000 == pytest.approx(0.8, abs=0.02)


def test_a_test_file_brings_the_test_events_and_loses_those_also_in_the_input(tmp_path):
    known = pa.table({"user": ["a"] * 20 + ["b"], "item": [*range(20), 20]})
    test = pa.table({"user": ["a", "a", "b", "b", "new"], "item": ["3", "20", "3", "99", "3"]})
    store = dist_iova.prepare(known, tmp_path / "out", test=test)
    assert events(store, TEST) == {("a", 20), ("b", 3)}
    assert (store.summary.train, store.summary.validation) == (19, 2)
    dropped = {cause: count for cause, count in store.summary.dropped.items() if count}
    assert dropped == {"test_also_in_input": 1, "test_unknown_item": 1, "test_unknown_user": 1}


def test_training_counts_see_no_held_out_event():
    matrix = Matrix.from_lengths(np.array([[1, 1, 1], [2, 0, 1], [1, 0, 0]]), np.array([0, 1, 3, 0, 2, 3, 0]), 4)
    assert matrix.training_counts().tolist() == [3, 0, 1, 0]


def test_offsets_and_pair_keys_do_not_overflow(tmp_path):
    lengths = np.array([[2**31 - 1], [2]], np.int32)
    assert Matrix.from_lengths(lengths, np.zeros(0), 1).offsets[-1] == 2**31 + 1
    users = np.repeat(np.arange(70_000), 2)
    items = np.where(np.arange(140_000) % 2, users, (users + 47_296) % 70_000)
    store = dist_iova.prepare(pa.table({"user": users, "item": items}), tmp_path / "out")
    assert events(store, EVERYTHING) == set(zip(users.tolist(), items.tolist(), strict=True))


def ratings_of(store):
    matrix, users, items = store.matrix, store.user_ids.to_pylist(), store.item_ids.to_pylist()
    owner = np.repeat(np.arange(matrix.users), matrix.lengths(EVERYTHING))
    entries = zip(owner, matrix.indices, matrix.ratings.tolist(), strict=True)
    return {(users[user], items[item]): None if np.isnan(rating) else rating for user, item, rating in entries}


@pytest.mark.parametrize("split", ["per-user", "held-out-users", "none"])
def test_ratings_stay_with_their_events_through_filters_and_splits(split, tmp_path):
    rng = np.random.default_rng(0)
    user, item, rating = rng.integers(60, size=1500), rng.integers(40, size=1500), rng.integers(0, 6, size=1500) / 2
    log = pa.table({"user": user, "item": item, "stars": rating})
    found = ratings_of(dist_iova.prepare(log, tmp_path, split=split, min_user=17, min_item=5))
    assert 500 < len(found) < 1500
    assert found == {(u, i): rating[(user == u) & (item == i)].max() for u, i in found}


def test_a_rating_column_that_was_not_asked_for_is_kept_and_refuses_nothing(tmp_path):
    (tmp_path / "log.csv").write_text('user;item;rating\na;x;"4,5"\na;y;good\nb;x;0\nb;y;\nb;y;1e99\n')
    (tmp_path / "test.csv").write_text("user;item;rating\nc;x;1\nb;z;2\nb;x;5\na;w;3\n")
    (tmp_path / "more.csv").write_text("user;item\nc;w\n")
    store = dist_iova.prepare(
        [tmp_path / "log.csv", tmp_path / "more.csv"], tmp_path / "data", test=tmp_path / "test.csv"
    )
    given = {("a", "x"): 4.5, ("a", "y"): None, ("b", "x"): 0, ("b", "y"): None, ("c", "w"): None}
    assert ratings_of(store) == given | {("c", "x"): 1, ("a", "w"): 3}

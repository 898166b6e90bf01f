"""Every kind of log gives the events of the plain one."""

import bz2
import gzip
import json
import logging
import lzma
import time
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_iova
from dist_iova import progress
from dist_iova.ingest import gathering, limits, tables
from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.preparing import logs
from dist_iova.store.chunks import from_rows
from dist_iova.store.matrix import EVERYTHING, TEST
from helpers import events

ROWS = [("1", "0123", 5), ("1", "123", 4), ("a/b=c", "NA", 3), ("zoë", "034545104X", 4), ("3", "123", 1)]
LIKED = {row[:2] for row in ROWS[:4]}
RECORDS = [{"user": user, "item": item, "rating": rating} for user, item, rating in ROWS]
TABLE = pa.Table.from_pylist(RECORDS)
JSON = "".join(json.dumps(record) + "\n" for record in RECORDS)
LISTS = "0 1 2 3 4 5 6\n1 2 \n2 7  1 3\n3\n"
LISTED = {(line.split()[0], item) for line in LISTS.splitlines() for item in line.split()[1:]}


def csv(rows=ROWS):
    return ("user,item,rating\n" + "".join(f"{user},{item},{rating}\n" for user, item, rating in rows)).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def pairs_in(source, **options):
    log = logs.read_log(source, ColumnChooser(LogOptions(**options)))
    users, items = log.user_ids.to_pylist(), log.item_ids.to_pylist()
    return {(users[user], items[item]) for user, item in zip(*log.matrix.nonzero(), strict=True)}


FILES = {
    "log.jsonl": JSON,
    "json-by-its-looks.txt": "\ufeff" + JSON.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "nested.ndjson": "\n".join(
        json.dumps({"User": {"id": u}, "x": [], "asin": i, "overall": str(r)}) for u, i, r in ROWS
    ),
    "log.jsonl.gz": gzip.compress(JSON.encode()),
    "log.inter": csv().replace(b"user,item,rating", b"user_id:token,item_id:token,rating:float").replace(b",", b"\t"),
    "LOG.CSV.GZ": gzip.compress(csv()),
    "log.csv.bz2": bz2.compress(csv()),
    "log.csv.xz": lzma.compress(csv()),
    "log.csv.zst": pa.compress(csv(), "zstd", asbytes=True),
    "joined-with-marks.csv": b"\xef\xbb\xbf" + csv(ROWS[:2]) + b"\xef\xbb\xbf" + csv(ROWS[2:]),
    "spaced-and-quoted.csv": csv().replace(b",", b", ") + b'9,"a, b", 1\n',
    "trailing-commas.jsonl": JSON.replace("}", ",}"),
    "full-width.csv": csv().replace(b",5", ",\uff15\uff0e\uff10".encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_any_format(name, tmp_path):
    write(tmp_path, {name: FILES[name]})
    assert pairs_in(tmp_path / name, min_rating=3) == LIKED


def test_full_width_digits_in_a_rating_that_was_not_asked_for(tmp_path):
    write(tmp_path, FILES)
    assert sorted(logs.read_log(tmp_path / "full-width.csv", ColumnChooser(LogOptions())).matrix.data) == [
        1,
        3,
        4,
        4,
        5,
    ]


def test_frames_and_lists_of_items():
    frame = pl.from_arrow(TABLE)
    for source in (frame, frame.lazy(), frame.cast({"user": pl.Categorical}), TABLE.to_reader()):
        assert pairs_in(source, min_rating=3) == LIKED
    assert pairs_in(pa.table({"user": [1, 2], "item": [[7, 8], [9]]})) == {(1, 7), (1, 8), (2, 9)}
    mixed = [pa.table({"user": [10], "item": [1.0]}), pa.table({"user": ["010"], "item": [2]})]
    assert pairs_in(mixed) == pairs_in(mixed[::-1]) == {("10", 1), ("010", 2)}


def test_nested_fields_and_binary_text_in_tables_and_parquet(tmp_path):
    records = [{"by": {"user": {"id": u.encode()}}, "item": {"x": 0, "id": i}, "rating": r} for u, i, r in ROWS]
    table = pa.Table.from_pylist([*records, {"by": None, "item": {"id": "9"}, "rating": 5}])
    pq.write_table(table, tmp_path / "log.parquet")
    for source in (table, pl.from_arrow(table), tmp_path / "log.parquet"):
        assert pairs_in(source, user="by.user.id", rating=2, min_rating=3) == LIKED


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pa.table({"user": [b"\xff"], "item": [1]}), "binary user id"),
        (pa.table({"user": [(1).to_bytes(16, "little")], "item": [1]}), "binary user id"),
        (pd.Series([[1, 2]]), "The Series is not a log"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(source, message):
    with pytest.raises(dist_iova.InputError, match=message):
        pairs_in(source)


def test_a_row_with_no_list_of_items_is_counted():
    table = pa.table({"user": [1, 2, 3], "item": [[7], [], None]})
    assert logs.read_log(table, ColumnChooser(LogOptions())).dropped["no_id"] == 2


def test_a_json_key_that_begins_with_nulls_is_a_column_in_its_place(tmp_path):
    records = [{"a": None, "b": "x", "rating": None}] * 2001 + [{"a": "u", "b": "y", "rating": 4}]
    nested = '{"user": null, "item": 1}\n{"user": {"id": 2}, "item": 3}'
    write(tmp_path, {"late.jsonl": "\n".join(map(json.dumps, records)), "nested.jsonl": nested})
    assert pairs_in(tmp_path / "late.jsonl", user=0, item=1, min_rating=3) == {("u", "y")}
    assert pairs_in(tmp_path / "nested.jsonl") == {("2", "3")}


@pytest.mark.parametrize("odd", ["07", "+7", "-0", "7.5", "7e0", "0_7", str(2**63)])
def test_an_id_that_is_no_plain_integer_stays_text_however_late_it_comes(odd):
    plain = pa.table({"user": ["7", "0"], "item": ["7", "-7"]})
    late = pa.table({"user": ["7"] * 5000 + [odd], "item": ["7"] * 5001})
    log = logs.read_log([plain, late], ColumnChooser(LogOptions()))
    assert (set(log.user_ids.to_pylist()), log.item_ids.to_pylist()) == ({"7", "0", odd}, ["7", "-7"])
    assert log.dropped["duplicate"] == 5000


def test_json_ids_are_text_whichever_way_they_are_written(tmp_path):
    big = "123456789012345678901234567890"
    lines = (
        f'{{"user": 7.0, "item": {big}}}\n{{"item": "7.0", "user": "7"}}\n{{"user": null, "item": 1}}\n{{"user": 1}}'
    )
    write(tmp_path, {"log.jsonl": lines, "lists.jsonl": '{"user": 1, "seen": [2, "03"]}'})
    store = dist_iova.prepare(tmp_path / "log.jsonl", tmp_path / "data")
    assert (events(store, EVERYTHING), store.summary.dropped["no_id"]) == ({("7", big), ("7", "7.0")}, 2)
    assert pairs_in(tmp_path / "lists.jsonl", item="seen") == {("1", "2"), ("1", "03")}


@pytest.mark.parametrize("sep", [" ", "\t", ","])
@pytest.mark.parametrize("options", [{}, {"user": 0, "item": 1}, {"format": "lists"}])
def test_lines_of_a_user_and_their_items(sep, options, tmp_path):
    write(tmp_path, {"train.txt": LISTS.replace(" ", sep)})
    assert pairs_in(tmp_path / "train.txt", **options) == LISTED


def test_lists_under_a_header(tmp_path):
    (tmp_path / "log.csv").write_text(
        "user,items\n" + "".join(line.replace(" ", ",", 1) for line in LISTS.splitlines(True))
    )
    assert pairs_in(tmp_path / "log.csv") == pairs_in(tmp_path / "log.csv", item="items") == LISTED


def test_a_test_file_of_lists_follows_its_input(tmp_path):
    write(tmp_path, {"train.txt": LISTS, "test.txt": "1 5 6\n2 4 5\n"})
    store = dist_iova.prepare(tmp_path / "train.txt", tmp_path / "data", test=tmp_path / "test.txt")
    assert events(store, TEST) == {("1", "5"), ("1", "6"), ("2", "4"), ("2", "5")}


def test_folders_globs_and_archives(tmp_path):
    parts = {
        "a/1..2.csv": csv(ROWS[:2]),
        "b/c/2.csv.gz": gzip.compress(csv(ROWS[2:])),
        "b/empty.csv": "",
        "b/head.csv": csv([]),
    }
    litter = dict.fromkeys(
        ["_SUCCESS", ".1.csv.crc", "_temporary/0/3.csv", "__MACOSX/a/._1.csv", "a_$folder$"], csv([(9, 9, 9)])
    )
    write(tmp_path / "_logs", parts | litter)
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for name, content in (parts | litter).items():
            archive.writestr(name, content)
    for source in ("_logs", "_logs/*", "_logs/**/*.csv*", "logs.zip", "*.zip"):
        assert pairs_in(tmp_path / source, min_rating=3) == LIKED, source


@pytest.mark.parametrize(("format", "column"), [("parquet", "user"), ("csv", "item"), ("parquet", "rating")])
def test_a_partitions_column_is_read_from_its_folders_name(format, column, tmp_path):
    ds.write_dataset(TABLE, tmp_path, format=format, partitioning=[column], partitioning_flavor="hive")
    assert pairs_in(tmp_path, min_rating=3) == LIKED


def test_parquet_is_known_without_an_ending(tmp_path):
    pq.write_table(TABLE, tmp_path / "000000_0")
    assert pairs_in(tmp_path, min_rating=3) == LIKED


BY_POSITION = {"user": 0, "item": 1}
REFUSED = {
    "several kinds": ({"log.csv": csv(), "README.md": "About"}, {}),
    "neither has a header": ({"ratings.dat": "1::2::5::99\n", "users.dat": "1::4::25\n"}, BY_POSITION),
    "Delta table": ({"log.csv": csv(), "_delta_log/0.json": "{}"}, {}),
    "holds no files": ({"_SUCCESS": ""}, {}),
    "has no events": ({"1.csv": "", "2.csv": csv([])}, {}),
    "log.zip cannot be read": ({"log.zip": "PK"}, {}),
    "log.jsonl cannot be read": ({"log.jsonl": JSON[:-5]}, {}),
    "does not say which column": ({"log.jsonl": "[1, 2]\n"}, {}),
    "floating-point item id": ({"log.jsonl": '{"user": 1, "item": 2.5}'}, {}),
    "a column of single values": ({"log.jsonl": '{"user": [1], "item": 2}'}, {}),
    "xlsx file": ({"log.xlsx": "PK"}, {}),
    "null bytes": ({"log.csv": csv(ROWS[:2]).decode().encode("utf-16-le")}, {}),
    r"'0 1 2 3 4 5 6'\). Give --format csv or": ({"even.txt": "0 1 2 3 4 5 6\n1 2 3 4 5 6 7\n"}, BY_POSITION),
    "1 2 3'.. Give --format csv or": ({"tab-then-spaces.txt": "0\t1 2 3\n1\t4 5 6\n"}, BY_POSITION),
    "--format lists": ({"late.txt": "".join(f"{n} 1\n" for n in range(300)) + "300 1 2\n"}, BY_POSITION),
    "with no rating": ({"train.txt": LISTS}, {"format": "lists", "min_rating": 3}),
    "5000 bytes, and the limit is 4,096": ({"log.csv": csv([(1, "x" * 5000, 1)])}, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_misread_is_refused(message, tmp_path):
    files, options = REFUSED[message]
    write(tmp_path, files)
    with pytest.raises(dist_iova.InputError, match=message):
        pairs_in(tmp_path, **options)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(tables, "MOST_ROWS", "5 rows"), (gathering, "MOST_ROWS", "5 rows"), (gathering, "MOST_IDS", "4 users")],
)
def test_a_log_past_a_limit_is_refused(module, limit, message, monkeypatch, tmp_path):
    pq.write_table(TABLE, tmp_path / "log.parquet")
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(dist_iova.InputError, match=f"has {message}, and the limit is 3"):
        pairs_in(tmp_path / "log.parquet")


def test_events_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(dist_iova.InputError, match=r"needs 1,048,576\.0 GiB"):
        limits.require_memory(2**50, "log.csv")


@settings(max_examples=15)
@given(
    st.sets(
        st.tuples(*2 * [st.text(min_size=1, max_size=4) | st.sampled_from(["NA", "0123", "123", "12345.0"])]),
        min_size=1,
    )
)
def test_ids_come_back_as_they_went_in(tmp_path_factory, pairs):
    frame, folder = pd.DataFrame(sorted(pairs), columns=["user", "item"]), tmp_path_factory.mktemp("ids")
    frame.to_json(folder / "log.jsonl", orient="records", lines=True)
    assert pairs_in(folder / "log.jsonl") == events(dist_iova.prepare(frame, folder / "data"), EVERYTHING) == pairs


@pytest.mark.parametrize("ids", [pa.array([-(2**63), 2**63 - 1, 0]), pa.array([2**64 - 1, 1], pa.uint64())])
def test_the_widest_integer_ids_survive(ids):
    assert pairs_in(pa.table({"user": ids, "item": ids})) == {(id, id) for id in ids.to_pylist()}


def test_a_matrix_with_64_bit_indices_and_one_very_long_history(tmp_path):
    lengths = np.append(np.ones(100_000, np.int64), 50_000)
    matrix = from_rows(lengths, np.arange(150_000) % 50_000, np.ones(150_000, bool), 50_000)
    store = dist_iova.prepare(sp.csr_array(matrix), tmp_path)
    assert (store.matrix.lengths(EVERYTHING) == lengths).all()
    assert (tmp_path / "indices.npy").stat().st_size < 4.1 * 150_000


def test_slow_work_is_shown_in_a_log_and_on_a_terminal(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "SECONDS_A_LINE", 0.01)
    monkeypatch.setattr(progress, "SECONDS_A_FRAME", 0.01)
    caplog.set_level(logging.INFO, "dist_iova")
    for terminal, shown in (("0", lambda: caplog.text), ("1", lambda: capsys.readouterr().err)):
        monkeypatch.setenv("TTY_COMPATIBLE", terminal)
        monkeypatch.setenv("TERM", "xterm")
        with progress.showing("Reading", lambda: 0.42):
            assert any(time.sleep(0.02) or "42%" in shown() for _ in range(500))

"""What a row means: its id, whether it is a liking, its time and its weight."""

import gzip
import json
import logging
from datetime import UTC, datetime

import deltalake
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from storage.fake_s3 import s3  # noqa: F401
from typer.testing import CliRunner

from dist_iova import InputError
from dist_iova.cli.reading import Reading, reading_options
from dist_iova.ingest import sorting
from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.ingest.events import read_events

MAY = int(datetime(2024, 5, 1, 9, 30, tzinfo=UTC).timestamp())


def read(source, chooser=None, **options):
    """Return the log, and its rows as a frame of ids."""
    with read_events(source, chooser or ColumnChooser(LogOptions.of(options))) as events:
        rows = pd.concat(pd.DataFrame(batch._asdict()) for batch in events.batches())
    for role, ids in (("user", events.user_ids), ("item", events.item_ids)):
        rows[role] = ids.take(rows[role].to_numpy()).to_pylist()
    return events, rows.reset_index(drop=True)


def pairs(source, **options):
    return list(read(source, **options)[1][["user", "item"]].itertuples(index=False, name=None))


def log_with(**columns):
    count = len(next(iter(columns.values())))
    return pa.table({"user": [1] * count, "item": range(count), **columns})


@pytest.fixture
def file(tmp_path):
    def write(content, name="log.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_batches_hold_every_row_in_order_and_whole_users(monkeypatch):
    monkeypatch.setattr(sorting, "ROWS_AT_ONCE", 50)
    user, item = np.random.default_rng(0).integers(10, size=(2, 1000))
    with read_events(pa.table({"user": user, "item": item}), ColumnChooser(LogOptions())) as events:
        batches = list(events.batches())
    assert sum(len(set(batch.user)) for batch in batches) == 10 < 2 * len(batches)
    found = [pair for batch in batches for pair in zip(batch.user, batch.item, strict=True)]
    assert (found, events.rows) == (sorted(zip(user, item, strict=True)), 1000)


EXPORTS = {
    "reviews of three lines": 'user_id,item_id,review\n1,10,"a\nb, c\nd"\n2,11,"e\nf\ng"\n',
    "the same between tabs": 'user_id\titem_id\treview\n1\t10\t"a\nb\nd"\n2\t11\t"e\nf\ng"\n',
    "Spark's quotes": 'user,item,title\n1,10,"Screen 55\\""\n2,11,"a \\"b\\", c"\n',
    "Spark's quotes before the item": 'user,title,item\n1,"Screen 55\\"",10\n2,x,11\n',
    "a quoted path": 'user,item,title\n1,10,"C:\\dir\\"\n2,11,"a ""b"""\n',
    "tabs in reviews": 'user,item,review\n1,10,"a\tb\nc\td"\n2,11,"e\tf\ng\th"\n',
    "Snowflake's escapes": "user,title,item\n1,Screen\\, 55,10\n2,two\\\nlines,11\n\\\\N,x,12\n",
    "MySQL's escapes and nulls": "user,title,item\n1,a\\,b,10\n2,x,11\n3,x,\\N\n",
    "pandas' indented JSON": pd.DataFrame({"user": [1, 2], "item": [10, 11]}).to_json(indent=1),
    "an unquoted path": "user,folder,item\n1,C:\\,10\n2,D:\\,11\n",
    "pandas' JSON": pd.DataFrame({"user": [1, 2, None], "item": ["10", 11, 12]}).to_json(),
    "gzip with no ending": gzip.compress(b"user,item\n1,10\n2,11\n"),
    "Hive": "user\x01item\n1\x0110\n2\x0111\n3\x01\\N\n",
    "Snowflake": "user,item\n1,10\n2,11\n\\\\N,12\n",
    "keys in two letter cases": '{"user": 1, "item": 10, "x": {"id": 1, "ID": 2}}\n{"user": 2, "item": 11, "x": 3}\n',
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_a_warehouses_export(kind, file):
    assert pairs(file(EXPORTS[kind], "000000_0")) == [("1", "10"), ("2", "11")]


def test_quotes_in_exports_that_do_not_double_them(file):
    assert pairs(file('1\t"55\\""\n2\tx\n'), user=0, item=1) == [("1", '55"'), ("2", "x")]
    assert pairs(file('1,"Big" one\n2,x\n'), user=0, item=1) == [("1", '"Big" one'), ("2", "x")]
    with pytest.raises(InputError, match="unterminated quote"):
        pairs(file('user,item\n1,"open\n2,x\n'))


@pytest.mark.parametrize(
    ("items", "message"), [([2.0**60, 1], "has rounded"), ([[1, 2], [3]], "lists written as text")]
)
def test_ids_that_a_frame_spoilt_as_it_wrote_them_are_refused(items, message, file):
    with pytest.raises(InputError, match=message):
        pairs(file(pd.DataFrame({"user": [1, 2], "item": items}).to_csv()))


def test_a_part_that_is_read_twice_loses_no_row():
    parts = [pa.table({"user": [str(part)], "item": ["1"], "time": ["1"]}) for part in (1, "a", 2)]
    parts.append(pa.table({"user": ["3"], "item": ["b"], "time": ["soon"]}))
    assert pairs(parts) == [("1", "1"), ("2", "1"), ("3", "b"), ("a", "1")]


def test_ids_keep_their_rows_over_many_parts_and_batches(monkeypatch):
    monkeypatch.setattr(sorting, "ROWS_AT_ONCE", 7)
    rows = [(str(user), str(item)) for user, item in np.random.default_rng(0).integers(-20, 20, size=(200, 2))]
    parts = [pd.DataFrame(some, columns=["user", "item"]) for some in (rows[:90], [(None, "1")] * 60, rows[90:])]
    assert sorted(pairs(parts)) == sorted(rows)


def test_keys_of_any_size_are_sorted():
    for keys in (np.array([5, 0, 3]), np.array([2**62, 0, 2**61])):
        assert list(sorting._argsort(keys)) == [1, 2, 0]


def test_the_apostrophe_of_our_own_csv_is_undone(file):
    assert pairs(file("user,item\n'+4915,''=1\n'tis,-7\n")) == [("'tis", "-7"), ("+4915", "'=1")]


def test_a_list_of_structs_gives_a_row_for_each_item(file, tmp_path):
    items = [{"item_id": "a", "quantity": 2}, {"item_id": "b", "quantity": 3}]
    records = [{"user_pseudo_id": "1.2", "items": items}, {"user_pseudo_id": "3.4", "items": []}]
    table = pa.Table.from_pylist(records)
    pq.write_table(table, tmp_path / "log.parquet")
    lines = file("\n".join(map(json.dumps, records)), "log.json")
    for source in (table, table.to_pandas(), pl.from_arrow(table), tmp_path / "log.parquet", lines):
        events, rows = read(source, user="user_pseudo_id", item="items.item_id", weight="items.quantity")
        assert (list(rows.item), list(rows.weight), events.dropped["no_id"]) == (["a", "b"], [2, 3], 1)


def test_a_delta_table_is_read_without_its_deleted_rows(tmp_path, s3):  # noqa: F811
    table = pa.table({"day": ["a", "a", "b"], "Item": [7, 8, 9], "user": ["x", "y", "z"]})
    deltalake.write_deltalake(tmp_path / "table", table, partition_by=["day"])
    deltalake.DeltaTable(tmp_path / "table").delete('"Item" = 8')
    s3.objects |= {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert pairs(tmp_path / "table") == pairs("s3://bucket/table") == [("x", 7), ("z", 9)]
    with pytest.raises(InputError, match="holds a Delta table"):
        pairs(tmp_path)


def test_rare_types_of_column():
    frame = pl.DataFrame({"user": [1], "item": [2], "big": pl.Series([3], dtype=pl.Int128), "any": [object()]})
    assert pairs(frame) == [(1, 2)]
    table = log_with(rating=np.array([2.5, 3.5], np.float16), other=pa.array([1, 2], pa.decimal256(50)))
    assert list(read(table, min_rating=3.5)[1].liked) == [False, True]


def test_a_parquet_column_that_is_not_used_may_have_any_type(tmp_path):
    duckdb.sql("SELECT 1 AS user, 2 AS item, {'a': 1}::VARIANT AS extra").write_parquet(str(tmp_path / "log.parquet"))
    assert pairs(tmp_path) == [(1, 2)]


def test_a_first_event_with_a_word_such_as_click_is_no_header(file):
    assert pairs(file("ann,book,click\nbob,pen,view\n"), user=0, item=1) == [("ann", "book"), ("bob", "pen")]


def test_an_id_with_and_without_decimals_is_one(file):
    days = [file("user,item\n17850,a\n", "1.csv"), file("user,item\n17850.0,b\n1.2345678E7,c\n", "2.csv")]
    assert pairs(days) == [("17850", "a"), ("17850", "b"), ("12345678", "c")]
    assert pairs(file("user,item\na,1\na,1.0\na,1.5\n")) == [("a", "1"), ("a", "1.0"), ("a", "1.5")]
    with pytest.raises(InputError, match="a spreadsheet has rounded"):
        pairs(file("user,item\na,9.78044E+12\n"))


@pytest.mark.parametrize(
    ("others", "marker", "options", "kept"),
    [
        ("{}", "NA", {}, False),
        ("{}", "NA", {"missing": ""}, True),
        ("u{}", "NA", {}, True),
        ("u{}", "null", {}, False),
        ("{}", "#REF!", {}, False),
        ("u{}", "guest", {"missing": "guest"}, False),
        ("{}", "-1", {"missing": [-1, "guest"]}, False),
    ],
)
def test_a_marker_for_no_id(others, marker, options, kept):
    users = [others.format(number) for number in range(6)] + [marker] * 3
    events, rows = read(pa.table({"user": users, "item": range(9)}), **options)
    assert (marker in set(rows.user), events.dropped["no_id"]) == (kept, 0 if kept else 3)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"label:float": [0, 1]}, {}),
        ({"label": ["false", "true"]}, {"rating": "label"}),
        ({"clicked": ["f", "t"]}, {}),
        ({"clicked": ["N", "Y"]}, {}),
        ({"rating": [-1, 0]}, {}),
        ({"rating": [-5, -1]}, {"min_rating": -2}),
        ({"Quantity": [-2, 3]}, {}),
        ({"event_type": ["remove_from_cart", "cart"]}, {}),
        ({"event": ["view", "return"]}, {"event_weights": {"view": -1, "return": 1}}),
    ],
)
def test_a_no_is_delivered_and_is_not_a_liking(columns, options):
    events, rows = read(log_with(**columns), **options)
    assert (list(rows.liked), sum(events.disliked.values())) == ([False, True], 1)


def test_nan_is_no_rating():
    for ratings in ([float("nan"), 4], ["NaN", "4"]):
        events, rows = read(log_with(rating=ratings), min_rating=3)
        assert (events.dropped["no_rating"], list(rows.rating)) == (1, [4])


def test_a_weight_is_the_column_times_the_events():
    log = log_with(n=[2, -3, 4, None, 1], event=["Purchase", "return", "view", "purchase", "impression"])
    events, rows = read(log, weight="n", event_weights=["purchase=5", "impression=0"])
    assert (list(rows.weight), events.dropped["zero_weight"]) == ([10, -3, 4, 5], 1)
    assert not read(log)[0].weighted
    with pytest.raises(InputError, match="no event 'buy'"):
        read(log, event_weights={"buy": 2})


def test_thousands_are_read_where_they_can_mean_nothing_else(file):
    log = file("user;item;price;n\n1;1;2,5;1.200\n1;2;3;1\xa0200\n1;3;3;1.200,5\n")
    assert list(read(log, weight="n")[1].weight) == [1200, 1200, 1200.5]
    with pytest.raises(InputError, match='weight "1,200"'):
        read(file('user,item,n\n1,1,"1,200"\n'), weight="n")


def test_stored_options_apply_where_a_history_has_the_column():
    options = LogOptions(min_rating=3, weight="n", event_weights={"buy": 5}, missing=["0"])
    log = log_with(rating=[5, 2, 4], n=[1, 1, 2], event=["buy"] * 3)
    events, rows = read(log, ColumnChooser(options))
    later = ColumnChooser(LogOptions(), events.layout, stored=json.loads(json.dumps(options.meaning())))
    assert read(log, later)[1].equals(rows)
    assert (list(rows.liked), list(rows.weight)) == ([False, True], [5, 10])
    assert list(read(log.select(["user", "item"]), later)[1].liked) == [True, True]


def test_a_user_whose_rows_are_all_dropped_is_still_named():
    events, rows = read(pa.table({"user": [1, 2], "item": [7, None]}))
    assert (events.user_ids.to_pylist(), list(rows.user)) == ([1, 2], [1])


@pytest.mark.parametrize(
    "time",
    [
        *(MAY * unit for unit in (1, 10**3, 10**6, 10**9)),
        *(float(MAY), 20240501093000, datetime(2024, 5, 1, 9, 30), "2024-05-01 09:30:00.000 Z"),
        *("2024-05-01 09:30:00 +0000 UTC", "2024-05-01 02:30:00.000 -0700", "2024-05-01 11:30:00 +0200 CEST"),
    ],
)
def test_a_time_of_any_form_is_found_and_gives_unix_nanoseconds(time):
    events, rows = read(log_with(event_ts=[time]))
    assert (events.dated, list(rows.time)) == (True, [MAY * 10**9])


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%-m/%-d/%Y %-I:%M %p"])
def test_one_date_shows_whether_the_day_or_the_month_comes_first_in_all_parts(form):
    days = [datetime(2024, month, day, 21, 30, tzinfo=UTC) for month, day in ((5, 1), (5, 13), (6, 2), (7, 7))]
    parts = [log_with(date=[f"{day:{form}}" for day in some]) for some in (days[:1], days[1:])]
    assert sorted(read(parts)[1].time // 10**9) == [day.timestamp() for day in days]


def test_a_date_that_nanoseconds_cannot_count_is_the_first_or_the_last():
    rows = read(
        log_with(time=["0001-01-01T00:00:00Z", "9999-12-31 00:00:00 Z", "31 Dec 9999", "1.7e9", "1700000000.5"])
    )[1]
    assert list(rows.time // 10**8) == [-92 * 10**9, 92 * 10**9, 92 * 10**9, 17 * 10**9, 17 * 10**9 + 5]


def test_a_counter_is_a_time_with_no_date_and_a_row_with_none_is_earliest():
    events, rows = read(log_with(time=[3, None, 2]))
    assert (events.timed, events.dated, list(rows.time // 10**9)) == (True, False, [3, 2, 2])


@pytest.mark.parametrize(
    "times",
    [
        *(["01/02/2024"] * 2, ["13/05/2024", "05/13/2024"], ["x", "1"]),
        *([20240501, MAY], [MAY, MAY * 1000], [20240501093000, MAY * 1000]),
    ],
)
def test_times_that_cannot_be_ordered_are_refused_only_if_they_were_asked_for(times, caplog):
    events, rows = read(log_with(time=times))
    assert (events.timed, "time" in events.layout, len(rows), "without times" in caplog.text) == (False, False, 2, True)
    with pytest.raises(InputError, match=str(times[0])):
        read(log_with(time=times), time="time")


def test_a_history_with_no_times_can_keep_its_order(file):
    items = np.random.default_rng(0).permutation(300_000)
    history = file("user,item\n" + "".join(f"1,{item}\n" for item in items) + "1,last\n")
    events, rows = read(history, ColumnChooser(LogOptions(), in_order=True))
    assert list(rows.sort_values("time").item) == [*map(str, items), "last"]
    assert (events.timed, events.dated, "time" in events.layout) == (True, False, False)


def test_a_files_own_time_comes_before_its_folders(file, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dist_iova")
    file(f"user,item,event_ts\n1,2,{MAY}\n", "date=2020-01-01/1.csv")
    assert list(read(tmp_path)[1].time) == [MAY * 10**9]
    assert "the time is 'event_ts'" in caplog.text


@pytest.mark.parametrize(
    ("column", "ids", "message"),
    [
        ("client", ["ios", "web"] * 20, "holds only 'ios', 'web'"),
        ("user_id", [1, *[None] * 9] * 4, "empty in 36 of 40"),
    ],
)
def test_an_implausible_column_is_used_only_if_it_is_named(column, ids, message):
    log = pa.table({"session_id": range(40), column: ids, "item_id": range(40)})
    with pytest.raises(InputError, match=message):
        read(log)
    assert read(log, user=column)[0].layout["user"]["name"] == column


def test_columns_are_chosen_once_for_all_parts(file, tmp_path):
    file("user_id,client,item\n1,ios,a\n", "1.csv")
    file("item,userId\nb,2\n", "2.csv")
    assert pairs(tmp_path) == [("1", "a"), ("2", "b")]
    file("client,item\nweb,c\n", "3.csv")
    with pytest.raises(InputError, match=r"3\.csv lacks the user column 'user_id'"):
        pairs(tmp_path)


def test_a_command_gains_the_reading_options():
    app, found = typer.Typer(), []

    @app.command()
    @reading_options()
    def command(path: str, *, reading: Reading) -> None:
        found.append((path, LogOptions.of(reading)))

    words = "a --no-trim --min-rating 0 --event-weight buy=5 --event-weight return=-1 --missing NA --user 0"
    CliRunner().invoke(app, words.split(), catch_exceptions=False)
    wanted = LogOptions(trim=False, min_rating=0, event_weights={"buy": 5, "return": -1}, missing=["NA"], user="0")
    assert found == [("a", wanted)]

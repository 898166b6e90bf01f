"""Lists of ids and tables of items are read from whatever a log is."""

import gzip

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_iova import InputError
from dist_iova.ingest.columns import LogOptions
from dist_iova.ingest.id_lists import read_id_list, read_item_table

KNOWN = pa.array(["0123", "123", "NA", "a,b", '"q" x', " é", "two\nlines", "+49"])


def saved(folder, content, name="a.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


LISTS = [
    ("a.txt", "0123\nNA\n0123", ["0123", "NA", "0123"]),
    ("a.txt", "mystery\n123\nc,d\n", ["mystery", "123", "c,d"]),
    ("a.txt", "123\nproduct::9\nSong, The\n", ["123", "product::9", "Song, The"]),
    ("a.txt", 'a,b\n"q" x\n é\n', ["a,b", '"q" x', " é"]),
    ("a.txt", "\n 123 \r\rNA\t\r", ["123", "NA"]),
    ("a.csv", "\ufeffItem ID\r\n123.0\r\n'+49\r\n", ["123", "+49"]),
    ("a.csv", "Ware;;\n123;;\n;;\n", ["123"]),
    ("a.CSV", '"items"\n"a,b",\n"""q"" x"\n"two\nlines"\n""\n', ["a,b", '"q" x', "two\nlines"]),
    ("a.csv", "id\n", []),
    ("a.csv", "", []),
    ("a.csv", "reason,item_id\nold,7\n,123\n", ["7", "123"]),
    ("a.csv", "Recalls\n\nitem_id,reason\n7,old\n123,new\n", ["7", "123"]),
    ("a.csv", '"too, old",123\nnew,7\n', ["123", "7"]),
    ("a.csv", 'user,item\n1,"\'+49"\n', ["+49"]),
    ("a.csv", 'item_id,reason\n7,"see\n123\nabove"\n', ["7"]),
    ("a.txt", "item_id reason\n123 old\n", ["123"]),
    ("a.csv", '"\\"q\\" x"\n123\n', ['"q" x', "123"]),
    ("part", gzip.compress(b"123\nNA\n"), ["123", "NA"]),
    ("a.json", '["0123", 123, null]', ["0123", "123"]),
    ("a.txt", "[123, 7]", ["123", "7"]),
    ("a.json", '{"blocked": ["0123", "7"]}', ["0123", "7"]),
    ("a.jsonl", '{"why": "old", "sku": 123}\n', ["123"]),
]


@pytest.mark.parametrize(("name", "content", "ids"), LISTS)
def test_a_list_as_people_save_it(name, content, ids, tmp_path):
    assert read_id_list(saved(tmp_path, content, name), "item", "Ware", KNOWN).to_pylist() == ids


def test_a_folder_of_parts_and_a_frame(tmp_path):
    for name, content in {"_SUCCESS": "", "part-0.csv": "sku\n1\n", "part-1.csv": "", "part-2.csv": "sku\n2\n"}.items():
        saved(tmp_path, content, name)
    frame = pd.DataFrame({"x": [3, None]}, index=[9, 2])
    frame.to_parquet(tmp_path / ".a.parquet")
    assert read_id_list([tmp_path, frame, tmp_path / ".a.parquet"], "item").to_pylist() == ["1", "2", "3", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0123,123\n", "does not say which column"),
        ("123\nNA\n0123;NA\n", "has 2 values"),
        ('123\n"open\nNA\n', "cannot be read"),
        ("123\n".encode("utf-16"), "is not utf-8 text .* Save it as UTF-8"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_id_list(saved(tmp_path, content), "item", known=KNOWN)


def test_a_table_of_items_keeps_its_other_columns(tmp_path):
    headed = saved(tmp_path, 'title,movieId,year\n"Heat, the",01,1995\n,2,\nNone,,1\n')
    rows = [{"item": "01", "title": "Heat, the", "year": "1995"}, {"item": "2", "title": None, "year": None}]
    assert read_item_table(headed).to_pylist() == rows
    bare = saved(tmp_path, "1::Léon: a film::Drama\n2::Up::Comedy\n".encode("latin-1"), "movies.dat")
    assert read_item_table(bare, LogOptions(encoding="latin-1"))["column1"].to_pylist() == ["Léon: a film", "Up"]
    indexed = saved(tmp_path, ",code,shelf,shelf\n0,17,\\N,x\n")
    assert read_item_table(indexed, LogOptions(header=True)).to_pylist() == [{"item": "17", "shelf": None}]
    grouped = saved(tmp_path, "Details,,Values\nitem_id,title,price\nA1,Tea,3\n")
    assert read_item_table(grouped).to_pylist() == [{"item": "A1", "title": "Tea", "price": "3"}]
    parts = pa.table({"item": ["A1"], "shelf": ["top"]})
    pq.write_to_dataset(parts, tmp_path / "parts", ["shelf"])
    assert read_item_table(tmp_path / "parts").to_pylist() == parts.to_pylist()
    frame = pd.DataFrame({"price": [1.5], "code": [7.0]})
    assert read_item_table(frame, column_name="code").to_pylist() == [{"item": "7", "price": "1.5"}]

"""Times `prepare`, 10-core included, on synthetic logs, and prints its peak memory.

python benchmarks/prepare.py 10 100 gives the millions of rows. With --recbole PYTHON, an environment of its own with
`pip install recbole`, RecBole's loader filters and splits the same rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

ROWS_A_USER, ROWS_AN_ITEM, ROWS_AT_ONCE, CORE = 40, 200, 1_000_000, 10
RECBOLE = f"""
import json, time
from recbole.config import Config
from recbole.data import create_dataset
config = Config(model="MultiVAE", dataset="log", config_dict={{
    "data_path": "..", "load_col": {{"inter": ["user_id", "item_id", "rating"]}}, "rm_dup_inter": "first",
    "val_interval": {{"rating": "[2,inf)"}},
    "user_inter_num_interval": "[{CORE},inf)", "item_inter_num_interval": "[{CORE},inf)"}})
start = time.process_time()
parts = create_dataset(config).build()
print(json.dumps({{"interactions": sum(map(len, parts)), "after_imports": time.process_time() - start}}))
"""


def synthetic_rows(rows: int, long_ids: bool) -> Iterator[pa.Table]:
    """In no order, with repeats, and with long tails of users and items for the k-core to cut."""
    rng = np.random.default_rng(0)

    def ids(count: int, skew: int, size: int) -> pa.Array:
        numbers = pa.array((count * rng.random(size) ** skew).astype(np.int64) * 2_654_435_761 % 999_999_937)
        return pc.utf8_lpad(numbers.cast(pa.string()), 36, "f") if long_ids else numbers

    for done in range(0, rows, ROWS_AT_ONCE):
        size = min(ROWS_AT_ONCE, rows - done)
        yield pa.table(
            {
                "user_id:token": ids(rows // ROWS_A_USER, 3, size),
                "item_id:token": ids(rows // ROWS_AN_ITEM, 4, size),
                "rating:float": rng.integers(1, 6, size, np.int8),
                "timestamp:float": rng.integers(1_600_000_000, 1_700_000_000, size),
            }
        )


def write_log(path: Path, rows: int, long_ids: bool, timed: bool) -> None:
    schema = next(synthetic_rows(1000, long_ids)).schema
    schema = schema if timed else schema.remove(schema.get_field_index("timestamp:float"))
    sep = "," if path.suffix == ".csv" else "\t"
    text = pyarrow.csv.WriteOptions(delimiter=sep, quoting_style="none", quoting_header="none")
    with (
        pq.ParquetWriter(path, schema, use_dictionary=["rating:float"])
        if path.suffix == ".parquet"
        else pyarrow.csv.CSVWriter(path, schema, write_options=text)
    ) as writer:
        for table in synthetic_rows(rows, long_ids):
            writer.write_table(table.select(schema.names))


def measure(label: str, rows: int, command: list[str], folder: Path) -> None:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"{label} failed.")
    result = json.loads(printed.splitlines()[-1])
    loading = f" ({result['after_imports']:.1f} after imports)" if "after_imports" in result else ""
    print(
        f"{label}: {rows:,} rows, {result['interactions']:,} kept, {seconds:.1f} s, {cpu:.1f} CPU s{loading}, "
        f"{usage.ru_maxrss / 2**20:.2f} GiB at most",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("millions", type=float, nargs="+")
    parser.add_argument("--formats", nargs="+", choices=["csv", "parquet"], default=["csv", "parquet"])
    parser.add_argument("--split", default="per-user")
    parser.add_argument("--long-ids", action="store_true", help="36 characters, as long as a UUID")
    parser.add_argument("--no-times", action="store_true", help="leave the column of times out of the log")
    parser.add_argument("--recbole", type=Path, metavar="PYTHON")
    given = parser.parse_args()
    options = f"--out data --json --min-rating 2 --min-user {CORE} --min-item {CORE} --split {given.split}".split()
    for rows in (int(millions * 1e6) for millions in given.millions):
        for format in ["inter"] if given.recbole else given.formats:
            with tempfile.TemporaryDirectory() as scratch:
                log = Path(scratch, "log", f"log.{format}")
                log.parent.mkdir()
                write_log(log, rows, given.long_ids, not given.no_times)
                measure(format, rows, [sys.executable, "-m", "dist_iova", "prepare", log.name, *options], log.parent)
                if given.recbole:
                    measure("RecBole", rows, [str(given.recbole.absolute()), "-c", RECBOLE], log.parent)


if __name__ == "__main__":
    main()

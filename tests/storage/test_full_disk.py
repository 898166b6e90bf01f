"""On a real file system of 256 KiB, in a private mount namespace."""

import sys

import pytest

from helpers import isolated, loopback_only

SCRIPT = """
import sys, tempfile
from pathlib import Path
import duckdb, numpy as np, pyarrow as pa, pyarrow.parquet as pq, safetensors.numpy
import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.storage.files import append, reading, staged, staged_folder
from dist_iova.storage.output import reserve_output

disk, noise = Path(sys.argv[1]), np.random.default_rng(0).random(100_000)

def attempt(work):
    try:
        work()
    except dist_iova.DistIovaError as error:
        print(error.exit_code, error, [entry.name for entry in disk.iterdir() if entry.name != "mine"])

def through(stage, write):
    with reserve_output(disk / "out", folder=stage is staged_folder) as path, stage(path) as draft:
        write(draft / "file.npy" if stage is staged_folder else draft)

def blaming_the_input(draft):
    with reading("log.csv"):
        draft.write_bytes(noise.tobytes())

for write in (
    lambda draft: np.save(draft, noise),
    lambda draft: pq.write_table(pa.table({"noise": noise}), draft),
    lambda draft: safetensors.numpy.save_file({"noise": noise}, draft),
    lambda draft: duckdb.connect().execute(f"copy (from range(1000000)) to '{draft}' (format csv)"),
    blaming_the_input,
):
    for stage in (staged, staged_folder):
        attempt(lambda: through(stage, write))
attempt(lambda: dist_iova.prepare(planted_tastes(3000, 2000, 150_000), disk / "out"))
attempt(lambda: append(disk / "mine", noise.tobytes()))
attempt(lambda: through(staged, lambda draft: draft.write_text("now there is no room at all")))
"""


@pytest.mark.skipif(not loopback_only(), reason="needs a private mount namespace")
def test_every_writer_ends_in_the_same_message_and_leaves_nothing(tmp_path):
    mounted = 'mount -t tmpfs -o size=256k tmpfs "$3" && exec "$1" -c "$2" "$3"'
    lines = isolated("sh", "-c", mounted, "-", sys.executable, SCRIPT, tmp_path).stdout.splitlines()
    assert len(lines) == 13
    for line in lines:
        assert line.startswith(f"1 The disk is full (No space left on device), so {tmp_path}/")
        assert line.endswith("(TMPDIR). []")

"""The whole job on synthetic data, in one folder."""

import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from dist_iova import api
from dist_iova.cluster.workers import Count
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import require_vacant
from dist_iova.storage.output import locate_output

USERS, ITEMS, DRAWS, TASTES, EPOCHS = 4_000, 2_000, 160_000, 20, 15
LOG, DATA, LISTS = "events.csv", "data", "lists.csv"


def run_demo(out: Path, workers: Count = 1) -> dict[str, float]:
    """Make `out` a run folder that also holds its log, its store and its lists, and return the test metrics."""
    require_vacant(locate_output(out), folder=True)  # `train` reserves it, and so refuses a second demo
    events = planted_tastes(USERS, ITEMS, DRAWS, TASTES).tocoo()
    log = {
        "user": [f"user-{user}-likes-genre{user % TASTES}" for user in events.row],
        "item": [f"genre{item % TASTES}-title-{item}" for item in events.col],
    }
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        scratch = Path(folder)
        pyarrow.csv.write_csv(pa.table(log), scratch / LOG)
        api.train(api.prepare(scratch / LOG, scratch / DATA), out, settings={"train.epochs": EPOCHS}, workers=workers)
        for name in (LOG, DATA):
            shutil.move(scratch / name, out / name)
    RunFolder.open(out).note_store_moved(out / DATA)
    api.recommend(out, out / LISTS, k=10)
    return api.evaluate(out)

"""Runs against a SeaweedFS server that it starts on loopback:  python on_s3.py WEED FOLDER"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.lock import lock_run
from dist_iova.storage import locks
from dist_iova.storage.files import entries, locate
from dist_iova.storage.remote import Remote
from helpers import SMALL, as_words, course

DATA, RUN = "s3://bucket/stores/a b", "s3://bucket/runs/night"


def serve(weed, folder, stack):
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    account = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "accounts.json").write_text(json.dumps({"identities": [account]}))
    (folder / "volumes").mkdir()
    options = "-ip=127.0.0.1", "-dir=volumes", "-s3", "-s3.config=accounts.json", "-master.volumeSizeLimitMB=64"
    server = subprocess.Popen([weed, "server", *options, "-volume.max=20"], cwd=folder, stderr=subprocess.DEVNULL)
    stack.callback(server.kill)
    os.environ.update(
        AWS_ACCESS_KEY_ID=key,
        AWS_SECRET_ACCESS_KEY=secret,
        AWS_ENDPOINT_URL="http://127.0.0.1:8333",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    for _ in range(120):
        try:
            fs.S3FileSystem(endpoint_override="http://127.0.0.1:8333", allow_bucket_creation=True).create_dir("bucket")
            return secret
        except OSError:
            time.sleep(0.25)
    raise TimeoutError("the server did not start")


def the_whole_job_matches_one_on_disk(folder):
    log = planted_tastes(601, 203, 12_000, tastes=7)
    local = dist_iova.train(dist_iova.prepare(log, folder / "data"), folder / "run", settings=SMALL, quiet=True)
    with patch.object(Remote, "download", autospec=True, side_effect=Remote.download) as download:
        dist_iova.train(dist_iova.prepare(log, DATA), RUN, settings=SMALL | {"train.epochs": 2}, quiet=True)
        remote = dist_iova.train(DATA, RUN, settings=SMALL, resume=True, quiet=True)
    assert [call.args[0].name for call in download.call_args_list].count("indices.npy") == 1
    assert course(remote) == course(local)
    assert dist_iova.evaluate(RUN) == dist_iova.evaluate(local)
    assert dist_iova.load(RUN).recommend([[1, 2]]) == dist_iova.load(local).recommend([[1, 2]])
    for run, out in ((RUN, "s3://bucket/out/lists.parquet"), (local, folder / "lists.parquet")):
        dist_iova.recommend(run, out, history=log)
    stored = pq.read_table(pa.BufferReader(locate("s3://bucket/out/lists.parquet").read_bytes()))
    assert stored == pq.read_table(folder / "lists.parquet")
    assert [entry.name for entry in entries(locate("s3://bucket/out"))] == ["lists.parquet"]
    assert len(entries(locate(RUN) / "checkpoints")) == 2


def logs_are_read_from_a_file_a_folder_and_a_glob(folder):
    for name in ("user=1/a.csv", "user=2/b.csv", "user=2/_SUCCESS"):
        locate(f"s3://bucket/logs/{name}").write_bytes(b"item\n7\n8\n")
    locate("s3://bucket/one.csv").write_bytes(b"user,item\n1,7\n")
    for number, (key, count) in enumerate({"one.csv": 1, "logs": 4, "logs/*/a.csv": 2, "l*/**/*.csv": 4}.items()):
        store = dist_iova.prepare(f"s3://bucket/{key}", folder / f"from-s3-{number}", continues=DATA)
        assert store.summary.interactions == count


def bad_places_are_refused():
    refusals = {
        (DATA, RUN): "already exists",
        (DATA, DATA): "already exists",
        ("s3://bucket/absent", "s3://bucket/new"): "is not a store",
    }
    for (data, out), message in refusals.items():
        with pytest.raises(dist_iova.InputError, match=message):
            dist_iova.train(data, out)
    command = sys.executable, "-m", "dist_iova", "evaluate", RUN
    done = subprocess.run(command, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, capture_output=True, text=True)
    assert (done.returncode, "Check the credentials" in done.stderr) == (2, True), done.stderr


def a_live_lease_refuses_and_a_dead_one_does_not():
    with lock_run(locate(RUN), resume=True), pytest.raises(dist_iova.InputError, match="another process"):
        dist_iova.train(DATA, RUN, resume=True)
    (locate(RUN) / locks.LOCK_FILE).write_bytes(b"of a process that was killed")
    assert dist_iova.train(DATA, RUN, resume=True, quiet=True).finished


def two_workers_go_on_with_it(secret):
    torchrun = "torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "-m", "dist_iova"
    words = "train", DATA, "--out", RUN, "--resume", *as_words(SMALL | {"train.epochs": 5})
    done = subprocess.run([*torchrun, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = RunFolder.open(RUN)
    assert ([record["workers/count"] for record in run.metrics()], len(run.weights.parts)) == ([1, 1, 1, 2, 2], 2)
    assert dist_iova.evaluate(RUN)["users"] == 601
    assert secret not in done.stdout + done.stderr + run.manifest.read_bytes().decode()


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    with ExitStack() as stack, patch.object(locks, "RENEWAL_SECONDS", 0.2):
        secret = serve(sys.argv[1], folder, stack)
        the_whole_job_matches_one_on_disk(folder)
        logs_are_read_from_a_file_a_folder_and_a_glob(folder)
        bad_places_are_refused()
        a_live_lease_refuses_and_a_dead_one_does_not()
        two_workers_go_on_with_it(secret)
    print("passed")

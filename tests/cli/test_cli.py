import gzip
import json
import shutil
from importlib.metadata import version

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import dist_iova
from dist_iova.ops.select import require_agreement
from dist_iova.preparing.synthetic import planted_tastes
from helpers import SMALL, as_words, isolated

LOG = "user,item,rating\n" + "".join(f"u{n % 300},i{n * n % 997},{n % 5 + 1}\n" for n in range(30_000))


def test_the_main_job(call, tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    code, out, _ = call("prepare", "log.csv", "--min-rating", 3, "--out", "data", "--json")
    assert (code, json.loads(out)["users"], json.loads(out)["dropped"]["below_min_rating"]) == (0, 180, 12_000)
    code, out, progress = call("train", "data", "--model", "mult-vae", "--out", "run", *as_words(SMALL))
    assert (code, "has seen all" in out, progress.count("users/s")) == (0, True, 4)
    assert "numba kernels, fp32, exact head" in progress
    metrics = json.loads(call("evaluate", "run", "--json")[1])
    names = "precision", "recall", "capped_recall", "ndcg", "coverage"
    assert set(metrics) == {"users", "skipped_users"} | {f"{name}@{k}" for name in names for k in (10, 20, 50, 100)}
    assert f"{metrics['ndcg@10']:.4f}" in call("evaluate", "run")[1]
    assert call("recommend", "run", "-k", 4, "--out", "lists.csv")[0] == 0
    assert len(pyarrow.csv.read_csv("lists.csv")) == 180 * 4


def test_the_demo_finds_the_planted_genres(call):
    assert call("demo", "--out", "demo")[0] == 0
    rows = pyarrow.csv.read_csv("demo/lists.csv").to_pylist()
    assert sum(row["user"].endswith("-" + row["item"].partition("-")[0]) for row in rows) > 0.9 * len(rows)
    assert call("evaluate", "demo")[0] == 0


def test_settings_override_the_recipe_which_overrides_the_defaults(call, store, tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {latent: 5, optimizer: {learning_rate: 1e-2}}\ntrain:\n  epochs: 9\n")
    assert (
        call("train", store.path, "--config", "mine.yaml", "--out", "run", "train.epochs=1", "model.encoder_layers=[]")[
            0
        ]
        == 0
    )
    config = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    assert (config["train"]["epochs"], config["model"]["latent"], config["model"]["encoder_layers"]) == (1, 5, [])
    assert (config["model"]["optimizer"]["learning_rate"], config["model"]["optimizer"]["name"]) == (0.01, "adam")
    assert (config["train"]["batch_size"], config["train"]["head"]) == (32, "exact")


def test_bench_reports_phases_that_add_up_to_the_epoch(store):
    report = json.loads(isolated("dist-iova", "bench", store.path, "--epochs", 1, "--json", *as_words(SMALL)).stdout)
    assert (report["users"], report["synthetic"], report["model"]) == (601, False, "iova")
    assert 0 < report["data_s"] + report["autoencoder_s"] + report["discriminator_s"] <= report["epoch_s"]
    assert report["train_users_per_s"] == pytest.approx(601 / report["epoch_s"])


def test_doctor_reports_the_machine_and_the_memory_of_a_job(call, store, tmp_path):
    code, out, _ = call("doctor", store.path, "--out", "run", "train.device=cpu", "--json")
    report = json.loads(out)
    assert (code, report["problems"], report["layout"], report["versions"]["torch"]) == (
        0,
        [],
        "users",
        version("torch"),
    )
    worker = report["workers"]["0"]
    assert [worker[key] for key in ("kernels", "sees_data", "writes_out")] == ["numba", True, True]
    assert not list(tmp_path.iterdir())
    code, out, message = call("doctor", store.path, "model.latent=10000000000")
    assert (code, "users_layout_needs" in out, "Training needs about" in message) == (1, True, True)


def test_doctor_finds_a_kernel_that_is_wrong(call, monkeypatch):
    monkeypatch.setattr("dist_iova.ops.cpu.pair_scores", lambda hidden, weights, row, item: row.float())
    require_agreement.cache_clear()  # an earlier test may have checked the right kernels
    code, _, message = call("doctor", "train.device=cpu")
    assert (code, "pair scores" in message) == (1, True)


REFUSALS = {
    "prepare log.csv --user shopper --out new": "no user column 'shopper'",
    "prepare log.csv --item 7 --out new": "no item column '7'",
    "prepare log.csv --user 1 --out new": "column of its own",
    "prepare bare.csv --out new": "does not say which column is the user",
    "prepare twice.csv --out new": "2 columns that could be the item",
    "prepare absent.csv --out new": "absent.csv is not a file",
    "prepare empty.csv --out new": "empty.csv is empty",
    "prepare header.csv --out new": "header.csv has no events",
    "prepare cut.csv --out new": "cut.csv cannot be read",
    "prepare cut-short.csv --out new": "cut-short.csv cannot be read",
    "prepare cut.csv.gz --out new": "cut.csv.gz cannot be read",
    "prepare cut.parquet --out new": "cut.parquet cannot be read",
    "prepare latin.csv --out new": "--encoding",
    "prepare spaces.csv --out new": "differ only by spaces",
    "prepare words.csv --min-rating 3 --out new": '"good", which is not a number',
    "prepare log.csv --min-rating 6 --out new": "30,000 are below --min-rating 6",
    "prepare log.csv --min-user 9999 --out new": "--min-user 9999",
    "prepare log.csv --split sideways --out new": "'sideways'",
    "prepare log.csv --test log.csv --out new": "--test leaves no event",
    "prepare log.csv --out run": "run already exists",
    "prepare log.csv --out log.csv/new": "Cannot write",
    "train data --out new train.epoch=3": "Did you mean train.epochs?",
    "train data --out new train.epochs=0": "train.epochs is '0'",
    "train data --out new model.dropout=nan": "model.dropout is 'nan'",
    "train data --out new --model mult-vae model.discriminator_steps=2": "Unknown setting model.discriminator_steps",
    "train data --out new epochs": "KEY=VALUE",
    "train data --out new --model easy": "Unknown model 'easy'",
    "train data --out new --model json:JSONDecoder": "is not a subclass",
    "train data --out new --model mf": "needs ratings",
    "train data --out new train.metric=rmse": "predicts no ratings",
    "train data --out new --model bpr train.head=sampled": "has no head to sample",
    "train data --out new --model evcf parallel.layout=items": "evcf holds the whole catalogue",
    "prepare log.csv --out new --split held-out-users --held-out-users 150": "leaves none to train on",
    "prepare log.csv --out new --split held-out-users --test log.csv": "Give one of them",
    "prepare log.csv --out new --held-out-users 5": "Add --split held-out-users",
    "train data --out new --config absent.yaml": "absent.yaml is not a file",
    "train data --out new --config broken.yaml": "broken.yaml is not readable YAML",
    "train data --out new --workers 99 train.device=cuda": "need 99 GPU",
    "train data --out new --workers 0": "--workers is 0",
    "train data --out new --workers 4:2": "--workers is 4:2",
    "train data --out new model.latent=10000000000000": "It would fit with a model of",
    "train data --out new --workers 2 model.latent=10000000000": "on each of 2 worker(s)",
    "train data --out new train.kernels=plain parallel.layout=items": "plain kernels hold the whole",
    "train data --out gs://bucket/run": "Give a path, or s3://",
    "train data --out s3://name:secret@bucket/run": "An address holds a login",
    "train data --out run": "run already exists",
    "train data --out data --resume": "data already exists",
    "train data --out log.csv --resume": "log.csv already exists",
    "train data --out run --resume model.latent=13": "model.latent is 13, but",
    "train data --out run --resume train.seed=1": "train.seed is 1, but",
    "train data --out run --resume train.precision=bf16": "train.precision is 'bf16', but",
    "train data --out run --resume --model mult-vae": "model.name is 'mult-vae', but",
    "train data --out run --resume train.epochs=2": "It has done 3",
    "train data --out run --resume train.patience=1": "not lowered",
    "train other-split --out run --resume": "is not the data that",
    "train data --out no-checkpoints --resume": "has lost its checkpoints",
    "evaluate run --layout sideways": "--layout is 'sideways'",
    "train log.csv --out new": "log.csv is not a store",
    "train damaged --out new": "indices.npy is missing or damaged",
    "train fieldless --out new": "store.json is missing or damaged (summary: Field required)",
    "evaluate fieldless": "run.json is missing or damaged (it has no format version)",
    "rollback fieldless": "current.json is missing or damaged (its content: Invalid JSON",
    "train future --out new": "format version 99",
    "evaluate data": "data is not a run",
    "evaluate broken-run": "part-00000.safetensors is missing or damaged",
    "recommend run --out log.csv": "log.csv already exists",
    "recommend run --out new.xlsx": "'.xlsx'",
    "recommend run --out new.csv -k 0": "k is 0",
    "recommend run --out new.csv --history log.csv": "None of the items given",
    "bench huge": "neither a store nor a shape",
}


@pytest.fixture(scope="module")
def bad_inputs(store, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    files = {
        "log.csv": LOG.encode(),
        "bare.csv": b"1,2\n3,4\n",
        "twice.csv": b"user,item_id,movie\n1,2,3\n",
        "empty.csv": b"",
        "header.csv": b"user,item\n",
        "cut.csv": LOG.encode()[:-5],
        "cut-short.csv": b"user,item,rating\n1,2,3\n4,5",
        "cut.csv.gz": gzip.compress(LOG.encode())[:-2000],
        "latin.csv": "user,item\nzoë,café\n".encode("latin-1"),
        "spaces.csv": b"user,item\nann,1\nann ,2\n",
        "words.csv": b"user,item,rating\n1,2,good\n",
        "broken.yaml": b"train: [",
        "fieldless/store.json": b'{"version": 2}',
        "fieldless/run.json": b"[2]",
        "fieldless/current.json": b"{",
    }
    (folder / "fieldless").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pq.write_table(pyarrow.csv.read_csv(folder / "log.csv"), folder / "cut.parquet")
    for name, source in {"data": store, "damaged": store, "future": store, "run": run, "broken-run": run}.items():
        shutil.copytree(source.path, folder / name)
    for name in (
        "cut.parquet",
        "damaged/indices.npy",
        next(folder.glob(f"broken-run/weights/*{run.best_epoch}/part-*")),
    ):
        (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    shutil.copytree(run.path, folder / "no-checkpoints", ignore=shutil.ignore_patterns("checkpoints"))
    dist_iova.prepare(planted_tastes(601, 203, 12_000, tastes=7), folder / "other-split", seed=1)
    (folder / "future" / "store.json").write_text('{"version": 99}')
    return folder


@pytest.mark.parametrize("command", REFUSALS)
def test_bad_input_exits_2_with_one_message_and_changes_nothing(call, bad_inputs, command, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in bad_inputs.rglob("*")}

    monkeypatch.chdir(bad_inputs)
    before = contents()
    code, out, message = call(*command.split())
    assert (code, out, message.count("\n")) == (2, "", 1)
    assert REFUSALS[command] in message
    assert "secret" not in message
    assert contents() == before

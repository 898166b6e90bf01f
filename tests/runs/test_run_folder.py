import shutil
from dataclasses import replace

import pytest

import dist_iova
from dist_iova import InputError
from dist_iova.ops.plain import PlainOps
from dist_iova.preparing.synthetic import timed_log
from dist_iova.runs.folder import RunFolder
from helpers import ALONE

READERS = {
    "items.parquet": lambda run: run.item_ids,
    "users.parquet": lambda run: run.user_ids,
    "counts.npy": lambda run: run.item_counts,
    "metrics.jsonl": lambda run: run.chosen_settings(),
    "moved.npy": lambda run: run.origin,
    "departed.npy": lambda run: run.departed_events(),
}


@pytest.fixture(scope="module")
def warm(store, run, tmp_path_factory):
    settings = {"train.epochs": 2, "train.kernels": "plain"}
    out = tmp_path_factory.mktemp("warm")
    return dist_iova.train(store, out, settings=settings, warm_start=run, refit=True, quiet=True)


@pytest.fixture
def copy(warm, tmp_path):
    return shutil.copytree(warm, tmp_path / "run")


@pytest.mark.parametrize("name", READERS)
def test_a_changed_or_missing_file_is_refused_by_name(name, copy, store):
    dist_iova.train(store, copy, resume=True, quiet=True)  # which writes the manifest again
    content = bytearray((copy / name).read_bytes())
    content[len(content) // 2] ^= 1
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} .*checksum"):
        READERS[name](RunFolder.open(copy))
    (copy / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        READERS[name](RunFolder.open(copy))


@pytest.mark.parametrize(
    ("old", "new"), [('"beta": 0.35', '"beta": 0.25'), ('"sha256"', '"sha257"'), ("checksums", "x")]
)
def test_a_changed_manifest_is_refused(old, new, copy):
    (copy / "run.json").write_text((copy / "run.json").read_text().replace(old, new))
    with pytest.raises(InputError, match=r"run\.json is missing or damaged"):
        RunFolder.open(copy)


def test_other_weights_are_never_taken_for_the_best(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    *_, older, best = sorted((copy / "weights").iterdir())
    shutil.rmtree(best)
    with pytest.raises(InputError, match="missing or damaged"):
        RunFolder.open(copy)
    shutil.copytree(older, best)
    with pytest.raises(InputError, match="checksum"):
        RunFolder.open(copy)


def test_a_run_whose_refit_has_not_begun_is_not_finished(copy):
    RunFolder.open(copy).require_finished()
    shutil.rmtree(copy / "refit")
    with pytest.raises(InputError, match=r"The refit of .* did not finish"):
        RunFolder.open(copy).require_finished()


def test_a_run_on_the_plain_kernels_is_loaded_with_them(run, warm):
    assert [isinstance(each.load_model(ALONE).ops, PlainOps) for each in (run, warm.served)] == [False, True]


def test_a_new_run_that_fails_with_nothing_saved_leaves_nothing(tmp_path):
    store = dist_iova.prepare(timed_log(100, 60, 3000), tmp_path / "data", split="next-period")
    settings = {"model.name": "iova", "model.latent": 8, "model.optimizer.learning_rate": 1e30, "train.batch_size": 8}
    with pytest.raises(dist_iova.DistIovaError, match="diverged"):
        dist_iova.train(store, tmp_path / "run", settings=settings, quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_refit_that_is_given_up_is_not_awaited(copy, store):
    refit = RunFolder.open(copy / "refit")
    replace(refit, finished=False)._write_manifest()
    run = dist_iova.train(store, copy, resume=True, refit=False, quiet=True)
    assert run.require_finished().served is run

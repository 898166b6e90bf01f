"""The nightly job."""

import json
import shutil
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from storage.fake_s3 import s3  # noqa: F401
from typer.testing import CliRunner

from dist_iova import DistIovaError, InputError, load, nightly, rollback
from dist_iova.cli import app
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.publishing.gate import Gate, GateError
from dist_iova.publishing.root import Night, Root
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.service import RecommendRequest, Service
from dist_iova.storage.files import entries, locate
from helpers import ROOT, isolated

QUICK = {"model.latent": 8, "train.epochs": 2, "train.batch_size": 50, "train.device": "cpu"}
POPULAR = {"model": "pop", "quiet": True, "refit": False}


def day(number):
    """Each day retires the lowest user and item, which shifts every index, and brings new ones and more events."""
    entries = planted_tastes(220, 150, 6000, tastes=5).tocoo()
    born = np.random.default_rng(0).integers(-20, 4, entries.nnz)
    live = (born <= number) & (entries.row >= number) & (entries.col >= number)
    live &= (entries.row < 200 + 5 * number) & (entries.col < 135 + 5 * number)
    return pa.table({"user": entries.row[live], "item": entries.col[live], "rating": 1 + entries.col[live] % 5})


@pytest.fixture
def night(tmp_path):
    """Runs the shipped job file on a log, with changes."""
    job = yaml.safe_load((ROOT / "launch/nightly.yaml").read_text())
    job |= {"log": str(tmp_path / "log.parquet"), "root": str(tmp_path / "root"), "prepare": {}, "gate": {"score": 0.3}}
    job["train"] |= {"settings": QUICK, "quiet": True}

    def run(table, *, fresh=False, **changes):
        pq.write_table(table, job["log"])
        return nightly(job | changes, fresh=fresh)

    return run


def current(root):
    return Night.model_validate_json((root / "current.json").read_bytes())


def kept(root):
    return [folder.name for folder in entries(root / "nights")]


def start_of(night):
    start = RunFolder.open(night.run).data.warm_start
    return start and start.path


def test_bad_nights_publish_nothing_and_the_next_continues_the_last_good_one(night, tmp_path):
    first, root = night(day(0)), tmp_path / "root"
    lists = pq.read_table(first.lists)
    assert set(lists["user"].to_pylist()) == set(day(0)["user"].to_pylist())

    noise = day(1).set_column(1, "item", pa.array(np.random.default_rng(0).integers(140, size=len(day(1)))))
    for bad, cause in ((noise, "validation ndcg@10"), (day(1)[:999], "number of events"), (day(0), "log is stale")):
        with pytest.raises(GateError, match=f"The gate failed: the {cause}"):
            night(bad)
    with pytest.raises(InputError):
        night(day(1).select(["user"]))
    assert (current(root), pq.read_table(first.lists)) == (first, lists)

    third = night(day(2), keep=1)
    start = RunFolder.open(third.run).data.warm_start
    assert (start.path, start.moved_events, current(root)) == (first.run, 0, third)
    assert set(pq.read_table(third.lists)["user"].to_pylist()) == set(day(2)["user"].to_pylist())
    assert kept(root) == [first.night, third.night]
    assert [entry.name for entry in entries(root)] == ["current.json", "nights"]


def test_last_nights_lists_are_scored_on_the_new_events(night):
    def by_user(table):
        grouped = table.group_by("user").aggregate([("item", "list")]).to_pydict()
        return dict(zip(grouped["user"], map(set, grouped["item_list"]), strict=True))

    first, second = night(day(0), train=POPULAR), night(day(2), train=POPULAR)
    before, listed = by_user(day(0)), by_user(pq.read_table(first.lists, filters=[("rank", "<=", 10)]))
    new = {user: items - before.get(user, set()) for user, items in by_user(day(2)).items()}
    recalls = [len(items & listed[user]) / len(items) for user, items in new.items() if items and user in listed]
    assert (first.previous_lists, second.new_events) == (None, sum(map(len, new.values())))
    expected = {"users": len(recalls), "hit_rate": np.mean(np.array(recalls) > 0), "recall": np.mean(recalls)}
    assert second.previous_lists.model_dump() == pytest.approx(expected)
    assert 0 < expected["recall"] < expected["hit_rate"] < 1


def record(number, score, recent, metric="ndcg@10", split="per-user"):
    files = {"lists": "", "run": "", "data": ""}
    return Night(night=str(number), events=1, metric=metric, score=score, split=split, recent=recent, **files)


@pytest.mark.parametrize(("metric", "step"), [("ndcg@10", 0.94), ("rmse", 1.06)])
def test_a_slow_slide_fails_although_each_night_is_near_the_last(metric, step):
    gate, last, passed = Gate(), None, 0
    for number in range(11):
        tonight = record(number, 0.257 * step**number, gate.recent(last), metric)
        try:
            gate.check_score(tonight, tonight.recent)
            last, passed = tonight, passed + 1
        except GateError:
            pass
    assert passed == 2
    gate.check_score(record(11, tonight.score, [], metric, "temporal"), gate.recent(last))
    accepted = record(11, tonight.score, Gate(nights=0).recent(last), metric)
    assert [night.night for night in gate.recent(accepted)] == ["11"]


def test_a_periods_score_may_move_with_the_season_but_not_halve():
    best = [record(0, 0.257, [], split="next-period")]
    Gate().check_score(record(1, 0.2, [], split="next-period"), best)
    with pytest.raises(GateError, match="30% worse"):
        Gate().check_score(record(1, 0.175, [], split="next-period"), best)


def test_a_log_that_shrinks_slowly_fails_until_it_is_accepted(night):
    log = day(3).take(np.random.default_rng(0).permutation(len(day(3))))

    def with_share(share, **gate):
        return night(log[: int(len(log) * share)], train=POPULAR, keep=1, gate={"new_events": 0, "score": 0.9} | gate)

    first = with_share(1)
    with_share(0.96), with_share(0.92)
    with pytest.raises(GateError, match=f"number of events .* of night {first.night}"):
        with_share(0.88)
    with_share(0.88, nights=0)
    assert len(with_share(0.85).recent) == 1


def test_failed_and_rolled_back_nights_do_not_count_toward_keep(night, tmp_path):
    root, good = tmp_path / "root", [night(day(number), train=POPULAR, keep=3) for number in (-1, 0, 1, 2)]
    for _ in range(2):
        with pytest.raises(GateError):
            night(day(2), train=POPULAR, keep=3)
    assert kept(root)[:-1] == [night.night for night in good[1:]]  # the last failure stays to be looked at

    assert rollback(root) == current(root) == good[2]
    last = night(day(3), train=POPULAR, keep=3)
    assert kept(root) == [good[1].night, good[2].night, last.night]
    assert [rollback(root), rollback(root)] == [good[2], good[1]]
    with pytest.raises(InputError, match="no earlier night"):
        rollback(root)
    with pytest.raises(InputError, match=r"has no current\.json"):
        rollback(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_it_starts_afresh_when_it_should(night, monkeypatch):
    job = {"gate": {"score": 0.9, "new_events": 0}, "fresh_every": 3}
    job["train"] = {"model": "mult-vae", "settings": QUICK | {"train.epochs": 1}, "quiet": True, "refit": False}
    assert [bool(start_of(night(day(0), **job))) for _ in range(4)] == [False, True, True, False]
    assert not start_of(night(day(0), fresh=True, **job | {"gate": {"score": 0.9}}))
    job["train"]["settings"]["model.latent"] = 6
    last = night(day(0), **job)
    assert not start_of(last)
    for damaged in ("run/weights/*/*.safetensors", "data/indices.npy"):
        next(locate(last.run).parent.glob(damaged)).write_bytes(b"damaged")
        last = night(day(0), **job)
        assert not start_of(last)

    def worse_if_warm(root, name, store, run, describe=Root.describe):
        return describe(root, name, store, run).model_copy(update={"score": 0} if run.data.warm_start else {})

    monkeypatch.setattr(Root, "describe", worse_if_warm)
    assert not start_of(night(day(0), **job))


def test_a_second_job_on_one_root_and_a_ray_jobs_relative_root_are_refused(night, tmp_path, monkeypatch):
    with Root.locked(tmp_path / "root"), pytest.raises(InputError, match="another process"):
        night(day(0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match="relative path"):
        night(day(0), root="root")


def test_a_refused_publication_on_s3_fails_and_changes_nothing(night, s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = {"root": str(s3.root), "train": POPULAR}
    first = night(day(0), **job)
    s3.fail = lambda kind, key: (503, "SlowDown") if (kind, key) == ("put", "root/current.json") else None
    with pytest.raises(DistIovaError, match=r"Cannot write s3://bucket/root/current\.json"):
        night(day(1), **job)
    assert current(s3.root) == first
    s3.fail = lambda kind, key: None
    third = night(day(2), **job)
    assert (kept(s3.root), rollback(s3.root)) == ([first.night, third.night], first)


@pytest.mark.parametrize("moved", [False, True])
def test_the_root_of_release_0_2_is_continued_and_rolled_back_to(tmp_path, moved):
    stored, root = ROOT / "tests/stored/0.2", tmp_path / "nightly"
    shutil.copytree(stored / "nightly", root)
    old = json.loads((root / "current.json").read_text())
    folder = root / "nights" / old["night"]
    run = folder / "run/run.json"
    run.write_text(run.read_text().replace(old["data"], str(tmp_path / "gone" if moved else folder / "data")))
    (tmp_path / "log.csv").write_text((stored / "tuesday.csv").read_text() + "user-8,item-new,4,1700900000\n")
    job = yaml.safe_load((stored / "nightly.yaml").read_text()) | {"log": str(tmp_path / "log.csv"), "root": str(root)}

    new = nightly(job | {"prepare": {"split": "per-user"}})
    assert (new.previous, new.new_events, new.recent[0].score) == (old["night"], 1, old["score"])
    assert start_of(new) == (None if moved else str(folder / "run"))
    back = rollback(root)
    assert (back.night, back.events, back.score) == (old["night"], old["events"], old["score"])
    assert back.lists == str(folder / "lists.parquet")
    assert nightly(job).previous == old["night"]
    assert load(current(root).run).recommend([["item-5"]])


def timed(days, start=0):
    """Return the events of those days, out of sixty."""
    entries = planted_tastes(200, 150, 9000, tastes=5).tocoo()
    dates = np.random.default_rng(0).integers(60, size=entries.nnz)
    table = pa.table({"user": entries.row, "item": entries.col, "time": 1_700_000_000 + 86_400 * dates})
    return table.filter(pa.array((start <= dates) & (dates < days)))


def test_a_log_with_times_goes_on_from_night_to_night_and_repeats_are_not_stale(night):
    job = {"gate": {"score": 0.6}}
    first, second = night(timed(50), **job), night(timed(51), **job)
    assert (first.split, start_of(second), second.new_events) == ("next-period", first.run, len(timed(51, start=50)))
    assert second.previous_lists.hit_rate > 0.2  # by chance it would be 0.1
    with pytest.raises(GateError, match="stale"):
        night(timed(51, start=1), **job)  # the source has stopped, and the window has moved on
    repeats = timed(51)[:5].set_column(2, "time", pa.array([1_700_000_000 + 86_400 * 51] * 5))
    assert night(pa.concat_tables([timed(51), repeats]), **job).new_events == 5


def test_a_corruption_of_only_the_newest_period_fails(night):
    job = {"train": POPULAR | {"model": "item-knn"}, "prepare": {"window": "5d"}, "gate": {}}
    night(timed(50), **job)
    newest = timed(55, start=50)
    noise = newest.set_column(1, "item", pa.array(np.random.default_rng(0).permutation(newest["item"])))
    with pytest.raises(GateError, match="the test ndcg@10"):
        night(pa.concat_tables([timed(50), noise]), **job)


def test_the_default_model_is_not_published_if_it_is_clearly_below_what_is_popular_now(night, monkeypatch):
    def behind(margin):
        scores = {"ndcg@10": 0.1, "recent-pop/ndcg@10": 0.2, "recent-pop/lead": -0.1, "recent-pop/margin": margin}
        monkeypatch.setattr("dist_iova.api.evaluate", lambda *_, **__: scores)

    job = {"train": {"settings": {"train.epochs": 1, "model.neighbours": 8}, "quiet": True, "refit": False}, "gate": {}}
    behind(0.05)
    with pytest.raises(GateError, match=r"0\.1000, clearly below the 0\.2000"):
        night(timed(50), **job)
    behind(0.15)
    assert night(timed(50), **job).score == 0.1


def test_a_server_of_the_root_keeps_to_the_jobs_filters(night, tmp_path):
    night(day(0), train=POPULAR, recommend={"allow": [1, 2, 3], "deny": [2]})
    answer = Service(tmp_path / "root", load).recommend(RecommendRequest(history=[9])).result(30)
    assert {row["item"] for row in answer["items"]} == {1, 3}


def test_a_wrong_keyword_is_refused_before_any_work(night, tmp_path):
    with pytest.raises(InputError, match="sets continues itself"):
        night(day(0), prepare={"continues": "data"})
    with pytest.raises(InputError, match="must be a mapping"):
        night(day(0), train={"settings": ["train.epochs=1"]})
    with pytest.raises(InputError, match=r"the key denied is not one of .*deny"):
        night(day(0), recommend={"denied": [1]})
    assert not (tmp_path / "root").exists()


def test_the_launch_script_the_commands_and_the_chart(night, tmp_path):
    first, train = night(day(0), train=POPULAR), POPULAR | {"settings": {"tracking.wandb": "offline"}}
    pq.write_table(day(1), tmp_path / "log.parquet")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"log": "log.parquet", "root": "root", "train": train}))
    script = sys.executable, ROOT / "launch/nightly.py", "job.yaml", "--fresh"
    second = Night.model_validate_json(isolated(*script, cwd=tmp_path, env={"HOME": str(tmp_path)}).stdout)
    assert (second.previous, second.warm_starts) == (first.night, 0)
    (segment,) = tmp_path.glob("root/wandb/offline-run-*/*.wandb")
    summary = json.loads(isolated("wandb", "leet", "inspect", "--summary", "--json", segment).stdout)["summary"]
    assert summary["nightly/previous_lists/hit_rate"] == second.previous_lists.hit_rate
    absent = CliRunner().invoke(app, ["nightly", str(tmp_path / "absent.yaml")])
    assert isinstance(absent.exception, InputError)
    assert Night.model_validate_json(CliRunner().invoke(app, ["rollback", str(tmp_path / "root")]).stdout) == first

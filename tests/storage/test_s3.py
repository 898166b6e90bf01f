# ruff: noqa: F811
"""Every kind of request fails in every kind of way."""

import itertools
import os
import socket
import tempfile

import pytest
from storage.fake_s3 import DROP, s3  # noqa: F401

import dist_iova
from dist_iova import DistIovaError, InputError
from dist_iova.storage import s3 as connection
from dist_iova.storage.files import entries, fetched, locate, remove, staged, staged_folder
from dist_iova.storage.output import reserve_output
from helpers import SMALL, course

LARGE = os.urandom(1024) * 9 * 1024  # two parts
REFUSALS = (403, "AccessDenied"), (413, "EntityTooLarge"), (400, "ExpiredToken")
OUTAGES = (503, "SlowDown"), (500, "InternalError"), DROP


def upload(path, content):
    with staged(path) as draft:
        draft.write_bytes(content)


def failing(kind, failure, times=None):
    left = itertools.repeat(failure) if times is None else itertools.repeat(failure, times)
    return lambda asked, key: next(left, None) if asked == kind else None


@pytest.mark.parametrize("kind", ["put", "create", "part", "complete"])
def test_an_upload_is_done_only_if_the_server_has_it(s3, kind):
    path, content = s3.root / "file", b"new" if kind == "put" else LARGE
    for failure in REFUSALS + OUTAGES + ((200, "InternalError"),) * (kind == "complete"):
        s3.objects["root/file"], s3.fail = b"old", failing(kind, failure)
        with pytest.raises(DistIovaError, match="Cannot write s3://bucket/root/file") as caught:
            upload(path, content)
        assert isinstance(caught.value, InputError) == (failure in REFUSALS)
        assert (s3.objects, s3.parts) == ({"root/file": b"old"}, {})
        if failure not in REFUSALS:
            s3.fail = failing(kind, failure, times=2)
            upload(path, content)
            assert s3.objects["root/file"] == content


@pytest.mark.parametrize("kind", ["head", "get", "list", "delete", "put"])
def test_an_outage_is_waited_out_from_the_first_request_and_a_refusal_is_not(s3, kind):
    file = s3.root / "file"
    call, answer = {
        "head": (file.is_file, True),
        "get": (file.read_bytes, b"x"),
        "list": (lambda: entries(s3.root), [file]),
        "delete": (file.remove, None),
        "put": (lambda: file.write_bytes(b"x"), None),
    }[kind]
    for failure in OUTAGES:
        s3.objects["root/file"], s3.fail = b"x", failing(kind, failure, times=4)
        assert call() == answer
    for failure in REFUSALS:
        s3.objects["root/file"], s3.fail = b"x", failing(kind, failure, times=1)
        with pytest.raises(InputError, match="Check the credentials"):
            call()


def test_a_missing_bucket_a_wrong_option_and_a_silent_server_are_not_waited_for(s3, monkeypatch):
    waits = []
    monkeypatch.setattr(connection.time, "sleep", waits.append)
    with pytest.raises(InputError, match="NoSuchBucket"):
        locate("s3://absent/file").exists()
    with pytest.raises(InputError, match="the option 'endpoint'"):
        locate("s3://bucket/file?endpoint=x").exists()
    assert not waits
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Could not connect"):
            locate(f"s3://bucket/file?scheme=http&endpoint_override=127.0.0.1:{silent.getsockname()[1]}").exists()
    assert len(waits) == 2


def test_a_download_is_made_of_large_ranges_and_survives_a_broken_one(s3):
    s3.objects["root/file"], s3.fail = LARGE, failing("get", DROP, times=1)
    with fetched(s3.root / "file") as copy:
        assert copy.read_bytes() == LARGE
    assert 3 <= s3.requests.count(("get", "root/file")) <= 4


def test_folder_markers_are_not_files_and_neighbours_are_not_listed(s3):
    s3.objects |= {"root/out/": b"", "root/out/empty/": b"", "root/outer/file": b""}
    with reserve_output(s3.root / "out", folder=True) as path, staged_folder(path) as draft:
        (draft / "a").touch()
    assert all(prefix.startswith(("root/out/", "root/.out")) for kind, prefix in s3.requests if kind == "list")
    remove(path)
    assert list(s3.objects) == ["root/outer/file"]


def test_a_folder_cut_off_at_any_request_is_whole_or_can_be_made_again(s3, monkeypatch):
    monkeypatch.setattr("dist_iova.storage.locks.RENEWAL_SECONDS", 0.002)

    def make():
        with reserve_output(s3.root / "out", folder=True) as path, staged_folder(path) as draft:
            (draft / "a.npy").touch(), (draft / "b.json").touch()

    for writes in itertools.count():
        s3.objects.clear(), s3.requests.clear()

        def refuse_the_rest(kind, key, writes=writes):
            done = sum(kind in ("put", "delete") and ".lock" not in key for kind, key in s3.requests)
            return REFUSALS[0] if done > writes else None

        s3.fail = refuse_the_rest
        try:
            make()
            break
        except InputError:
            assert "root/out/b.json" not in s3.objects
        s3.fail = lambda kind, key: None
        make()
        assert sorted(s3.objects) == ["root/out/a.npy", "root/out/b.json"]
    assert (writes, "root/out/b.json" in s3.objects) == (3, True)


def test_a_run_whose_uploads_are_refused_fails_and_keeps_its_checkpoints(s3, store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def train(out, epochs):
        return dist_iova.train(store, out, settings=SMALL | {"train.epochs": epochs}, resume=True, quiet=True)

    def checkpoints():
        return {key: content for key, content in s3.objects.items() if "/checkpoints/" in key}

    run = train(s3.root / "run", 2)
    before = checkpoints()
    for ending, failure in ((".safetensors", REFUSALS[0]), (".safetensors", OUTAGES[0]), ("snapshot.json", DROP)):
        s3.fail = lambda kind, key, case=(ending, failure): case[1] if kind == "put" and key.endswith(case[0]) else None
        with pytest.raises(DistIovaError, match="Cannot save"):
            train(run.path, 4)
        assert checkpoints() == before
    s3.fail = lambda kind, key: REFUSALS[1] if (kind, key) == ("put", "root/lists.csv") else None
    assert course(train(run.path, 4)) == course(train(tmp_path / "run", 4))
    with pytest.raises(InputError, match="EntityTooLarge"):
        dist_iova.recommend(run.path, s3.root / "lists.csv")
    assert entries(s3.root) == [run.path]


def test_a_lease_whose_write_is_held_up_does_not_take_a_live_ones_place(s3):
    def overtaken(kind, key):
        if kind == "put":
            s3.objects.setdefault(key, b"of a process that came meanwhile")

    s3.fail = overtaken
    with pytest.raises(InputError, match="another process"), reserve_output(s3.root / "out", folder=False):
        pass
    s3.objects.clear()
    s3.fail = failing("put", (501, "NotImplemented"), times=1)
    with reserve_output(s3.root / "out", folder=False):
        assert list(s3.objects) == ["root/.out.lock"]

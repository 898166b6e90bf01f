import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest
from storage.fake_s3 import s3  # noqa: F401

import dist_iova
from dist_iova import InputError
from dist_iova.runs.lock import lock_run
from dist_iova.storage import locks
from dist_iova.storage.files import entries, scratch_beside, staged, staged_folder
from dist_iova.storage.output import reserve_output
from dist_iova.tools.doctor import doctor


@pytest.fixture(params=["disk", "disk without flock", "s3"])
def place(request, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
    if request.param == "disk without flock":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    return request.getfixturevalue("s3").root if request.param == "s3" else tmp_path


def names(folder):
    return [entry.name for entry in entries(folder)]


def write(path, folder):
    with staged_folder(path) if folder else staged(path, overwrite=False) as draft:
        for file in (draft / "a.npy", draft / "z.npy", draft / "b.json") if folder else (draft,):
            file.write_bytes(b"ours")


@pytest.mark.parametrize("folder", [False, True])
def test_a_second_command_is_refused_and_no_litter_is_left(place, folder):
    with reserve_output(place / "out", folder=folder) as path:
        with pytest.raises(InputError, match="another process"), reserve_output(path, folder=folder):
            pass
        write(path, folder)
    assert (names(place), names(path)) == (["out"], ["a.npy", "b.json", "z.npy"] if folder else [])
    with pytest.raises(InputError, match="already exists"), reserve_output(path, folder=folder):
        pass


def test_train_and_other_commands_exclude_each_other(place):
    holders = [lambda: reserve_output(place / "out", folder=True), lambda: lock_run(place / "out", resume=True)]
    for first, second in (holders, holders[::-1]):
        with first(), pytest.raises(InputError, match="another process"), second():
            pass
        assert names(place) == []


def test_a_failed_command_leaves_nothing(place):
    with pytest.raises(KeyError), reserve_output(place / "a" / "b" / "out", folder=True) as path, staged_folder(path):
        raise KeyError
    assert names(place) == []


@pytest.mark.parametrize("folder", [False, True])
def test_what_appears_meanwhile_is_not_replaced(place, folder):
    theirs = place / "out" / "a.npy" if folder else place / "out"
    with reserve_output(place / "out", folder=folder) as path:
        with staged(theirs) as draft:
            draft.write_bytes(b"theirs")
        with pytest.raises(InputError, match="already exists"):
            write(path, folder)
    assert theirs.read_bytes() == b"theirs"


def test_overwrite_replaces_a_file_but_never_a_folder(tmp_path):
    (tmp_path / "out").write_text("old")
    with reserve_output(tmp_path / "out", folder=False, overwrite=True) as path, staged(path) as draft:
        draft.write_text("new")
    assert path.read_text() == "new"
    with pytest.raises(InputError, match="already exists"), reserve_output(tmp_path, folder=False, overwrite=True):
        pass


def test_a_dead_holders_lease_runs_out(place):
    (place / ".out.lock").write_bytes(b"of a process that was killed")
    with reserve_output(place / "out", folder=False) as path:
        write(path, folder=False)
    assert names(place) == ["out"]


KILLED = """
import os, sys
from dist_iova.storage import atomic, output
def move(draft, path, move=atomic._move):
    os.kill(os.getpid(), 9) if path.name in ("out", "b.json") else move(draft, path)
atomic._move = move
with output.reserve_output(sys.argv[1], folder=True) as path, atomic.staged_folder(path) as draft:
    (draft / "stale.npy").touch(), (draft / "b.json").touch()
"""


@pytest.mark.parametrize("existing", [False, True])
def test_what_a_killed_command_left_is_swept(tmp_path, existing):
    if existing:
        (tmp_path / "out").mkdir()
    (tmp_path / ".other.0123abcd.partial").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out"]).returncode == -signal.SIGKILL
    assert (tmp_path / "out" / "stale.npy").exists() == existing
    with reserve_output(tmp_path / "out", folder=True) as path:
        write(path, folder=True)
    assert (names(tmp_path), names(path)) == ([".other.0123abcd.partial", "out"], ["a.npy", "b.json", "z.npy"])


def test_a_ray_job_cannot_write_to_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    for holder in (reserve_output("out", folder=False), lock_run("out", resume=False)):
        with pytest.raises(InputError, match="relative path"), holder:
            pass
    with pytest.raises(InputError, match="relative path"):
        doctor(None, "out", {}, 1)
    with reserve_output(tmp_path / "out", folder=False) as path:
        assert path == tmp_path / "out"


def test_the_ranks_of_torchrun_share_an_output_and_keep_their_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("RANK", "1")
    with reserve_output(tmp_path / "out", folder=False) as path, scratch_beside(path) as scratch:
        os.environ["RANK"] = "0"
        with reserve_output(path, folder=False):
            assert scratch.exists()
    assert names(tmp_path) == []


@pytest.mark.parametrize("command", ["prepare", "train", "tune", "recommend", "similar", "export", "report"])
def test_every_command_reserves_its_output(command, store, run, tmp_path, monkeypatch):
    source = {"prepare": "log.csv", "train": store, "tune": store}.get(command, run)
    name = {"tune": "out.yaml", "recommend": "out.csv", "similar": "out.csv"}.get(command, "out")
    with reserve_output(tmp_path / name, folder=name == "out"), pytest.raises(InputError, match="another process"):
        getattr(dist_iova, command)(source, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match="relative path"):
        getattr(dist_iova, command)(source, name)
    assert names(tmp_path) == []

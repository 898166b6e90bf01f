"""The package in the processes that others start: forked, interrupted, and with nowhere to write."""

import os
import signal
import subprocess
import sys
import time
import weakref

import pytest

from dist_iova.cluster.signals import interrupts_reraised
from helpers import isolated, loopback_only

_FORK = """
import os, signal, sys, torch, dist_iova
from concurrent.futures import ThreadPoolExecutor

loaded = dist_iova.load(sys.argv[1], device="cpu")
items = loaded.run.item_ids.to_pylist()
threads = torch.get_num_threads()

def lists():
    torch.ones(1 << 20).exp().sum()  # large enough for torch's own pool
    return loaded.recommend([items[user:user + 5] for user in range(100)], 5)["item"].to_pylist()

for _ in range(2):  # before the parent has ranked, and after
    if not os.fork():
        signal.alarm(120)
        print(lists(), ThreadPoolExecutor().submit(lists).result(), sep="\\n", flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
    print(lists(), flush=True)
assert torch.get_num_threads() == threads
"""

_SIGNAL_IN_A_QUERY = """
import os, signal, sys, threading, time
from dist_iova import cli

def watch(main, number):
    calls = []  # where the main thread is: it stays on one instruction while native code runs
    while len(calls) < 10 or len(set(calls[-10:])) > 1 or not {"execute", "sql"} & set(calls[-1][0].co_names):
        time.sleep(0.01)
        frame = sys._current_frames()[main]
        calls.append((frame.f_code, frame.f_lasti))
    os.kill(os.getpid(), number)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=watch, args=(threading.get_ident(), int(sys.argv.pop(1))), daemon=True).start()
cli.main()
"""

_READ_ONLY = """
    package=$(python -c 'import dist_iova; print(*dist_iova.__path__)')
    mount --bind -o ro "$package" "$package" && mount --bind -o ro "$HOME" "$HOME" && "$@"
"""
_COMPILE_TWICE = """
import logging, numpy
from dist_iova.ops.cpu.numerics import add_scaled

logging.basicConfig(level=logging.INFO)
for dtype in "float32", "float64":
    add_scaled(values := numpy.ones(1, dtype), values, 2)
    print(*values)
"""


def test_a_forked_child_gives_its_parents_lists(run):
    lists = isolated(sys.executable, "-c", _FORK, run.path, env={"OMP_NUM_THREADS": "2"}).stdout.splitlines()
    assert lists == 6 * lists[:1]


@pytest.mark.skipif(not loopback_only(), reason="needs a mount namespace")
def test_kernels_compile_with_a_read_only_package_and_home_and_say_so_once(tmp_path):
    env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    done = isolated("sh", "-c", _READ_ONLY, "-", sys.executable, "-c", _COMPILE_TWICE, env=env)
    assert done.stdout.split() == ["3.0", "3.0"]
    assert done.stderr.count("Compiling the CPU kernels") == done.stderr.count("set NUMBA_CACHE_DIR") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_duckdb_ends_prepare_quietly_and_leaves_nothing(number, tmp_path):
    log, scratch = tmp_path / "log.csv", tmp_path / "scratch"
    log.write_text("user,item\n" + 300 * "".join(f"u{n},i{n % 97}\n" for n in range(10_000)))
    scratch.mkdir()
    command = sys.executable, "-c", _SIGNAL_IN_A_QUERY, str(number), "prepare", log, "--out", scratch / "data"
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip(), list(scratch.iterdir())) == (128 + number, "", [])


def test_an_interrupt_that_a_library_replaces_reaches_the_caller():
    @interrupts_reraised()
    def query():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        query()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_an_interrupt_that_lands_in_a_finaliser_still_stops_the_job():
    done = []

    @interrupts_reraised()
    def job():
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        time.sleep(10)
        done.append(True)

    with pytest.raises(KeyboardInterrupt):
        job()
    assert not done

import logging
import os
import signal
import sys

import pytest
import torch
from hypothesis import settings

import dist_iova
from dist_iova import cli
from dist_iova.preparing.synthetic import planted_tastes
from helpers import SMALL

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Nothing that the tests start may contact an outside address.
os.environ.update(
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or the tests that run beside Ray starve its workers
for name in ("RAY_ADDRESS", "WANDB_API_KEY"):
    os.environ.pop(name, None)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """601 users in batches of 50 leave a last batch of one, which some workers have no share of."""
    return dist_iova.prepare(planted_tastes(601, 203, 12_000, tastes=7), tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def run(store, tmp_path_factory):
    return dist_iova.train(store, tmp_path_factory.mktemp("run"), settings=SMALL, refit=False, quiet=True)


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("dist_iova"), "handlers", [])
    monkeypatch.setattr(cli.signal, "signal", lambda *arguments: None)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["dist-iova", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call

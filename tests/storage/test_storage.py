import os
import shutil
import sys
from pathlib import Path

import pytest

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.storage.files import locate
from helpers import ROOT, isolated

WEED = shutil.which("weed", path=f"{os.environ['PATH']}{os.pathsep}{ROOT / '.venv' / 'seaweedfs' / 'bin'}")


@pytest.mark.skipif(not WEED, reason="needs SeaweedFS's `weed` on PATH")
def test_stores_runs_and_lists_on_a_real_s3_server(tmp_path):
    assert isolated(sys.executable, ROOT / "tests" / "on_s3.py", WEED, tmp_path).stdout.endswith("passed\n")


def test_an_address_keeps_its_options_and_survives_pathlib():
    place = locate("s3://bucket/runs/?endpoint_override=http://store:9000") / "a"
    assert str(place) == "s3://bucket/runs/a?endpoint_override=http://store:9000"
    assert locate(str(place)) == place
    assert locate(Path("s3://bucket/run")) == locate("s3://bucket/run")


def test_a_worker_refuses_another_store_at_the_same_path(tmp_path):
    sent = dist_iova.prepare(planted_tastes(20, 30, 200), tmp_path / "data")
    sent.require_here()
    shutil.rmtree(sent.path)
    dist_iova.prepare(planted_tastes(20, 30, 200), tmp_path / "data", seed=1)
    with pytest.raises(dist_iova.InputError, match="cannot see what this process sees"):
        sent.require_here()

import os
import shutil
import sys
from pathlib import Path

import pytest

from dist_iova.files import locate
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

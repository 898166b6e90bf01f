"""A Ray cluster for one job on this machine, which listens on loopback only and sends nothing out."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

_TOKEN = secrets.token_hex(32)  # one for the process, because Ray remembers the first that it reads
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is then 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_AUTH_MODE": "token",
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # it needs the dashboard
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_LONGEST_SOCKET_FOLDER = 20  # Ray adds about 85 characters, and a socket's path may have 107


@contextmanager
def private_cluster(cpus: int, gpus: int) -> Iterator[Path]:
    """Yields a scratch folder that every worker sees."""
    short = None if len(tempfile.gettempdir()) + len("/ray12345678") <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=short, ignore_cleanup_errors=True) as scratch:
        # Ray asks the clouds' metadata services where it is, unless this file is in its home.
        (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
        away_from_home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        with patch.dict(os.environ, _SWITCHES | own):
            import ray
            from ray._private import ray_constants

            # The caller may have imported Ray before the switch was set.
            with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                try:
                    with patch.dict(os.environ, away_from_home):
                        ray.init(
                            address="local",
                            num_cpus=cpus,
                            num_gpus=gpus,
                            include_dashboard=False,
                            object_store_memory=100 * 2**20,  # only messages pass through it
                            logging_level=logging.ERROR,
                            log_to_driver=False,
                        )
                    yield Path(scratch)
                finally:
                    ray.shutdown()

"""A Ray cluster for one job on this machine, which listens on loopback only and sends nothing out."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_TOKEN = secrets.token_hex(32)  # one for the process, because Ray remembers the first that it reads
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is then 127.0.0.1, on Linux too
    "RAY_ADDRESS": "",  # these two may name another cluster's dashboard
    "RAY_API_SERVER_ADDRESS": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_AUTH_MODE": "token",
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # it needs the dashboard
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_LONGEST_SOCKET_FOLDER = 20  # Ray adds about 85 characters, and a socket's path may have 107


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a block, and afterwards undoes those that the block has set too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def private_cluster(cpus: int, gpus: int) -> Iterator[Path]:
    """Run a cluster for the time of the block, and yield a scratch folder that every worker sees."""
    short = None if len(tempfile.gettempdir()) + len("/ray12345678") <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=short, ignore_cleanup_errors=True) as scratch:
        # Ray asks the clouds' metadata services where it is, unless this file is in its home.
        (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
        away_from_home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        with environment(_SWITCHES | own):
            import ray
            from ray._private import ray_constants

            # The caller may have imported Ray before the switch was set.
            before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
            try:
                with environment(away_from_home):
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
                ray_constants.ENABLE_RAY_CLUSTER = before

"""The files of launch/, with stand-ins for the schedulers."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer
import yaml
from click.testing import CliRunner

from dist_iova.cli import app
from helpers import ROOT

LAUNCH = ROOT / "launch"
AWKWARD = [
    "a b",
    "it's",
    'say "so"',
    "s3://b/k?x=1&y=2",
    "model.encoder_layers=[6,2]",
    "$(echo no)",
    "`echo no`",
    "*",
    "",
]
NEEDS_BASH = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def read(name):
    return yaml.safe_load((LAUNCH / name).read_text())


class Shell:
    """Runs commands with stand-ins first on the path. Each stand-in records its arguments."""

    def __init__(self, folder):
        self.folder = folder

    def stand_in(self, name, body=""):
        record = f"printf '%s\\0' \"$@\" >> {shlex.quote(str(self.folder / name))}.words"
        (self.folder / name).write_text(f"#!/usr/bin/env bash\n{record}\n{body}\n")
        (self.folder / name).chmod(0o755)

    def words(self, name):
        path = self.folder / f"{name}.words"
        return path.read_text().split("\0")[:-1] if path.exists() else []

    def run(self, *command, **env):
        env["PATH"] = f"{self.folder}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=30)


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@NEEDS_BASH
def test_submitted_words_reach_the_command_unchanged(shell, monkeypatch):
    from ray.dashboard.modules.job import cli

    shell.stand_in("ray")
    shell.stand_in("python")
    assert "RAY_ADDRESS" in shell.run(LAUNCH / "submit.sh", "train").stderr
    assert not shell.words("ray")
    shell.run(LAUNCH / "submit.sh", "train", *AWKWARD, RAY_ADDRESS="http://127.0.0.1:9")

    client = Mock(**{"get_version.return_value": "4"})
    monkeypatch.setattr(cli, "_get_sdk_client", lambda *_, **__: client)
    assert shell.words("ray")[:2] == ["job", "submit"]
    CliRunner().invoke(cli.submit, ["--no-wait", *shell.words("ray")[2:]], catch_exceptions=False)
    job = client.submit_job.call_args.kwargs
    shell.run("sh", "-c", job["entrypoint"])
    assert shell.words("python") == ["-m", "dist_iova", "train", *AWKWARD]
    assert Path(job["runtime_env"]["working_dir"]).samefile(ROOT)
    assert int(job["runtime_env"]["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) >= 60


def test_only_the_package_and_its_recipes_are_uploaded(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    wanted = {"dist_iova/cli/__init__.py", "dist_iova/store/folder.py", "launch/nightly.py", "conf/mine.yaml"}
    unwanted = {
        "tests/a.py",
        "docs/a.md",
        "data/a.npy",
        "any name/run.json",
        "a.csv",
        ".env",
        "runs/a/weights",
    }
    for name in wanted | unwanted:
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "checkout" / name).touch()
    shutil.copy(ROOT / ".gitignore", tmp_path / "checkout")
    excludes = read("runtime-env.yaml")["excludes"]
    create_package(str(tmp_path / "checkout"), tmp_path / "upload.zip", include_gitignore=True, excludes=excludes)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert {name for name in upload.namelist() if not name.endswith("/")} == wanted


def test_the_rayjob_runs_a_valid_command_on_enough_gpus():
    job = read("rayjob.yaml")["spec"]
    words = shlex.split(job["entrypoint"])
    assert words[:4] == ["python", "-m", "dist_iova", "train"]
    assert typer.main.get_command(app).commands["train"].make_context("train", words[4:]).params["resume"]
    fewest, most = map(int, words[words.index("--workers") + 1].split(":"))
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert fewest <= gpus * group["minReplicas"] <= gpus * group["replicas"] <= gpus * group["maxReplicas"] == most
    assert yaml.safe_load(job["runtimeEnvYAML"])["env_vars"] == read("runtime-env.yaml")["env_vars"]


def test_the_rayjob_has_the_images_ray_and_takes_its_keys_from_a_secret():
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert f"ARG RAY_VERSION={cluster['rayVersion']}\n" in (LAUNCH / "Dockerfile").read_text()
    assert cluster["authOptions"] == {"mode": "token"}
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == read("cluster.yaml")["docker"]["image"]
        assert container["envFrom"] == [{"secretRef": {"name": "dist-iova"}}]


def test_the_image_gets_what_the_wheel_needs_in_versions_that_it_allows():
    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    allowed = {needed.name: needed.specifier for needed in map(Requirement, project["project"]["dependencies"])}
    pins = dict(re.findall(r"ARG (\w+)_VERSION=(.+)", (LAUNCH / "Dockerfile").read_text()))
    assert pins["RAY"] in allowed["ray"]
    assert pins["TORCH"] in allowed["torch"]
    python = (ROOT / ".python-version").read_text().strip()
    assert f"-py{python.replace('.', '')}-" in (LAUNCH / "Dockerfile").read_text()
    sent = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {
        "pyproject.toml",
        project["project"]["readme"],
        *project["tool"]["setuptools"]["package-dir"].values(),
    } <= sent


def test_the_aws_cluster_fits_rays_schema_and_installs_nothing_over_the_image():
    from ray.autoscaler._private.util import prepare_config, validate_config

    cluster = prepare_config(read("cluster.yaml"))
    validate_config(cluster)
    assert cluster["head_setup_commands"] == cluster["worker_setup_commands"] == []
    nodes = {name: kind["node_config"] for name, kind in cluster["available_node_types"].items()}
    assert all("IamInstanceProfile" in node for node in nodes.values())
    assert [name for name, node in nodes.items() if "spot" in json.dumps(node)] == ["gpu"]


@NEEDS_BASH
@pytest.mark.parametrize(("lookup", "key"), [("echo made-up", "made-up"), ("exit 1", "unset")])
def test_the_aws_head_starts_with_or_without_a_wandb_key_and_never_prints_it(shell, lookup, key):
    shell.stand_in("python", lookup)
    shell.stand_in("ray", 'echo "${WANDB_API_KEY-unset}" > key')
    done = shell.run("bash", "-c", read("cluster.yaml")["head_start_ray_commands"][-1])
    compile(shell.words("python")[1], "lookup", "exec")
    assert shell.words("ray")[:2] == ["start", "--head"]
    assert (shell.folder / "key").read_text().strip() == key
    assert key not in done.stdout + done.stderr


def sbatch(shell, torchrun, *words, restarts=0):
    """Runs the script as a job of two nodes, with the second node's `torchrun` replaced by some shell code."""
    shell.stand_in("srun", 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 SLURM_GPUS_ON_NODE=4 exec "$@"')
    shell.stand_in("scontrol", "[[ $1 != show ]] || printf 'n1\\nn2\\n'")
    shell.stand_in("scancel", 'kill -s "${1#--signal=}" "$(<pid)"')
    shell.stand_in("torchrun", f"echo $$ > pid; {torchrun}")
    job = {"JOB_ID": 7, "JOB_NODELIST": "n[1-2]", "JOB_NUM_NODES": 2, "CPUS_PER_TASK": 16, "RESTART_COUNT": restarts}
    return shell.run("bash", LAUNCH / "slurm.sbatch", *words, **{f"SLURM_{name}": str(job[name]) for name in job})


def slurm_warning():
    """The signal that the script asks Slurm for, and how many seconds before the limit."""
    name, seconds = re.search(r"#SBATCH --signal=B:(\w+)@(\d+)", (LAUNCH / "slurm.sbatch").read_text()).groups()
    return name, int(seconds)


@NEEDS_BASH
@pytest.mark.parametrize(("restarts", "status", "added"), [(0, 0, []), (0, 1, []), (1, 0, ["--resume"])])
def test_slurm_starts_torchrun_and_passes_on_its_status(shell, restarts, status, added):
    from torch.distributed.run import parse_args

    torchrun = f"echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT; exit {status}"
    done = sbatch(shell, torchrun, "train", *AWKWARD, restarts=restarts)
    assert done.returncode == status
    assert 60 <= int(done.stdout) < slurm_warning()[1]
    assert "requeue" not in shell.words("scontrol")
    given = parse_args(shell.words("torchrun"))
    assert (given.nnodes, given.node_rank, given.nproc_per_node, given.master_addr) == ("2", 1, "4", "n1")
    assert (given.module, given.training_script) == (True, "dist_iova")
    assert given.training_script_args == ["train", *AWKWARD, *added]


@NEEDS_BASH
@pytest.mark.parametrize(
    ("command", "cancelled", "restarts", "requeued"),
    [("train", False, 0, True), ("train", True, 0, False), ("train", False, 20, False), ("evaluate", False, 0, False)],
)
def test_slurm_waits_for_the_save_and_requeues_only_training_that_ran_out_of_time(
    shell, command, cancelled, restarts, requeued
):
    checkpointer = "trap 'sleep 0.2; cp scontrol.words before-the-save; exit 1' TERM"
    signals = "kill -s TERM $PPID $$" if cancelled else f"kill -s {slurm_warning()[0]} $PPID"
    done = sbatch(
        shell,
        f"{checkpointer}; sleep 0.1; {signals}; for _ in {{1..100}}; do sleep 0.05; done",
        command,
        restarts=restarts,
    )
    assert done.returncode == 1
    assert "requeue" not in (shell.folder / "before-the-save").read_text()
    assert (shell.words("scontrol")[-2:] == ["requeue", "7"]) == requeued

"""Run by two_nodes.sh:  python on_two_nodes.py DATA FOLDER KEY=VALUE...  Prints the commands' messages as JSON."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from helpers import ROOT

data, folder, *settings = sys.argv[1:]


def run(*command, address):
    return subprocess.Popen(
        command, env=os.environ | {"RAY_ADDRESS": address}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def lose_the_second_node():
    keeper = int(os.environ["SECOND_NODE"])  # spared, or the first node would lose its end of the cable too
    network = Path(f"/proc/{keeper}/ns/net").readlink()
    for process in psutil.process_iter():  # only this test's, in its own process namespace
        with suppress(OSError, psutil.Error):
            if process.pid != keeper and Path(f"/proc/{process.pid}/ns/net").readlink() == network:
                process.kill()


unshared = run("dist-iova", "train", data, "--out", "/mnt/run", "--workers", "2", address="10.77.0.1:6379")
messages = {"unshared": [unshared.communicate()[0], unshared.returncode, Path("/mnt/run").exists()]}

words = "train", data, "--out", f"{folder}/run", "--workers", "1:2", *settings
job = run(ROOT / "launch" / "submit.sh", *words, address="http://127.0.0.1:8265")
while not list(Path(folder).glob("run/checkpoints/*/snapshot.json")) and job.poll() is None:
    with suppress(subprocess.TimeoutExpired):
        job.wait(0.01)
lose_the_second_node()
print(json.dumps(messages | {"submitted": [job.communicate()[0], job.returncode]}))

"""Hits training with `kill -9` at random moments, and checks that each run still ends with the undisturbed result.

python tests/kills.py FOLDER [--runs 20] [--first 0] [--seed 0]

A lost worker must be replaced with no help. A lost driver is resumed, on a number of workers drawn anew.
"""

import argparse
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import dist_iova
from dist_iova.preparing.synthetic import planted_tastes
from helpers import SMALL, as_words, course, distance, weights_of

EPOCHS = 12
SETTINGS = SMALL | {"train.epochs": EPOCHS, "model.warmup_epochs": 8, "checkpoint.every_seconds": 0.1}
# The victim, the workers before and after, and whether it strikes during a save.
PLANS = [
    ("worker", 2, 2, True),
    ("driver", 1, 1, True),
    ("driver", 2, 1, False),
    ("worker", 3, 3, False),
    ("driver", 1, 2, False),
    ("driver", 3, 2, True),
    ("worker", 2, 2, False),
    ("driver", 1, 3, True),
    ("driver", 2, 1, True),
    ("driver", 1, 1, False),
    ("worker", 2, 2, True),
    *(("driver", 1, 1, in_save) for in_save in 4 * [True, False] + [True]),  # with no cluster to start, these are quick
]


def start(data, out, workers, layout):
    words = "train", data, "--out", out, "--resume", "--workers", workers, f"parallel.layout={layout}"
    command = [sys.executable, "-m", "dist_iova", *map(str, words), *as_words(SETTINGS)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def workers_below(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                found.append(process)
    return found


def epochs_done(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else -1


def is_saving(out):
    with suppress(FileNotFoundError):
        return any(not (folder / "snapshot.json").exists() for folder in (out / "checkpoints").iterdir())
    return False


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, f"it ended before it could be killed: {process.stderr.read()}"
        time.sleep(0.0005)


def disturb(data, out, plan, rng):
    """Returns what happened, in words."""
    victim, before, after, in_save = plan
    layouts, epoch = rng.choices(["users", "items"], k=2), rng.randrange(EPOCHS // 2)
    process = start(data, out, before, layouts[0])
    wait_until(lambda: epochs_done(out) >= 0, process)
    target = process if victim == "driver" else rng.choice(workers_below(process.pid))
    wait_until(lambda: epochs_done(out) >= epoch, process)
    wait_until(lambda: is_saving(out), process) if in_save else time.sleep(rng.random() * 0.05)
    target.kill()
    moment = f"after {epochs_done(out)} epochs" + ", inside a save" * is_saving(out)
    if victim == "driver":
        process.wait()
        process = start(data, out, after, layouts[1])
    messages = process.communicate(timeout=300)[1]
    assert process.returncode == 0, messages
    starts = messages.count("Training iova") - messages.count("This is the refit")
    assert starts == (2 if victim == "worker" else 1), messages
    return f"{victim} of {before} killed {moment}; ended on {after}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="how many runs to skip")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder, rng = arguments.folder, random.Random(arguments.seed)
    store = dist_iova.prepare(planted_tastes(601, 203, 12_000, tastes=7), folder / "data")
    wanted = dist_iova.train(store, folder / "undisturbed", settings=SETTINGS, quiet=True)
    for number in range(arguments.first, arguments.runs):
        out = folder / f"run-{number}"
        story = disturb(store.path, out, PLANS[number % len(PLANS)], rng)
        apart = distance(weights_of(out), weights_of(wanted))
        assert apart < 1e-4, story
        for record, reference in zip(course(out), course(wanted), strict=True):
            assert all(abs(record[key] - value) <= 1e-3 * max(abs(value), 1) for key, value in reference.items()), story
        print(f"{number + 1}: {story}; weights {apart:.0e} apart", flush=True)


if __name__ == "__main__":
    main()

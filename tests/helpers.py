import gc
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist_iova import models
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.runs.folder import RunFolder
from dist_iova.store.rows import Rows
from dist_iova.training.loop import Trainer

ROOT = Path(__file__).parent.parent
REAL_DATA = Path(os.environ.get("DIST_IOVA_DATA", ROOT.parent / "shared" / "data"))
CPU = torch.device("cpu")
ALONE = Group(CPU)
SMALL = {
    "model.name": "iova",
    "train.epochs": 3,
    "train.batch_size": 50,
    "train.device": "cpu",
    "model.encoder_layers": [40],
    "model.latent": 12,
}


def rows_of(*histories):
    stops = np.cumsum([len(history) for history in histories])
    spans = [[user, stop - len(histories[user]), stop] for user, stop in enumerate(stops)]
    return Rows(
        torch.tensor([item for history in histories for item in history], dtype=torch.int32), torch.tensor(spans)
    )


def events(store, parts):
    """The (user id, item id) pairs in some parts of a store."""
    users, items, matrix = store.user_ids.to_pylist(), store.item_ids.to_pylist(), store.matrix
    return {
        (users[user], items[item])
        for user, bounds in enumerate(matrix.bounds(np.arange(matrix.users)))
        for item in matrix.indices[bounds[parts.start] : bounds[parts.stop]]
    }


def weights_of(run):
    """Read as docs/formats.md describes, with none of the package's code."""
    folder = max(Path(run).glob("weights/*/snapshot.json")).parent
    first, *others = parts = [load_file(part) for part in sorted(folder.glob("part-*.safetensors"))]
    for part in parts:
        for name in [name.removesuffix("/stored") for name in part if name.endswith("/stored")]:
            stored, rows = part.pop(f"{name}/stored"), part[name]
            part[name] = rows.new_zeros(len(stored), rows.shape[1]).index_put((stored,), rows)
    wide = others[0] if others else ()
    return first | {name: torch.cat([first[name], *(part[name] for part in others)]) for name in wide}


def trainer_for(settings, store, group=ALONE, report=lambda event: None):
    return Trainer(models.configure(settings), store, group, Link(report))


def run_epoch(trainer):
    return list(trainer.epoch())[-1]


def course(run):
    """A run's metrics without those of time and machines."""
    records = RunFolder.open(run).metrics()
    return [{key: row[key] for key in row if "second" not in key and "workers/" not in key} for row in records]


def distance(found, wanted):
    """The greatest ‖found − wanted‖ / ‖wanted‖ over the tensors of two sets of weights."""
    assert found.keys() == wanted.keys()
    pairs = ((found[name].double(), wanted[name].double()) for name in wanted)
    return max(float((one - other).norm() / other.norm().clamp(min=1e-12)) for one, other in pairs)


def shares_outdone(loaded, histories):
    """For each row with a reason, the share of the history's other items whose removal lowers its score less."""
    shares = []
    for history in histories:
        items = [event[0] if isinstance(event, tuple) else event for event in history]
        rows = [row for row in loaded.recommend([history], explain=True).to_pylist() if row["reason"] == "history"]
        without = {gone: [each for each, item in zip(history, items, strict=True) if item != gone] for gone in items}
        if rows and len(without) > 1:
            scores = loaded.recommend(without, allow=[row["item"] for row in rows]).to_pandas()
            for row in rows:
                left = scores[scores.item == row["item"]].set_index("user").score
                shares.append((left.drop(row["because_1"]) > left[row["because_1"]]).mean())
    return shares


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.dtype != torch.uint8
            ):  # a file's bytes
                self.values = max(self.values, tensor.numel())
        return result


def real_data(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"{name} is not in {REAL_DATA}; set DIST_IOVA_DATA")
    return REAL_DATA / name


def _rank(rank, size, folder, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(work(Group.current("cpu"), *arguments)))
    gc.collect()  # a trainer's DDP would keep the group, and its threads, alive until the interpreter exits
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, folder, work, *arguments):
    """What `work(group, *arguments)` returns on each of `size` gloo ranks."""
    # Each rank would otherwise spend seconds on these imports.
    torch.multiprocessing.set_forkserver_preload(["helpers", "numba", "torch._dynamo"])
    torch.multiprocessing.start_processes(_rank, (size, folder, work, arguments), size, start_method="forkserver")
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)]


@cache
def loopback_only():
    """A command prefix for a private network and process table, or nothing where those cannot be had."""
    prefix = ["unshare", "-npf", "--kill-child", "--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except FileNotFoundError:
        return []


def isolated(*command, env=None, check=True, cwd=None):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*loopback_only(), *map(str, command)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        timeout=480,
        cwd=cwd,
        env=os.environ | {"PATH": path} | (env or {}),
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def as_words(settings):
    return [f"{key}={value}" for key, value in settings.items()]

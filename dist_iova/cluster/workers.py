"""How many workers a job asks for, and where they fit."""

import re
from pathlib import Path
from typing import NamedTuple

from dist_iova.errors import InputError
from dist_iova.parallel.group import choose_device

MOST_CPUS_A_WORKER = 8  # on a cluster that others may share

Count = int | str | tuple[int, int]


class Workers(NamedTuple):
    least: int
    most: int

    @classmethod
    def parse(cls, given: Count) -> "Workers":
        text = ":".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise InputError(f"--workers is {text}. Give 1 or more, or a range such as 2:8.")
        return cls(int(found[1]), int(found[2] or found[1]))


class Placement(NamedTuple):
    workers: Workers
    device: str
    cpus: int  # for each worker
    rendezvous: Path | None = None  # a folder, in place of a port that torch would open on every interface
    home: Path | None = None  # the user's, where the cluster was given another


def place(nodes: list[dict[str, float]], workers: Workers, device: str) -> Placement:
    """The most CPUs a worker with which most fit. Left to itself, Ray would wait for ever for workers that cannot."""
    device = choose_device(device, int(sum(node.get("GPU", 0) for node in nodes)), workers.least)

    def room(cpus: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if device == "cuda" else workers.most) for node in nodes
        )

    if room(1) < workers.least:
        raise InputError(
            f"--workers is {workers.least}, but the Ray cluster has CPUs for {room(1):.0f}. Lower it, or add nodes."
        )
    sizes = range(1 if device == "cuda" else MOST_CPUS_A_WORKER, 0, -1)
    return Placement(workers, device, next((cpus for cpus in sizes if room(cpus) >= workers.most), 1))

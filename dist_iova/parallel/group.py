"""The workers of one job. A group of one needs no process group, and its collectives do nothing."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from dist_iova.errors import InputError


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device_type: str) -> "Group":
        """The default process group, on this process's current device."""
        return cls(current_device(device_type), dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This worker's rows of a global batch. Nothing is padded, so a share may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def deal(self, users: NDArray[np.int64], block: int) -> list[NDArray[np.int64]]:
        """This worker's block in each round, empty where the users run out.

        The blocks are the same for any number of workers, so their scores are too.
        """
        return [users[start + self.rank * block :][:block] for start in range(0, len(users), block * self.size)]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up over workers, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor, rows: int) -> Tensor:
        """On the leader, every worker's `tensor` in rank order, each filled with zeros up to `rows` rows."""
        if self.size == 1:
            return tensor
        filled = tensor.new_zeros(rows, *tensor.shape[1:])
        filled[: len(tensor)] = tensor
        pieces = [torch.empty_like(filled) for _ in range(self.size)] if self.leads else None
        dist.gather(filled, pieces)
        return torch.cat(pieces) if pieces else tensor


def current_device(device_type: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")


def choose_device(wanted: str, gpus: int, needed: int) -> str:
    """Resolve `auto`, and refuse a GPU job with fewer GPUs than workers."""
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return "cpu"
    if gpus < needed:
        raise InputError(
            f"{needed} worker(s) on device cuda need {needed} GPU(s), but {gpus} can be seen. "
            "Lower --workers, or choose the cpu device (train.device=cpu, or --device cpu)."
        )
    return "cuda"

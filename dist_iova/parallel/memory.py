"""How much memory a worker has, and how much it has used."""

import re
import socket
from pathlib import Path

import psutil
import torch

from dist_iova.parallel.group import Group
from dist_iova.parallel.resources import free_memory

GIB = 2**30


def capacity(device: torch.device, workers_here: int) -> int:
    """The bytes that a worker could hold, on its GPU or on the host, beside what other programs are using."""
    if device.type != "cuda":
        return free_memory(workers_here)
    if device.index is None:  # asking what is free would leave a CUDA context on a GPU that is some worker's
        return torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def least_capacity(group: Group) -> int:
    host = socket.gethostname()
    return min(group.all_gather_object(capacity(group.device, group.all_gather_object(host).count(host))))


def peak(device: torch.device) -> int:
    """The most bytes held so far: in the GPU's tensors, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss

"""How float32 products round on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tensor_cores(enabled: bool) -> Iterator[None]:
    """Let float32 products on a GPU round their inputs to TF32. Sums and results stay float32."""
    if not torch.cuda.is_initialized():  # the flag is the whole process's, and a CPU may rank on several threads
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before

"""Numba kernels, with oneDNN for the products."""

import ctypes
import os

import numba
import torch

from dist_iova.ops.cpu.bag import bag, bag_gradient
from dist_iova.ops.cpu.head import add_log_sum_exp, logits_to_gradient
from dist_iova.ops.cpu.mixture import blend, mix
from dist_iova.ops.cpu.noise import uniform
from dist_iova.ops.cpu.pairs import pair_scores, pair_sums
from dist_iova.ops.cpu.product import linear, product
from dist_iova.ops.cpu.rare_items import RareItems
from dist_iova.ops.cpu.sparse import row_grams, row_sums, sparse_product
from dist_iova.ops.cpu.step import step
from dist_iova.ops.cpu.top_k import best_first, keep_best
from dist_iova.parallel import resources

__all__ = [
    "RareItems",
    "add_log_sum_exp",
    "bag",
    "bag_gradient",
    "best_first",
    "blend",
    "keep_best",
    "linear",
    "logits_to_gradient",
    "mix",
    "pair_scores",
    "pair_sums",
    "product",
    "row_grams",
    "row_sums",
    "sparse_product",
    "step",
    "uniform",
]

# Numba shares torch's OpenMP pool, and resets its size on starting: give both the size that torch had.
_threads = min(torch.get_num_threads(), resources.cpus())
numba.set_num_threads(min(_threads, numba.config.NUMBA_NUM_THREADS))
torch.set_num_threads(_threads)


def _one_thread_after_fork() -> None:
    """A forked child inherits GNU OpenMP's pool without its threads, and would wait for them for ever."""
    if numba.threading_layer() == "omp":
        import numba.np.ufunc.omppool as omppool

        # Numba kills the children of the process that called this last.
        ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(1)
    numba.set_num_threads(1)
    torch.set_num_threads(1)


os.register_at_fork(after_in_child=_one_thread_after_fork)

TILE_ELEMENTS = (1 << 18) * min(_threads, 16)  # 1 MiB a thread, about its L2 cache
MIN_TILE_ITEMS = 512
RANKING_TILE_FACTOR = 4  # the wider the first tile, the fewer items ever enter a heap

# glibc returns freed memory to the system, so each step would fault its temporaries in again. It stops doing that for
# blocks up to the largest that it has seen freed, at most 32 MiB.
torch.empty(31 << 20, dtype=torch.uint8)

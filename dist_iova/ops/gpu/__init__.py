"""Triton kernels, with cuBLAS for the products. Nothing here waits for the device, so a step can be captured."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from dist_iova.ops.gpu.bag import bag, bag_gradient
from dist_iova.ops.gpu.head import add_log_sum_exp, logits_to_gradient
from dist_iova.ops.gpu.noise import uniform
from dist_iova.ops.gpu.pairs import pair_scores, pair_sums
from dist_iova.ops.gpu.sparse import mix, row_grams, row_sums, sparse_product
from dist_iova.ops.gpu.step import step
from dist_iova.ops.gpu.top_k import best_first, keep_best
from dist_iova.ops.plain import blend_with

__all__ = [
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

TILE_ELEMENTS = 1 << 26
MIN_TILE_ITEMS = 2048
RANKING_TILE_FACTOR = 4  # each tile costs a selection of k blocks

blend = partial(blend_with, sparse_product)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mm(left, right.T, out=out)

"""A small linear system for each sparse row, solved without forming any of them."""

import torch
from torch import Tensor

from dist_iova.data.rows import Rows
from dist_iova.ops.interface import Ops

_NEGLIGIBLE = 1e-25


def solve_rows(
    ops: Ops,
    rows: Rows,
    factors: Tensor,
    shared: Tensor,
    diagonal: Tensor,
    steps: int,
    start: Tensor | None = None,
    weight: float = 1.0,
) -> Tensor:
    """Each row's p in (shared + diag(diagonal[row]) + weight Σ q qᵀ) p = Σ value q, over its items' `factors` q.

    By a fixed number of conjugate-gradient steps, so that a row's answer does not depend on the others. They are
    preconditioned in the basis in which the factors' own second moment is diagonal, where a typical Σ q qᵀ nearly is.
    """
    spectrum, basis = torch.linalg.eigh(ops.product(factors.T, factors.T).double() / len(factors))
    spectrum, basis = spectrum.clamp(min=0).float(), basis.float()
    typical = (shared @ basis * basis).sum(0) + weight * rows.lengths[:, None] * spectrum
    inverse = 1 / (typical + diagonal.mean(1, keepdim=True) + _NEGLIGIBLE)

    def times(vectors: Tensor) -> Tensor:
        return (
            ops.product(vectors, shared)
            .addcmul_(diagonal, vectors)
            .add_(ops.row_grams(factors, rows, vectors), alpha=weight)
        )

    residual = ops.row_sums(factors, rows)
    solution = torch.zeros_like(residual) if start is None else start.clone()
    if start is not None:
        residual -= times(solution)
    direction, size = torch.zeros_like(residual), residual.new_ones(rows.size, 1)
    for _ in range(steps):
        eased = ops.product(ops.product(residual, basis.T).mul_(inverse), basis)
        earlier, size = size, (residual * eased).sum(1, keepdim=True)
        direction = eased.addcmul_(direction, size / (earlier + _NEGLIGIBLE))
        image = times(direction)
        length = size / ((direction * image).sum(1, keepdim=True) + _NEGLIGIBLE)
        solution.addcmul_(direction, length)
        residual.addcmul_(image, length, value=-1)
    return solution

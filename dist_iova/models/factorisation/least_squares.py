"""A small linear system for each sparse row, solved without forming any of them."""

import torch
from torch import Tensor

from dist_iova.ops.interface import Ops
from dist_iova.store.rows import Rows

_NEGLIGIBLE = 1e-25


class RowSolver:
    """For each row, the p in (everywhere · QᵀQ + touched · Σ q qᵀ + a diagonal) p = Σ value · q, over its items' q.

    By a fixed number of conjugate-gradient steps, so that a row's answer does not depend on the others. They are
    preconditioned in the basis in which QᵀQ is diagonal, where a typical Σ q qᵀ nearly is.
    """

    def __init__(self, ops: Ops, factors: Tensor, gram: Tensor, everywhere: float, touched: float = 1.0) -> None:
        self.factors, self.shared, self._ops, self._weights = factors, everywhere * gram, ops, (everywhere, touched)
        spectrum, basis = torch.linalg.eigh(gram.double().nan_to_num(0, 0, 0))  # overflow is reported by the loop
        self._spectrum, self._basis = spectrum.clamp(min=0).float(), basis.float()

    def solve(self, rows: Rows, diagonal: Tensor, steps: int, start: Tensor | None = None) -> Tensor:
        ops, (everywhere, touched) = self._ops, self._weights
        typical = (everywhere + touched * rows.lengths[:, None] / len(self.factors)) * self._spectrum
        inverse = 1 / (typical + diagonal.mean(1, keepdim=True) + _NEGLIGIBLE)

        def times(vectors: Tensor) -> Tensor:
            own = ops.row_grams(self.factors, rows, vectors)
            return ops.product(vectors, self.shared).addcmul_(diagonal, vectors).add_(own, alpha=touched)

        residual = ops.row_sums(self.factors, rows)
        solution = torch.zeros_like(residual) if start is None else start.clone()
        if start is not None:
            residual -= times(solution)
        direction, size = torch.zeros_like(residual), residual.new_ones(rows.size, 1)
        for _ in range(steps):
            eased = ops.product(ops.product(residual, self._basis.T).mul_(inverse), self._basis)
            earlier, size = size, (residual * eased).sum(1, keepdim=True)
            direction = eased.addcmul_(direction, size / (earlier + _NEGLIGIBLE))
            image = times(direction)
            length = size / ((direction * image).sum(1, keepdim=True) + _NEGLIGIBLE)
            solution.addcmul_(direction, length)
            residual.addcmul_(image, length, value=-1)
        return solution

"""Embedding tables whose step costs as much as the rows it touches, however many there are."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INIT_STD = 0.02


class IdTower(nn.Embedding):
    """One learned vector for each id. With `sparse=True`, train it with `RowRmsprop` or SGD."""

    gain = 1.0  # of a lookup

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input)
        return vectors if self.gain == 1 else vectors * self.gain

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def pooled(self, ids: Tensor, weights: Tensor) -> Tensor:
        """[B, D] the weighted sum of each row of [B, L] ids."""
        if not self.sparse:
            return F.embedding_bag(ids, self.weight, mode="sum", per_sample_weights=weights)
        pooled: Tensor = _Pool.apply(self.weight, ids, weights)
        return pooled


class _Pool(torch.autograd.Function):
    """torch's sparse bag writes a gradient row for each id; this one for each distinct id."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(ids, weights)
        ctx.shape = table.shape
        return F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ids, weights = ctx.saved_tensors
        ordered, order = ids.flatten().int().sort(stable=True)
        rows, counts = ordered.unique_consecutive(return_counts=True)
        sums = F.embedding_bag(
            order // ids.shape[1],
            upstream.contiguous(),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=weights.flatten()[order],
        )
        return sparse_rows(rows.long(), sums, ctx.shape), None, None


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    # Given only check_invariants=False, torch 2.11 warns.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(rows[None], values, shape)


def distinct_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient's rows, each once, and their sums. `coalesce` is several times slower."""
    rows, values = grad._indices()[0], grad._values()
    if rows.is_cpu and bool((rows.diff() > 0).all()):
        return rows, values
    ordered, order = rows.int().sort(stable=True)
    rows, counts = ordered.unique_consecutive(return_counts=True)
    return rows.long(), F.embedding_bag(order, values, counts.cumsum(0) - counts, mode="sum")


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad for sparse gradients, with one sum of squares a row."""

    decay = 1.0

    def __init__(self, tables: Iterable[Tensor], lr: float) -> None:
        super().__init__(tables, {"lr": lr})
        self.slowed: dict[Tensor, tuple[int, float]] = {}
        for table in self.param_groups[0]["params"]:
            # Decayed sums, over a row's updates, of its mean square and of 1.
            self.state[table]["sums"] = table.new_zeros(len(table), 2)

    def slow(self, table: Tensor, rows: int, factor: float) -> None:
        """Multiplies the rate of the table's first rows."""
        self.slowed[table] = rows, factor

    def _square(self, sums: Tensor) -> Tensor:
        return sums[:, 0]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for table in group["params"]:
            if table.grad is None:
                continue
            rows, grad = distinct_rows(table.grad)
            sums = self.state[table]["sums"].index_select(0, rows).mul_(self.decay)
            sums[:, 0] += torch.linalg.vector_norm(grad, dim=1).square() / grad.shape[1]
            sums[:, 1] += 1
            self.state[table]["sums"].index_copy_(0, rows, sums)
            rate = -group["lr"] / (self._square(sums).sqrt() + 1e-12)
            if table in self.slowed:
                first, factor = self.slowed[table]
                rate = rate.where(rows >= first, rate * factor)
            table.index_copy_(0, rows, table.index_select(0, rows).addcmul_(grad, rate[:, None]))


class RowRmsprop(RowAdagrad):
    """A moving mean in place of the sum, so that a row's large first gradients are forgotten."""

    decay = 0.99

    def _square(self, sums: Tensor) -> Tensor:
        return sums[:, 0] / sums[:, 1]

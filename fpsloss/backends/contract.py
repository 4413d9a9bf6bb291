"""What every backend computes.

The logit of query i and doc j is `scale * u_i . w_j + bias_j`, over unit rows if `normalize`.
Row i has one positive; its negatives are the other columns, less those with an equal id and
those whose similarity `u_i . w_j` is above `ceiling[i]`. In the softmax mode:

    pos[i]      the positive's logit
    neg[i]      the log-sum-exp of row i's negatives, -inf if it has none
    col_neg[j]  the same down column j, for the first `columns` columns

A row's softmax loss is `softplus(neg - pos)`. With the positive kept out of the sum, a confident
model loses no digits, and negatives from elsewhere merge into `neg` with a logaddexp.
`Mode` lists what else `neg` can be.

`query` and `doc` have any strides and float dtypes. Every other tensor, in or out, is contiguous
and on their device; ids and targets are int64 and the rest have `Problem.dtype`. A backend never
changes an input, never waits for the device, and gives the same bits for the same input.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPS = 1e-12
"""As in F.normalize, except that an all-zero row is divided by 1."""

WORKSPACE_BYTES = 256 << 20
"""The most that a backend may hold in memory that grows with rows x columns."""


class Mode(IntEnum):
    """What `neg` is. Only SOFTMAX has `columns` and outside negatives."""

    SOFTMAX = 0
    SIGMOID = 1  # the sum of softplus(logit) over the row's negatives
    # How many of the row's negatives are not below pos, so a copy of the positive and a NaN count.
    # A logit of -inf is no negative. There are no gradients and no reduced entry.
    COUNT = 2


def compute_dtype(query: Tensor, doc: Tensor) -> torch.dtype:
    wide = query.dtype is torch.float64 or doc.dtype is torch.float64
    return torch.float64 if wide else torch.float32


class Problem(NamedTuple):
    query: Tensor  # [M, D]
    doc: Tensor  # [N, D]
    scale: Tensor  # [], in compute_dtype(query, doc); a constant may be on the CPU
    bias: Tensor | None = None  # [N]
    # [M] column of each positive, i if absent. A row whose target is outside [0, N) has its
    # positive elsewhere, as against another rank's docs: its pos is 0 and has no gradient.
    targets: Tensor | None = None
    # Two kinds of id, each [M] and [at most N]. Equal ids mask; later columns have no id.
    row_doc_ids: Tensor | None = None
    col_doc_ids: Tensor | None = None
    row_query_ids: Tensor | None = None
    col_query_ids: Tensor | None = None
    # [M], with no gradient. Both directions and every pass read one mask from it.
    ceiling: Tensor | None = None
    normalize: bool = True
    columns: int = 0
    autocast: torch.dtype | None = None  # a precision that fp32 operands may be rounded to
    mode: Mode = Mode.SOFTMAX
    # One of a loss's problems may carry more than O(M D) to backward; the others say False.
    may_keep_logits: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    @property
    def id_pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = (self.row_doc_ids, self.col_doc_ids), (self.row_query_ids, self.col_query_ids)
        return [(rows, cols) for rows, cols in pairs if rows is not None and cols is not None]

    def empty(self, *shape: int) -> Tensor:
        return self.query.new_empty(shape, dtype=self.scale.dtype)


class Scores(NamedTuple):
    """The general entry's result, or the gradient at it."""

    pos: Tensor  # [M]
    neg: Tensor  # [M]
    col_neg: Tensor  # [columns]

    @staticmethod
    def empty(problem: Problem) -> "Scores":
        rows = problem.query.shape[0]
        return Scores(problem.empty(rows), problem.empty(rows), problem.empty(problem.columns))


class Reduction(NamedTuple):
    """The sum over rows of weight * softplus(neg - pos); a row of weight 0 is dropped.

    `columns` is 0 or M here. If M, there are no targets, and a row's loss is the mean of its own
    and its column's.

    In the sigmoid mode a row's loss is softplus(-pos) + neg, or just neg if its positive is absent.
    """

    weights: Tensor | None = None  # [M]
    outside: Tensor | None = None  # [M] log-sum-exp of more negatives, merged into neg
    mean: bool = False  # divide by M

    def factor(self, problem: Problem) -> float:
        """What every weight is multiplied by."""
        return (0.5 if problem.columns else 1.0) / (problem.query.shape[0] if self.mean else 1)


class Needs(NamedTuple):
    """Which gradients to compute."""

    query: bool = False
    doc: bool = False
    scale: bool = False
    bias: bool = False
    outside: bool = False

    @property
    def query_side(self) -> bool:
        """Whether the query's product runs. The scale's gradient falls out of either side's."""
        return self.query or (self.scale and not self.doc)

    @property
    def logits(self) -> bool:
        """Whether anything is needed that flows through the logits."""
        return self.query or self.doc or self.scale or self.bias


def carries_pull(problem: Problem, needs: Needs) -> bool:
    """Whether a streaming forward finds the query's pull too, as it can with one direction."""
    return needs.query_side and not problem.columns


class Gradients(NamedTuple):
    """In `Problem.dtype`, so that a loss scale can be applied before they are rounded.

    bf16 has fp32's range and needs no such care, so see `Backend.narrows`.
    """

    query: Tensor | None = None
    doc: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    outside: Tensor | None = None

    @staticmethod
    def empty(problem: Problem, needs: Needs, narrow: bool = False) -> "Gradients":
        new, dtype = problem.empty, problem.dtype

        def like(x: Tensor) -> Tensor:
            own = x.dtype if narrow and x.dtype is torch.bfloat16 else dtype
            return torch.empty_like(x, dtype=own, memory_format=torch.contiguous_format)

        return Gradients(
            like(problem.query) if needs.query else None,
            like(problem.doc) if needs.doc else None,
            new() if needs.scale else None,
            new(problem.doc.shape[0]) if needs.bias else None,
            new(problem.query.shape[0]) if needs.outside else None,
        )


class Backend(ABC):
    """Two entries over one set of kernels: general (`scores`, `gradients`) and `reduced`."""

    narrows = False
    """Whether `reduced` writes a bf16 tower's gradient in bf16, saving a trip through memory."""

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Why tensors on `device` cannot run here, or None if they can."""

    def limit(self, problem: Problem) -> str | None:
        """Why this problem cannot run here though its device can, or None if it can."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """One line for `fpsloss info`."""

    def carry_shape(self, problem: Problem, needs: Needs) -> tuple[int, ...] | None:
        """Of a `carry` for `scores` to fill, if that would save `gradients` a pass.

        Sizes may be symbolic here.
        """
        return None

    @abstractmethod
    def scores(self, problem: Problem, carry: Tensor | None) -> Scores: ...

    @abstractmethod
    def gradients(
        self, problem: Problem, scores: Scores, carry: Tensor | None, upstream: Scores, needs: Needs
    ) -> Gradients: ...

    @abstractmethod
    def reduced(
        self, problem: Problem, reduction: Reduction, needs: Needs
    ) -> tuple[Tensor, Gradients]:
        """The loss and its gradients, in one go."""

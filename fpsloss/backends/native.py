"""What the two C++ backends share: each entry is one call, with the Job of csrc/job.h."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fpsloss.backends import contract
from fpsloss.backends.contract import Backend, Gradients, Needs, Problem, Reduction, Scores

# The enums of csrc/job.h.
_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_SCORES, _GRADIENTS, _REDUCED = range(3)

_ABSENT = (0, 0, 0)

Job = tuple[Any, ...]  # as JobArgs in csrc/arguments.h


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _matrix(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), _DTYPES[x.dtype], *x.stride()


def _ids(rows: Tensor | None, cols: Tensor | None) -> tuple[int, ...]:
    if rows is None or cols is None:
        return _ABSENT
    return rows.data_ptr(), cols.data_ptr(), cols.shape[0]


def _job(
    entry: int,
    p: Problem,
    gradients: Gradients,
    scores: tuple[Tensor | None, ...] | None = None,
    upstream: Scores | None = None,
    reduction: tuple[Tensor | None, ...] | None = None,
    factor: float = 1.0,
) -> Job:
    return (
        entry,
        p.mode,
        (p.query.shape[0], *p.doc.shape, p.columns),
        _matrix(p.query),
        _matrix(p.doc),
        (_ids(p.row_doc_ids, p.col_doc_ids), _ids(p.row_query_ids, p.col_query_ids)),
        addresses(p.scale, p.bias, p.targets, p.ceiling),
        p.normalize,
        contract.NORM_EPS,
        addresses(*scores) if scores else (*_ABSENT, 0),
        addresses(*upstream) if upstream else _ABSENT,
        addresses(*reduction) if reduction else _ABSENT,
        factor,
        addresses(*gradients),
        gradients.query is not None and gradients.query.dtype is torch.bfloat16,
        gradients.doc is not None and gradients.doc.dtype is torch.bfloat16,
    )


class NativeBackend(Backend):
    @abstractmethod
    def run(self, problem: Problem, job: Job) -> None: ...

    def scores(self, problem: Problem, carry: Tensor | None) -> Scores:
        scores = Scores.empty(problem)
        self.run(problem, _job(_SCORES, problem, Gradients(), (*scores, carry)))
        return scores

    def gradients(
        self, problem: Problem, scores: Scores, carry: Tensor | None, upstream: Scores, needs: Needs
    ) -> Gradients:
        gradients = Gradients.empty(problem, needs)
        self.run(problem, _job(_GRADIENTS, problem, gradients, (*scores, carry), upstream))
        return gradients

    def reduced(
        self, problem: Problem, reduction: Reduction, needs: Needs
    ) -> tuple[Tensor, Gradients]:
        loss, gradients = problem.empty(), Gradients.empty(problem, needs, self.narrows)
        tensors, factor = (reduction.weights, reduction.outside, loss), reduction.factor(problem)
        self.run(problem, _job(_REDUCED, problem, gradients, reduction=tensors, factor=factor))
        return loss, gradients

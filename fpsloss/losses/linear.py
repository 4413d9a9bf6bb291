"""Similarities and log-sums that cost O(M D): everything a loss needs beside the kernels."""

from typing import Any

import torch
from torch import Tensor

from fpsloss import backends, ops
from fpsloss.backends.contract import NORM_EPS, Backend, Problem


def autocast_dtype(query: Tensor) -> torch.dtype | None:
    """`Problem.autocast` for a call made now."""
    kind = "cpu" if query.is_cpu else "cuda"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def between(p: Problem, rows: Tensor, columns: Tensor) -> Problem:
    """`p` over other embeddings, in one direction."""
    if p.dtype == torch.float64:  # a backend takes its precision from the embeddings
        rows, columns = rows.double(), columns.double()
    return p._replace(query=rows, doc=columns, columns=0, may_keep_logits=False)


# The backward passes below are written out: autograd's own for a norm and a division takes
# several times the launches, and three temporaries the size of the embeddings. The compiler fuses
# those away, so it gets the plain formulas.


def _divisor(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.clamp(min=NORM_EPS).masked_fill_(norm.logical_not(), 1)


def _radial(along: Tensor, divisor: Tensor) -> Tensor:
    """A divisor held at eps is a constant, so nothing flows through it."""
    return along / divisor * (divisor > NORM_EPS)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        divisor = _divisor(x)
        unit = x / divisor
        ctx.save_for_backward(unit, divisor)
        return unit

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        unit, divisor = ctx.saved_tensors
        radial = _radial((upstream * unit).sum(-1, keepdim=True), divisor)
        gradient = (upstream / divisor).addcmul_(unit, radial, value=-1)
        result: Tensor = ops.first_order([gradient], unit)[0]
        return result


def _product(a: Tensor, b: Tensor) -> Tensor:
    """bmm, which autocast would round."""
    if a.is_meta or not torch.is_autocast_enabled(a.device.type):
        return torch.bmm(a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.bmm(a, b)


class _Cosine(torch.autograd.Function):
    """Of [M, 1, D] queries with [M, K, D] docs, as [M, K, 1]. No unit rows are ever stored."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, docs: Tensor) -> Tensor:
        divisors = _divisor(query), _divisor(docs)
        cosine = _dots(query, docs) / divisors[0] / divisors[1]
        ctx.save_for_backward(query, docs, cosine, *divisors)
        return cosine

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, docs, cosine, of_query, of_docs = ctx.saved_tensors
        pull, along = upstream / of_query / of_docs, upstream * cosine
        d_query = d_docs = None
        if ctx.needs_input_grad[0]:
            radial = _radial(along.sum(1, keepdim=True), of_query) / of_query
            d_query = pull * docs if docs.shape[1] == 1 else _product(pull.mT, docs)
            d_query.addcmul_(query, radial, value=-1)
        if ctx.needs_input_grad[1]:
            d_docs = (pull * query).addcmul_(docs, _radial(along, of_docs) / of_docs, value=-1)
        return tuple(ops.first_order([d_query, d_docs], cosine))


class _Fused(torch.autograd.Function):
    """`_Cosine`, or with no docs `_Unit`, on the C++ kernel."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, docs: Tensor | None, kernel: Any) -> Tensor:
        ctx.save_for_backward(query, docs)
        ctx.kernel = kernel
        result: Tensor = kernel.cosines(query, docs)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, docs = ctx.saved_tensors
        gradients = ctx.kernel.cosine_gradients(query, docs, upstream, ctx.needs_input_grad)
        return *ops.first_order(gradients, query, docs, upstream), None


def _kernel(*tensors: Tensor) -> Backend | None:
    """The CPU backend, if it is built and can take these rows."""
    if not (tensors[-1].is_cpu and ops.are_plain(*tensors) and tensors[-1].numel()):
        return None
    backend = backends.load("cpu")
    return None if isinstance(backend, str) else backend


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _dots(query: Tensor, docs: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or docs.shape[1] == 1:
        return (query * docs).sum(2, keepdim=True)
    return _product(query, docs.mT).mT


def rows(x: Tensor, normalize: bool, dtype: torch.dtype) -> Tensor:
    """The rows as the kernels multiply them."""
    x = _cast(x, dtype)
    if normalize and (kernel := _kernel(x)):
        x = _Fused.apply(x, None, kernel)
    elif normalize:
        x = x / _divisor(x) if torch.compiler.is_compiling() else _Unit.apply(x)
    return x


def paired(query: Tensor, doc: Tensor, normalize: bool, dtype: torch.dtype) -> Tensor:
    """Each query's similarity with its own docs: [M] for [M, D], and [M, K] for [M, K, D]."""
    query, doc = _cast(query, dtype), _cast(doc, dtype)
    if normalize and (kernel := _kernel(query, doc)):
        similarity: Tensor = _Fused.apply(query, doc, kernel)
        return similarity
    query, docs = query.unsqueeze(1), doc.unsqueeze(1) if doc.ndim == 2 else doc
    if not normalize:
        similarity = _dots(query, docs)
    elif torch.compiler.is_compiling():
        similarity = _dots(query, docs) / _divisor(query) / _divisor(docs)
    else:
        similarity = _Cosine.apply(query, docs)
    return similarity.reshape(doc.shape[:-1])


def head(x: Tensor, n: int) -> Tensor:
    """x[:n], whose backward would copy even the whole. Compiled, the test would add a guard."""
    return x if not torch.compiler.is_compiling() and x.shape[0] == n else x[:n]


def unpadded(negatives: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes what the mask leaves out, so that padding may hold anything."""
    return negatives if mask is None else torch.where(mask[..., None], negatives, 0)


def log_sum(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """logsumexp over the last dimension. An empty set gives -inf and, unlike torch's, no NaN."""
    if mask is not None:
        logits = torch.where(mask, logits, -torch.inf)
    empty = (logits == -torch.inf).all(-1)
    return torch.where(empty, -torch.inf, torch.where(empty[..., None], 0, logits).logsumexp(-1))


def merge(a: Tensor | None, b: Tensor) -> Tensor:
    """logaddexp of two sets' log-sums, either of which may be empty."""
    if a is None:
        return b
    empty = a == -torch.inf
    return torch.where(empty, b, torch.logaddexp(torch.where(empty, 0, a), b))

"""From the arguments that every in-batch loss shares to one checked `Problem`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpsloss.backends.contract import Problem, compute_dtype
from fpsloss.losses import checks, linear, scaling, weighting
from fpsloss.losses.world import ALONE, Group, World, join


class Arguments(NamedTuple):
    """As `fps_loss` takes them."""

    query: Tensor
    doc: Tensor
    scale: float | Tensor | None = None
    temperature: float | Tensor | None = None
    normalize: bool = True
    symmetric: bool = False
    bias: float | Tensor | None = None
    log_q: Tensor | None = None
    relevance: Tensor | None = None
    weights: Tensor | None = None
    targets: Tensor | None = None
    doc_ids: Tensor | None = None
    query_ids: Tensor | None = None
    negatives: Tensor | None = None
    negative_mask: Tensor | None = None
    reduction: str = "mean"
    backend: str = "auto"


class Batch(NamedTuple):
    problem: Problem  # its bias is the columns' `bias - log_q`
    scalar_bias: Tensor | None
    weights: Tensor | None


def check(a: Arguments, shard: bool = False) -> Batch:
    """A rank's `shard` may be empty."""
    checks.flag("normalize", a.normalize)
    checks.flag("symmetric", a.symmetric)
    checks.reduction(a.reduction)
    checks.backend(a.backend)
    query, doc, targets, doc_ids, query_ids = a.query, a.doc, a.targets, a.doc_ids, a.query_ids
    checks.embeddings(query, doc, shard)
    m, n, dtype = query.shape[0], doc.shape[0], compute_dtype(query, doc)

    if targets is not None:
        targets = _targets(targets, query, n, a.symmetric, query_ids)
    elif n < m:
        raise ValueError(
            f"doc must have a row for each query unless targets is given; "
            f"got {m} queries and {n} docs"
        )
    row_doc_ids = None
    if doc_ids is not None:
        doc_ids = checks.integers("doc_ids", doc_ids, n, "doc", query)
        row_doc_ids = doc_ids[:m] if targets is None else doc_ids[targets]
    if query_ids is not None:
        query_ids = checks.integers("query_ids", query_ids, m, "query", query)
    if a.negatives is not None:
        checks.negatives(a.negatives, query)
        checks.negative_mask(a.negative_mask, a.negatives)
    elif a.negative_mask is not None:
        raise ValueError("negative_mask was given without negatives")

    column_bias, scalar_bias = _biases(a.bias, a.log_q, query, n, dtype)
    problem = Problem(
        query,
        doc,
        scaling.resolve(a.scale, a.temperature, scaling.default(a.normalize), query, dtype),
        column_bias,
        targets,
        row_doc_ids,
        doc_ids,
        query_ids,
        query_ids,
        None,
        a.normalize,
        m if a.symmetric else 0,
        linear.autocast_dtype(query),
    )
    return Batch(problem, scalar_bias, weighting.resolve(a.weights, a.relevance, query, dtype))


def gather(
    arguments: Arguments,
    group: "Group | None",
    options: Mapping[str, Any],
    check_options: Callable[[], None] = lambda: None,
) -> tuple[World, Batch]:
    """`check`, on every rank of `group` if there is one. Their `options` must be equal too."""

    def check_all() -> Batch:
        batch = check(arguments, shard=group is not None)
        check_options()
        return batch

    if group is None:
        return ALONE, check_all()
    world, batch = join(group, {**options, **arguments._asdict()}, check_all)
    # A capped scale goes by its gradient's sign, which must be the global one.
    batch = batch._replace(problem=batch.problem._replace(scale=world.shared(batch.problem.scale)))
    # A bias of shape [1] is a column on a rank with one doc, and a scalar on the others.
    return world, with_column_bias(batch) if world.column_bias else batch


def with_column_bias(batch: Batch) -> Batch:
    """Moves a scalar bias into the columns."""
    problem, scalar, weights = batch
    if scalar is None:
        return batch
    columns = problem.empty(problem.doc.shape[0]).zero_() if problem.bias is None else problem.bias
    return Batch(problem._replace(bias=columns + scalar), None, weights)


def of_positives(x: Tensor, problem: Problem) -> Tensor:
    """The entries of `x`, which has one for each doc, that belong to the rows' positives."""
    if problem.targets is None:
        return linear.head(x, problem.query.shape[0])
    if x.ndim == 1:
        return of_positives(x[:, None], problem)[:, 0]
    return torch.nn.functional.embedding(problem.targets, x)  # its backward is repeatable


def _targets(
    targets: Tensor, query: Tensor, n: int, symmetric: bool, query_ids: Tensor | None
) -> Tensor:
    if symmetric or query_ids is not None:
        other = "symmetric=True" if symmetric else "query_ids"
        raise ValueError(f"targets cannot be combined with {other}, which pairs row i with doc i")
    targets = checks.integers("targets", targets, query.shape[0], "query", query)
    if n == 0 and query.shape[0]:
        raise ValueError("targets must be rows of doc, which is empty")
    inside = targets.clamp(0, n - 1)  # an asynchronous check cannot stop later reads
    rule = "rows of doc" if torch.compiler.is_compiling() else f"rows of doc, in [0, {n})"
    checks.values("targets", targets, inside == targets, rule)
    return inside


def _biases(
    bias: float | Tensor | None, log_q: Tensor | None, query: Tensor, n: int, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """The [N] vector added to the logits, and a scalar bias."""
    columns = scalar = None
    if isinstance(bias, Tensor) and (bias.numel() != 1 or bias.shape == (n,)):
        columns = checks.vector("bias", bias, n, "doc", query).to(dtype)
    elif bias is not None:
        scalar = checks.scalar("bias", bias, query, dtype)
    if log_q is not None:
        log_q = checks.vector("log_q", log_q, n, "doc", query).to(dtype)
        columns = -log_q if columns is None else columns - log_q
    return columns, scalar

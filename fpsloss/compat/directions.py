"""The loss of sentence-transformers' MultipleNegativesRankingLoss, from embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fpsloss.backends.contract import Problem
from fpsloss.backends.rows import row_losses
from fpsloss.losses import linear, ring, softmax, weighting
from fpsloss.losses.batch import Arguments, gather
from fpsloss.losses.world import Group, World


class Settings(NamedTuple):
    scale: float | Tensor
    normalize: bool
    directions: tuple[str, ...]
    partition_mode: str
    # Hardness adds strength * similarity to a negative's logit, with no gradient through it.
    in_batch_hardness: float
    own_hardness: float


def loss(embeddings: Sequence[Tensor], s: Settings, group: "Group | None") -> Tensor:
    """`embeddings` are [M, D] each: the anchors, the positives, then columns of hard negatives."""
    query, *docs = embeddings
    backward = "doc_to_query" in s.directions
    # A bad column waits for `gather`, which raises on every rank.
    alike = all(x.shape == query.shape and x.device == query.device for x in docs)
    doc = embeddings[-1] if len(docs) < 2 or not alike else torch.cat(docs)
    a = Arguments(query, doc, s.scale, None, s.normalize, backward and not s.in_batch_hardness)

    def check_columns() -> None:
        if not docs:
            raise ValueError("the loss needs at least 2 columns, anchors and positives; got 1")
        if not alike:
            got = ", ".join(f"{list(x.shape)} on {x.device}" for x in embeddings)
            raise ValueError(f"every column must have the same shape and device; got {got}")

    world, batch = gather(a, group, {**s._asdict(), "columns": len(docs)}, check_columns)
    p = batch.problem
    weights = weighting.spread(None, "mean", p.dtype, doc.device, world)

    outside = None
    if "query_to_query" in s.directions:
        outside = _negatives(p, query, query, world.over_queries())
    if "doc_to_doc" in s.directions:
        others = _negatives(_without_own_docs(p, len(docs), world), docs[0], doc, world)
        outside = linear.merge(outside, others)
    if len(docs) > 1 and s.own_hardness != s.in_batch_hardness:
        p = _without_own_docs(p, len(docs), world)
        own = torch.stack([linear.paired(query, x, p.normalize, p.dtype) for x in docs[1:]], 1)
        outside = linear.merge(
            outside, linear.log_sum(own * p.scale + own.detach() * s.own_hardness)
        )

    joint = backward and s.partition_mode == "joint"
    if not joint and not s.in_batch_hardness:
        return softmax.cross_entropy(p, weights, softmax.Outside(outside), a, world)
    if s.in_batch_hardness:
        pos, neg = _hardened(p, s, world)
        col_neg = (
            _negatives(batch.problem, docs[0], query, world.over_queries()) if backward else None
        )
    else:
        pos, neg, col_neg = ring.scores(p, a.backend, world, symmetric=True)
    neg = linear.merge(outside, neg)
    if joint:  # both directions hold the positive, so its second copy is a negative
        neg = linear.merge(linear.merge(col_neg, pos), neg)
    losses = row_losses(pos, neg, weights)
    if col_neg is not None and not joint:
        losses = (losses + row_losses(pos, col_neg, weights)) / 2
    return weighting.collect(losses, weights, "mean")


def _negatives(p: Problem, rows: Tensor, columns: Tensor, world: World) -> Tensor:
    """Log-sum-exp of each row against all columns but its own."""
    return ring.scores(linear.between(p, rows, columns), "auto", world).neg


def _without_own_docs(p: Problem, columns: int, world: World) -> Problem:
    ids = torch.arange(p.query.shape[0], device=p.query.device) + sum(world.queries[: world.rank])
    return p._replace(row_doc_ids=ids, col_doc_ids=ids.repeat(columns))


def _hardened(p: Problem, s: Settings, world: World) -> tuple[Tensor, Tensor]:
    """The negatives' logits have the value of a larger scale, and the gradient of the plain one."""
    plain = p.scale.detach()
    ratio = plain / (plain + s.in_batch_hardness)
    harder = p.scale / ratio  # not a sum, or `ratio` below would shrink the scale's gradient too
    pos, neg, _ = ring.scores(p._replace(scale=harder), "auto", world)
    value = neg.detach()
    return pos * ratio, torch.where(value.isfinite(), value + (neg - value) * ratio, value)

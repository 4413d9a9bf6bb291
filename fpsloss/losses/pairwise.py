"""Losses over a row's own docs, one pair at a time: pairwise cross-entropy, triplet and cosine."""

from collections.abc import Callable

import torch
from torch import Tensor

from fpsloss.backends.contract import compute_dtype
from fpsloss.backends.rows import row_losses
from fpsloss.losses import checks, linear, scaling, weighting


def _ranking_loss(
    pair_losses: Callable[[Tensor, Tensor], Tensor],
    query: Tensor,
    doc: Tensor,
    negatives: Tensor,
    normalize: bool,
    mask: Tensor | None,
    relevance: Tensor | None,
    weights: Tensor | None,
    reduction: str,
) -> Tensor:
    """A row's loss is the mean over its negatives of `pair_losses([M, 1] pos, [M, K] neg)`."""
    checks.flag("normalize", normalize)
    checks.reduction(reduction)
    checks.pairs(query, doc)
    checks.negatives(negatives, query, flat="M")
    checks.negative_mask(mask, negatives)
    if negatives.ndim == 2:
        negatives, mask = negatives[:, None], None if mask is None else mask[:, None]
    dtype = torch.promote_types(compute_dtype(query, doc), negatives.dtype)
    weights = weighting.resolve(weights, relevance, query, dtype)
    query, doc, negatives = (weighting.drop(x, weights) for x in (query, doc, negatives))

    pos = linear.paired(query, doc, normalize, dtype)
    neg = linear.paired(query, linear.unpadded(negatives, mask), normalize, dtype)
    losses = pair_losses(pos[:, None], neg)
    if mask is None:
        losses = losses.sum(1) / max(negatives.shape[1], 1)
    else:
        losses = torch.where(mask, losses, 0).sum(1) / mask.sum(1).clamp(min=1)
    return weighting.reduce(losses, weights, reduction)


def pair_ce_loss(
    query: Tensor,
    doc: Tensor,
    negatives: Tensor,
    *,
    scale: float | Tensor | None = None,
    temperature: float | Tensor | None = None,
    normalize: bool = True,
    negative_mask: Tensor | None = None,
    relevance: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-log sigmoid(scale * (R(query, doc) - R(query, negative))), as in RankNet and BPR.

    Args:
        query: [M, D].
        doc: [M, D], each query's positive.
        negatives: [M, D], or [M, K, D]; a row's loss is then the mean over its negatives.
        scale: 1 by default.
        negative_mask: [M] or [M, K] bool, True for a real negative. A row with none has loss 0.

    The other arguments and the result are those of `fps_loss`.
    """

    def pair_losses(pos: Tensor, neg: Tensor) -> Tensor:
        factor = scaling.resolve(scale, temperature, 1.0, query, pos.dtype)
        return row_losses(pos * factor, neg * factor, None)

    return _ranking_loss(
        pair_losses, query, doc, negatives, normalize, negative_mask, relevance, weights, reduction
    )


def triplet_loss(
    query: Tensor,
    doc: Tensor,
    negatives: Tensor,
    *,
    margin: float = 0.2,
    normalize: bool = True,
    negative_mask: Tensor | None = None,
    relevance: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin - R(query, doc) + R(query, negative)), with `pair_ce_loss`'s arguments."""
    checks.finite("margin", margin)

    def pair_losses(pos: Tensor, neg: Tensor) -> Tensor:
        return (neg - pos + margin).relu()  # `margin - pos` would compile anew for each margin

    return _ranking_loss(
        pair_losses, query, doc, negatives, normalize, negative_mask, relevance, weights, reduction
    )


def cosine_loss(
    query: Tensor,
    doc: Tensor,
    *,
    relevance: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """(1 - cos(query, doc))^2 for two [M, D] tensors. It has no negatives."""
    checks.reduction(reduction)
    checks.pairs(query, doc)
    dtype = compute_dtype(query, doc)
    weights = weighting.resolve(weights, relevance, query, dtype)
    query, doc = weighting.drop(query, weights), weighting.drop(doc, weights)
    losses = (1 - linear.paired(query, doc, True, dtype)).square()
    return weighting.reduce(losses, weights, reduction)


class PairCELoss(scaling.ScaledLoss):
    """`pair_ce_loss` with its static options held. The scale is as in `FPSLoss`, 1 by default."""

    def __init__(
        self,
        scale: float | None = None,
        temperature: float | None = None,
        learnable_scale: bool = False,
        max_scale: float | None = 100.0,
        *,
        normalize: bool = True,
        reduction: str = "mean",
    ) -> None:
        scale = 1.0 if scale is None and temperature is None else scale
        super().__init__(scale, temperature, learnable_scale, max_scale, normalize, reduction)

    def forward(
        self,
        query: Tensor,
        doc: Tensor,
        negatives: Tensor,
        *,
        negative_mask: Tensor | None = None,
        relevance: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        return pair_ce_loss(
            query,
            doc,
            negatives,
            scale=self.scale,
            normalize=self.normalize,
            negative_mask=negative_mask,
            relevance=relevance,
            weights=weights,
            reduction=self.reduction,
        )


class TripletLoss(torch.nn.Module):
    """`triplet_loss` with its static options held."""

    def __init__(
        self, margin: float = 0.2, *, normalize: bool = True, reduction: str = "mean"
    ) -> None:
        super().__init__()
        checks.finite("margin", margin)
        checks.flag("normalize", normalize)
        checks.reduction(reduction)
        self.margin, self.normalize, self.reduction = margin, normalize, reduction

    def forward(
        self,
        query: Tensor,
        doc: Tensor,
        negatives: Tensor,
        *,
        negative_mask: Tensor | None = None,
        relevance: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        return triplet_loss(
            query,
            doc,
            negatives,
            margin=self.margin,
            normalize=self.normalize,
            negative_mask=negative_mask,
            relevance=relevance,
            weights=weights,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return f"margin={self.margin:g}, normalize={self.normalize}, reduction={self.reduction!r}"


class CosineLoss(torch.nn.Module):
    """`cosine_loss` with its reduction held."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        checks.reduction(reduction)
        self.reduction = reduction

    def forward(
        self,
        query: Tensor,
        doc: Tensor,
        *,
        relevance: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        return cosine_loss(
            query, doc, relevance=relevance, weights=weights, reduction=self.reduction
        )

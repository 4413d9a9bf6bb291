"""The sampled softmax: one positive against given negatives, and none from the batch."""

import torch
from torch import Tensor

from fpsloss import ops
from fpsloss.backends.contract import Problem, compute_dtype
from fpsloss.backends.rows import row_losses
from fpsloss.losses import checks, linear, scaling, weighting


def softmax_loss(
    query: Tensor,
    doc: Tensor,
    negatives: Tensor,
    *,
    scale: float | Tensor | None = None,
    temperature: float | Tensor | None = None,
    normalize: bool = True,
    negative_mask: Tensor | None = None,
    log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    doc_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    relevance: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Cross-entropy of each query's positive among sampled negatives.

    Args:
        query: [M, D].
        doc: [M, D], each query's positive. It is no negative of any other row.
        negatives: [M, K, D], each row's own; or [K, D], a pool that all rows share.
        negative_mask: [M, K] or [K] bool, True for a real negative.
        log_q: [M], subtracted from each positive's logit.
        negative_log_q: [M, K] or [K], subtracted from each negative's.
        doc_ids: [M] integers, given with `negative_ids`.
        negative_ids: [M, K] or [K] integers. A negative with the positive's id leaves the softmax.

    The other arguments and the result are those of `fps_loss`.
    """
    checks.flag("normalize", normalize)
    checks.reduction(reduction)
    checks.backend(backend)
    checks.pairs(query, doc)
    checks.negatives(negatives, query, flat="K")
    checks.negative_mask(negative_mask, negatives)
    m, dtype = query.shape[0], torch.promote_types(compute_dtype(query, doc), negatives.dtype)
    if (doc_ids is None) != (negative_ids is None):
        raise ValueError("give both doc_ids and negative_ids, or neither")
    if doc_ids is not None and negative_ids is not None:
        doc_ids = checks.integers("doc_ids", doc_ids, m, "query", query)
        checks.per_negative("negative_ids", negative_ids, negatives)
        negative_ids = checks.int64("negative_ids", negative_ids)
    scale = scaling.resolve(scale, temperature, scaling.default(normalize), query, dtype)
    weights = weighting.resolve(weights, relevance, query, dtype)
    query, doc = weighting.drop(query, weights), weighting.drop(doc, weights)
    negatives = linear.unpadded(negatives, negative_mask)

    pos = linear.paired(query, doc, normalize, dtype) * scale
    if log_q is not None:
        pos = pos - weighting.drop(checks.vector("log_q", log_q, m, "query", query), weights)
        pos = pos.to(dtype)
    bias = None
    if negative_log_q is not None:
        bias = -checks.per_negative("negative_log_q", negative_log_q, negatives).to(dtype)
    if negative_mask is not None:
        kept = pos.new_zeros(()) if bias is None else bias
        bias = torch.where(negative_mask, kept, -torch.inf)

    if negatives.ndim == 3:
        logits = linear.paired(query, weighting.drop(negatives, weights), normalize, dtype) * scale
        logits = logits if bias is None else logits + weighting.drop(bias, weights)
        other = (
            None if doc_ids is None or negative_ids is None else negative_ids != doc_ids[:, None]
        )
        neg = linear.log_sum(logits, other)
    elif negatives.shape[0] == 0:
        neg = negatives.sum().to(dtype) - torch.full_like(pos, torch.inf)
    else:
        elsewhere = torch.full((m,), -1, device=query.device)
        problem = Problem(query, doc, scale, bias, elsewhere, doc_ids, negative_ids)
        problem = problem._replace(normalize=normalize, autocast=linear.autocast_dtype(query))
        neg = ops.scores(linear.between(problem, query, negatives), backend).neg
    return weighting.reduce(row_losses(pos, neg, None), weights, reduction)


class SoftmaxLoss(scaling.ScaledLoss):
    """`softmax_loss` with its static options held. The scale is as in `FPSLoss`."""

    def __init__(
        self,
        scale: float | None = None,
        temperature: float | None = None,
        learnable_scale: bool = False,
        max_scale: float | None = 100.0,
        *,
        normalize: bool = True,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__(scale, temperature, learnable_scale, max_scale, normalize, reduction)
        checks.backend(backend)
        self.backend = backend

    def forward(
        self, query: Tensor, doc: Tensor, negatives: Tensor, **batch: Tensor | None
    ) -> Tensor:
        """`batch` holds `softmax_loss`'s per-row and per-negative tensors."""
        return softmax_loss(
            query,
            doc,
            negatives,
            scale=self.scale,
            temperature=None,
            normalize=self.normalize,
            reduction=self.reduction,
            backend=self.backend,
            **batch,
        )

"""A batch's loss, by any of the library's losses."""

from typing import Any

from torch import Tensor, nn

from fpsloss import CosineLoss, FPSLoss, PairCELoss, SigmoidLoss, SoftmaxLoss, TripletLoss
from fpsloss.twotower import ranks
from fpsloss.twotower.batches import Batch
from fpsloss.twotower.config import LossConfig
from fpsloss.twotower.model import TwoTower


def _takes_scoring_vectors(config: LossConfig) -> bool:
    """FPS takes a prior as a bias, and keeps its fused normalization."""
    return bool(config.prior) and config.name != "fps"


def _module(config: LossConfig) -> nn.Module:
    normalize = config.similarity == "cosine" and not _takes_scoring_vectors(config)
    if config.name == "cosine":
        return CosineLoss()
    if config.name == "triplet":
        return TripletLoss(config.margin, normalize=normalize)
    kinds = {"fps": FPSLoss, "sigmoid": SigmoidLoss, "softmax": SoftmaxLoss, "pair_ce": PairCELoss}
    options: dict[str, Any] = {"normalize": normalize}
    if config.in_batch:
        options["group"] = ranks.group()
    cap = max(100.0, config.scale or 0)
    module: nn.Module = kinds[config.name](
        config.scale, None, config.learnable_scale, cap, **options
    )
    return module


class Objective(nn.Module):
    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config, self.loss = config, _module(config)

    def forward(self, query: Tensor, doc: Tensor, batch: Batch, model: TwoTower) -> Tensor:
        config, m = self.config, len(batch.queries)
        if batch.picks is not None:
            query = query.flatten(0, 1).index_select(0, batch.picks)
        penalty = None
        if config.norm_penalty:
            squares = query.float().square().sum() / m + doc.float().square().sum() / len(doc)
            penalty = config.norm_penalty * squares
        options: dict[str, Any] = {}
        if _takes_scoring_vectors(config):
            query, doc = model.scoring("query", query), model.scoring("doc", doc, batch.docs)
        elif model.prior is not None:
            options["bias"] = model.prior[batch.docs] * self.loss.scale  # type: ignore[operator]
        if config.in_batch:
            options |= {"log_q": batch.log_q} if config.log_q and config.name == "fps" else {}
            if config.mask_duplicates:
                options |= {"doc_ids": batch.docs, "query_ids": batch.queries}
            loss: Tensor = self.loss(query, doc, **options)
        elif config.name == "cosine":
            loss = self.loss(query, doc[:m])
        else:
            if config.mask_duplicates:
                options["negative_mask"] = batch.docs[m:].view(m, -1) != batch.docs[:m, None]
            if config.log_q and config.name == "softmax":
                options |= {"log_q": batch.log_q[:m], "negative_log_q": batch.log_q[m:].view(m, -1)}
            positives, negatives = doc.split([m, len(doc) - m])
            loss = self.loss(query, positives, negatives.unflatten(0, (m, -1)), **options)
        return loss if penalty is None else loss + penalty

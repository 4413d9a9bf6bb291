"""Each row's loss from its two scores, in plain torch."""

import torch
from torch import Tensor


def row_losses(pos: Tensor, neg: Tensor, weights: Tensor | None) -> Tensor:
    """weights * softplus(neg - pos). A row of weight 0 gives 0, and so does its gradient."""
    margin = neg - pos
    if weights is not None:
        # A finite margin stays, for the weight's own gradient.
        margin = torch.where((weights != 0) | margin.isfinite(), margin, -torch.inf)
    # The default threshold, 20, would cut off digits that fp64 still has.
    losses = torch.nn.functional.softplus(margin, threshold=40.0)
    return losses if weights is None else losses * weights

"""Exact nearest neighbours, a block of queries at a time."""

import torch
from torch import Tensor

from fpsloss.twotower.data import Interactions

BLOCK_SCORES = 1 << 24


def top_k(query: Tensor, doc: Tensor, k: int, seen: Interactions) -> tuple[Tensor, Tensor]:
    """[queries, k] scores and docs, best first, of those not seen. Unfilled places are -inf, -1."""
    scores = query.new_full((len(query), k), -torch.inf)
    docs = torch.empty(len(query), k, dtype=torch.int64)
    seen = seen[seen.queries.argsort()]
    height, filled = max(BLOCK_SCORES // len(doc), 1), min(k, len(doc))
    for first in range(0, len(query), height):
        rows = slice(first, first + height)
        block = query[rows] @ doc.T
        own = slice(*torch.searchsorted(seen.queries, torch.tensor([rows.start, rows.stop])))
        block[seen.queries[own] - first, seen.docs[own]] = -torch.inf
        scores[rows, :filled], docs[rows, :filled] = block.topk(filled)
    return scores, docs.masked_fill_(scores == -torch.inf, -1)

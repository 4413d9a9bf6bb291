"""Ranking quality over all docs, with each query's training docs left out."""

import torch
from torch import Tensor

from fpsloss.twotower.data import Interactions
from fpsloss.twotower.search import top_k


def recall(query: Tensor, doc: Tensor, k: int, seen: Interactions, held_out: Interactions) -> float:
    """The share of a query's held-out docs in its top k, averaged over queries that have any."""
    scores, docs = top_k(query, doc, k + 1, seen)
    # A doc that ties with one outside the top k is not counted, so ties never flatter.
    ahead = scores[:, :k] > scores[:, k:]
    wanted = (held_out.queries * len(doc) + held_out.docs).unique()
    offered = torch.arange(len(query))[:, None] * len(doc) + docs[:, :k]
    hits = (torch.isin(offered, wanted) & ahead).sum(1)
    counts = torch.bincount(wanted // len(doc), minlength=len(query))
    return float((hits / counts)[counts > 0].mean())


def popularity(data: Interactions) -> tuple[Tensor, Tensor]:
    """Vectors that score each doc by its count for everyone: the baseline."""
    return torch.ones(len(data.query_ids), 1), data.doc_counts()[:, None].float()

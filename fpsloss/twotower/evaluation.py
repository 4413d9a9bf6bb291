"""Ranking quality over all docs, with each query's seen docs left out."""

import torch
from torch import Tensor

from fpsloss.twotower.ragged import Ragged
from fpsloss.twotower.search import top_k

METRICS = "recall", "ndcg", "mrr", "coverage"


def ranking_metrics(
    query: Tensor, doc: Tensor, k: int, seen: Ragged | None, wanted: Ragged
) -> dict[str, float]:
    """Means over the queries that want anything, and the share of docs in some top k.

    `seen` and `wanted` have a list for each query. A wanted doc past `len(doc)` is a miss.
    Ties never flatter: a hit comes after its equals, and counts only if all of them fit in k.
    """
    (rows,) = wanted.lengths().nonzero(as_tuple=True)
    if not len(rows):
        raise ValueError("no query has a wanted doc")
    found = top_k(query[rows], doc, min(k, len(doc)) + 1, None if seen is None else seen[rows])
    return metrics_of(*found, wanted[rows], k, len(doc))


def metrics_of(
    scores: Tensor, docs: Tensor, wanted: Ragged, k: int, doc_count: int
) -> dict[str, float]:
    """From a `top_k` one deeper than min(k, doc_count), which shows a tie at the cut.

    Every query wants some doc.
    """
    width, depth = max(doc_count, int(wanted.values.max()) + 1), docs.shape[1] - 1
    pairs = (wanted.owners() * width + wanted.values).unique()
    counts = torch.bincount(pairs // width)

    scores, docs, beyond = scores[:, :depth], docs[:, :depth], scores[:, depth:]
    hits = torch.isin(torch.arange(len(docs))[:, None] * width + docs, pairs) & (scores > beyond)
    tie = (scores.diff(prepend=scores[:, :1]) != 0).cumsum(1)
    hits = hits.gather(1, (2 * tie + hits).argsort(1)).double()

    places = torch.arange(1, max(depth, min(k, int(counts.max()))) + 1, dtype=torch.float64)
    gains = 1 / (places + 1).log2()
    ideal = gains.cumsum(0)[counts.clamp(max=len(gains)) - 1]
    return {
        "recall": float((hits.sum(1) / counts).mean()),
        "ndcg": float((hits @ gains[:depth] / ideal).mean()),
        "mrr": float((hits / places[:depth]).amax(1).mean()),
        "coverage": len(docs[docs >= 0].unique()) / doc_count,
    }


def popularity(counts: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """Vectors that score each doc by its count for everyone: the baseline."""
    return torch.ones(queries, 1), counts[:, None].float()


def pearson(x: Tensor, y: Tensor) -> float | None:
    """None where either is constant."""
    if len(x) < 2:
        return None
    value = torch.stack([x.double().cpu(), y.double().cpu()]).corrcoef()[0, 1]
    return float(value) if value.isfinite() else None

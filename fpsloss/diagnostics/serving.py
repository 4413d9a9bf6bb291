"""What the norms do to the top k: dot products beside cosines."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fpsloss.losses.linear import rows
from fpsloss.twotower.evaluation import metrics_of
from fpsloss.twotower.ragged import Ragged
from fpsloss.twotower.search import top_k, with_prior

HEAD = 0.1  # of the docs, the most popular
QUERIES = 5000


@dataclass(frozen=True)
class Ranking:
    head_share: float  # of the places in the top k
    coverage: float  # the share of docs in some top k
    recall: float | None


@dataclass(frozen=True)
class Serving:
    k: int
    queries: int
    docs_as_queries: bool
    head_docs: int
    head_interactions: float  # the head's share of the counts
    overlap: float  # the share of dot's top k that is in cosine's too
    dot: Ranking
    cosine: Ranking


def head(counts: Tensor) -> Tensor:
    """[docs] bool. Docs of one count stay on one side."""
    cut = counts.kthvalue(len(counts) - int(HEAD * len(counts))).values
    return counts > cut if cut < counts.max() else counts == cut


def compare(
    doc: Tensor,
    counts: Tensor,
    k: int,
    query: Tensor | None,
    seen: Ragged | None,
    wanted: Ragged | None,
    priors: Mapping[str, Tensor],
) -> tuple[Serving, Tensor]:
    """On a fixed sample of the queries. Also [2, docs], each doc's places by dot and by cosine."""
    asking = doc if query is None else query
    usable = asking.any(1) if wanted is None else wanted.lengths() > 0
    (chosen,) = usable.nonzero(as_tuple=True)
    order = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))
    chosen = chosen[order[:QUERIES]]
    if query is None:
        seen = Ragged.from_lengths(chosen, torch.ones_like(chosen))  # a doc's own row
    elif seen is not None:
        seen = seen[chosen]
    wanted = None if wanted is None else wanted[chosen]

    popular, k, rankings, lists, places = head(counts), min(k, len(doc)), [], [], []
    for name in "dot", "cosine":
        left, right = (rows(x, name == "cosine", torch.float32) for x in (asking[chosen], doc))
        if name in priors:
            left, right = with_prior(left), with_prior(right, priors[name].float())
        scores, found = top_k(left, right, k + 1, seen)
        quality = None if wanted is None else metrics_of(scores, found, wanted, k, len(doc))
        best = found[:, :k]
        shown = torch.bincount(best[best >= 0], minlength=len(doc))
        share = int(shown[popular].sum()) / max(int(shown.sum()), 1)
        coverage = int(shown.count_nonzero()) / len(doc)
        rankings.append(Ranking(share, coverage, None if quality is None else quality["recall"]))
        lists.append((torch.arange(len(best))[:, None] * len(doc) + best)[best >= 0])
        places.append(shown)
    overlap = int(torch.isin(lists[0], lists[1]).sum()) / max(len(lists[0]), 1)
    in_head = int(popular.sum()), float(counts[popular].sum() / counts.sum())
    return Serving(k, len(chosen), query is None, *in_head, overlap, *rankings), torch.stack(places)

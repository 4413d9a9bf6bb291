"""Exact nearest neighbours by dot product, a tile of scores at a time."""

import torch
from torch import Tensor

from fpsloss.twotower.ragged import Ragged

TILE = {"cpu": (256, 1 << 14)}  # queries, docs
GPU_TILE = 2048, 1 << 15
GROUP = 32


def with_prior(vectors: Tensor, prior: Tensor | None = None) -> Tensor:
    """One more entry, which adds each doc's `prior` to its dot products. A query's is 1."""
    last = vectors.new_ones(len(vectors)) if prior is None else prior
    return torch.cat([vectors, last[:, None]], 1)


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, unsorted. The k best lie in the k groups of the largest maxima, which are cheap."""
    groups = scores.shape[1] // GROUP
    if groups < 2 * k:
        return scores.topk(min(k, scores.shape[1]), sorted=False)
    maxima = scores[:, : groups * GROUP].unflatten(1, (GROUP, groups)).amax(1)
    members = torch.arange(GROUP, device=scores.device)[:, None] * groups
    places = (maxima.topk(k, sorted=False).indices[:, None] + members).flatten(1)
    rest = torch.arange(groups * GROUP, scores.shape[1], device=scores.device)
    places = torch.cat([places, rest.expand(len(places), -1)], 1)
    values, chosen = scores.gather(1, places).topk(k, sorted=False)
    return values, places.gather(1, chosen)


@torch.no_grad()
def top_k(query: Tensor, doc: Tensor, k: int, seen: Ragged | None = None) -> tuple[Tensor, Tensor]:
    """[queries, k] scores and docs on the CPU, best first. Unfilled places are -inf and -1.

    `seen` has a list for each query: the docs to leave out. One past `len(doc)` is ignored.
    """
    height, width = TILE.get(query.device.type, GPU_TILE)
    scores = torch.empty(len(query), k, dtype=query.dtype)
    docs = torch.empty(len(query), k, dtype=torch.int64)
    space = query.new_empty(min(height, len(query)) * min(width, len(doc)))
    for top in range(0, len(query), height):
        rows = torch.arange(top, min(top + height, len(query)))
        own = None if seen is None else seen[rows].to(query.device)
        owners = None if own is None else own.owners()
        best = query.new_full((len(rows), k), -torch.inf)
        places = torch.full(best.shape, -1, device=query.device)
        for left in range(0, len(doc), width):
            part = doc[left : left + width]
            tile = space[: len(rows) * len(part)].view(len(rows), -1)
            torch.mm(query[top : top + height], part.T, out=tile)
            if own is not None and owners is not None:
                inside = (own.values >= left) & (own.values < left + len(part))
                tile[owners[inside], own.values[inside] - left] = -torch.inf
            values, columns = _best(tile, k)
            best, chosen = torch.cat([best, values], 1).topk(k)
            places = torch.cat([places, columns + left], 1).gather(1, chosen)
        scores[rows], docs[rows] = best.cpu(), places.cpu()
    return scores, docs.masked_fill_(scores == -torch.inf, -1)

"""The bias report: do norms follow popularity, and does it reach the recommendations?"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fpsloss.diagnostics import advice, norms, serving
from fpsloss.diagnostics.probe import lengths
from fpsloss.twotower.errors import InputError
from fpsloss.twotower.evaluation import pearson
from fpsloss.twotower.ragged import Ragged

Similarity = Literal["cosine", "dot"]
Lists = Ragged | Sequence[Sequence[int]]


@dataclass(frozen=True)
class BiasReport:
    docs: int
    dim: int
    similarity: Similarity | None  # the one that training used
    flat: bool  # every norm is the same, so nothing is correlated with it
    pearson: float | None
    spearman: float | None
    fit: norms.Fit | None
    buckets: list[norms.Bucket]
    serving: serving.Serving
    norms: Tensor = field(repr=False)  # [docs]
    counts: Tensor = field(repr=False)
    places: Tensor = field(repr=False)  # [2, docs] how often each is shown: by dot, by cosine

    @property
    def verdict(self) -> str:
        return advice.verdict(self)

    @property
    def advice(self) -> list[str]:
        return advice.steps(self)

    def to_json(self) -> dict[str, Any]:
        found = {key: x for key, x in asdict(self).items() if not isinstance(x, Tensor)}
        return found | {"verdict": self.verdict, "advice": self.advice}

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(f"- {step}" for step in self.advice)])


def bias_report(
    doc: Tensor | ArrayLike,
    counts: Tensor | ArrayLike,
    *,
    query: Tensor | ArrayLike | None = None,
    seen: Lists | None = None,
    wanted: Lists | None = None,
    k: int = 20,
    similarity: Similarity | None = None,
    prior: Tensor | ArrayLike | None = None,
) -> BiasReport:
    """Measures how far the norms of `doc` follow `counts`, and what that does to the top k.

    Args:
        doc: [N, D] embeddings, before any normalization.
        counts: [N] each doc's training interactions.
        query: [Q, D]. Without them, docs ask for other docs.
        seen: for each query, the rows of `doc` to leave out of its top k.
        wanted: for each query, its held-out rows of `doc`, for recall. A row past N is a miss.
        similarity: what the model was trained with, which the advice takes into account.
        prior: [N] what the model adds to each doc's `similarity`.
    """
    doc, counts = _tensor(doc, "doc", 2), _tensor(counts, "counts", 1)
    if len(doc) < 2 or len(counts) != len(doc):
        raise InputError(
            f"give two or more docs, and a count for each; got {len(doc)} and {len(counts)}"
        )
    if counts.min() < 0 or not counts.any():
        raise InputError("counts must be 0 or more, and not all 0")
    if k < 1:
        raise InputError(f"k must be at least 1; got {k}")
    if similarity not in ("cosine", "dot", None):
        raise InputError(f"similarity must be 'cosine' or 'dot'; got {similarity!r}")
    priors: dict[str, Tensor] = {}
    if prior is not None:
        prior = _tensor(prior, "prior", 1)
        if similarity is None or len(prior) != len(doc):
            raise InputError("a prior needs an entry for each doc, and the similarity it adds to")
        priors[similarity] = prior
    if query is not None:
        query = _tensor(query, "query", 2)
        if query.shape[1] != doc.shape[1]:
            raise InputError(f"queries have {query.shape[1]} dimensions, and docs {doc.shape[1]}")
    seen, wanted = _ragged(seen, "seen", query), _ragged(wanted, "wanted", query)
    if wanted is not None and not len(wanted.values):
        raise InputError("no query has a wanted doc")

    sizes = lengths(doc).double()
    if not sizes.isfinite().all() or not sizes.any():
        raise InputError("the norms of doc are outside fp32's range; did training diverge?")
    flat = norms.is_flat(sizes[sizes > 0])  # a padding row does not make unit vectors raw
    compared, places = serving.compare(doc, counts, k, query, seen, wanted, priors)
    return BiasReport(
        len(doc),
        doc.shape[1],
        similarity,
        flat,
        None if flat else pearson(sizes, counts),
        None if flat else norms.spearman(sizes, counts),
        None if flat else norms.quartic_fit(sizes, counts),
        norms.buckets(sizes, counts),
        compared,
        sizes,
        counts,
        places,
    )


def _tensor(given: Tensor | ArrayLike, name: str, ndim: int) -> Tensor:
    """On the CPU: vectors in fp32, and counts in fp64."""
    x = given.detach() if isinstance(given, Tensor) else torch.tensor(np.ascontiguousarray(given))
    x = x.cpu().to(torch.float32 if ndim == 2 else torch.float64)
    if x.ndim != ndim or not x.numel():
        raise InputError(f"{name} must be {'[N, D]' if ndim == 2 else '[N]'}; got {list(x.shape)}")
    low, high = x.aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise InputError(f"{name}[{int((~x.isfinite()).nonzero()[0, 0])}] is not finite")
    if ndim == 2 and low == high == 0:
        raise InputError(f"{name} is all zeros")
    return x


def _ragged(lists: Lists | None, name: str, query: Tensor | None) -> Ragged | None:
    if lists is None:
        return None
    if query is None or len(lists) != len(query):
        raise InputError(f"{name} needs query, and a list for each of its rows")
    if not isinstance(lists, Ragged):
        values = torch.tensor([int(x) for one in lists for x in one], dtype=torch.int64)
        lists = Ragged.from_lengths(values, torch.tensor([len(one) for one in lists]))
    if (lists.values < 0).any():
        raise InputError(f"{name} holds a negative row")
    return lists.to(torch.device("cpu"))

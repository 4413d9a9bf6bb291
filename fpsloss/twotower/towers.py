"""The model: two towers that never see each other's input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class IdTower(nn.Embedding):
    """One learned vector for each id."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)


class TwoTower(nn.Module):
    def __init__(self, query: nn.Module, doc: nn.Module) -> None:
        super().__init__()
        self.query, self.doc = query, doc

    def forward(self, queries: Tensor, docs: Tensor) -> tuple[Tensor, Tensor]:
        return self.query(queries), self.doc(docs)

    @torch.no_grad()
    def embed(self, queries: Tensor, docs: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors whose dot product is the cosine that training used."""
        query, doc = self(queries, docs)
        return F.normalize(query), F.normalize(doc)

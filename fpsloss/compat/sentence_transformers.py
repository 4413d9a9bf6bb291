"""Drop-ins for sentence-transformers, which this module imports."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from sentence_transformers.base.losses import gradcache
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import cos_sim, dot_score, pytorch_cos_sim, similarity_fct_name
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from fpsloss.compat import directions
from fpsloss.grad_cache import cached_embed
from fpsloss.losses.world import eagerly

__all__ = ["CachedMultipleNegativesRankingLoss", "MultipleNegativesRankingLoss"]

Features = dict[str, Any]


def _normalizes(similarity_fct: Callable[..., Tensor]) -> bool:
    if similarity_fct in (cos_sim, pytorch_cos_sim, dot_score):
        return similarity_fct is not dot_score
    model = getattr(similarity_fct, "__self__", None)
    name = getattr(model, "similarity_fn_name", None)
    if name in ("cosine", "dot") and getattr(model, "similarity", None) == similarity_fct:
        return bool(name == "cosine")
    raise ValueError(
        f"similarity_fct={similarity_fct_name(similarity_fct)} cannot be fused; "
        f"use sentence_transformers.util.cos_sim or dot_score"
    )


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):  # type: ignore[misc]
    """The original class, with its similarity matrices replaced by fused kernels."""

    def __init__(
        self,
        model: Any,
        scale: float = 20.0,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = cos_sim,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: str = "joint",
        hardness_mode: str | None = None,
        hardness_strength: float = 0.0,
    ) -> None:
        _normalizes(similarity_fct)
        super().__init__(
            model,
            scale=scale,
            similarity_fct=similarity_fct,
            gather_across_devices=gather_across_devices,
            directions=directions,
            partition_mode=partition_mode,
            hardness_mode=hardness_mode,
            hardness_strength=hardness_strength,
        )

    def compute_loss_from_embeddings(
        self, embeddings: list[Tensor], labels: Tensor | None
    ) -> Tensor:
        if not embeddings:
            raise ValueError("the loss needs columns of anchors and positives; got none")
        mode, strength = self.hardness_mode, self.hardness_strength
        settings = directions.Settings(
            self.scale,
            _normalizes(self.similarity_fct),
            tuple(self.directions),
            self.partition_mode,
            strength if mode in ("in_batch_negatives", "all_negatives") else 0.0,
            strength if mode in ("hard_negatives", "all_negatives") else 0.0,
        )
        if self.gather_across_devices and dist.is_available() and dist.is_initialized():
            return eagerly(directions.loss, embeddings, settings, dist.group.WORLD)
        return directions.loss(embeddings, settings, None)


class CachedMultipleNegativesRankingLoss(losses.CachedMultipleNegativesRankingLoss):  # type: ignore[misc]
    """The original class, on `cached_embed` and with the whole batch's loss in one fused call."""

    @functools.wraps(losses.CachedMultipleNegativesRankingLoss.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = {name: getattr(self, name) for name in self._delegated_to_wrapped_loss}
        self.loss = MultipleNegativesRankingLoss(self.model, **options)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        loss = self.loss.compute_loss_from_embeddings([torch.cat(x) for x in reps], labels)
        if with_backward:
            loss.backward()
        return loss.detach() if with_backward else loss

    def forward_cached(
        self, sentence_features: Iterable[Features], labels: Tensor | None = None
    ) -> Tensor:
        columns = self._embed([self._chunks(features) for features in sentence_features])
        if not any(x.requires_grad for x in columns):
            return self.calculate_loss([[x] for x in columns], labels)
        # MatryoshkaLoss wraps calculate_loss, and expects that to run its own backward. This is
        # before any loss scale has acted, so fp16 would underflow.
        columns = tuple(x.float() if x.dtype == torch.float16 else x for x in columns)
        leaves = [x.detach().requires_grad_() for x in columns]
        loss = self.calculate_loss([[x] for x in leaves], labels, with_backward=True)
        for x, leaf in zip(columns, leaves, strict=True):
            assert leaf.grad is not None
            loss = loss + ((x - x.detach()) * leaf.grad).sum()  # adds 0, and that gradient
        return loss

    def _chunks(self, features: Features) -> list[Features]:
        """The library's own cuts, which know of packed text and images, and trim the padding."""
        sizes = self.mini_batch_size, self.mini_batch_num_tokens
        ranges = gradcache._minibatch_ranges(features, *sizes)
        return [gradcache._create_minibatch(features, begin, end) for begin, end in ranges]

    def _embed(self, columns: list[list[Features]]) -> tuple[Tensor, ...]:
        calls = sum(map(len, columns)) * (2 if torch.is_grad_enabled() else 1)
        model, bar = self.model, tqdm(desc="Embed", total=calls, disable=not self.show_progress_bar)

        def tower(chunk: Features) -> Tensor:
            embeddings: Tensor = model(chunk)["sentence_embedding"]
            bar.update()
            if bar.n == calls:
                bar.close()
            return embeddings

        pairs = ((tower, chunks) for chunks in columns)
        return cached_embed(*pairs, chunk_size=None, modules=[model])

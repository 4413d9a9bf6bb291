"""What is timed: a shape, some options, and seeded inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Case:
    m: int
    d: int
    dtype: torch.dtype = torch.float32
    n: int | None = None  # M by default; below M, rows get random targets
    symmetric: bool = False
    masks: bool = False  # doc_ids and, for a softmax, log_q, of Zipf-distributed items
    trained: bool = False  # positives close to their queries, at scale 100
    normalize: bool = True
    reduction: str = "mean"
    sigmoid: bool = False  # SigLIP's loss at its start, or once trained
    autocast: bool = False  # to bf16
    precision: str = "highest"  # torch's float32 matmul precision
    threads: int | None = None

    @property
    def docs(self) -> int:
        return self.m if self.n is None else self.n

    @property
    def scale(self) -> float:
        return 100.0 if self.trained else 10.0 if self.sigmoid else 20.0

    @property
    def label(self) -> str:
        parts = {
            f"M={self.m}": True,
            f"N={self.n}": self.n is not None,
            f"D={self.d}": True,
            str(self.dtype).removeprefix("torch."): True,
            "symmetric": self.symmetric,
            "sigmoid": self.sigmoid,
            "ids" if self.sigmoid else "ids+log_q": self.masks,
            "trained": self.trained,
            "dot": not self.normalize,
            self.reduction: self.reduction != "mean",
            "autocast": self.autocast,
            f"{self.precision} precision": self.precision != "highest",
            f"threads={self.threads}": self.threads is not None,
        }
        return " ".join(part for part, shown in parts.items() if shown)

    @property
    def flops(self) -> float:
        """Of the three products that a forward and backward cannot do without."""
        return 6.0 * self.m * self.docs * self.d

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Torch's global switches, as this case has them."""
        threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
        torch.set_num_threads(self.threads or threads)
        torch.set_float32_matmul_precision(self.precision)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.set_float32_matmul_precision(precision)

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """query, doc, and the options beyond the scale that are not at their defaults."""
        random = torch.Generator().manual_seed(0)
        query = torch.randn(self.m, self.d, generator=random)
        doc = torch.randn(self.docs, self.d, generator=random)
        options: dict[str, Any] = {}
        targets = torch.arange(self.m)
        if self.docs < self.m:
            targets = options["targets"] = torch.randint(self.docs, (self.m,), generator=random)
        if self.trained:
            query = doc[targets] + 2 * query
        if not self.normalize:
            query, doc, options["normalize"] = F.normalize(query), F.normalize(doc), False
        if self.masks:
            share = F.normalize(1 / torch.arange(1.0, 100_001), p=1, dim=0)
            ids = torch.multinomial(share, self.docs, replacement=True, generator=random)
            options["doc_ids"] = ids
            if not self.sigmoid:
                options["log_q"] = share[ids].log()
        if self.sigmoid:
            options["bias"] = torch.tensor(-10.0)
        if self.symmetric:
            options["symmetric"] = True
        if self.reduction != "mean":
            options["reduction"] = self.reduction
        options = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in options.items()}
        query, doc = (x.to(device, self.dtype).requires_grad_() for x in (query, doc))
        return query, doc, options

"""Runs someone else's tower without leaving a trace on their training."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fpsloss.grad_cache import Tower, module_of
from fpsloss.replay import RandomState

TOLERANCE = 1e-3  # of a cosine that counts as 0


def _devices() -> list[torch.device]:
    in_use = torch.cuda.is_initialized()
    return [torch.device("cuda", torch.cuda.current_device())] if in_use else []


class Probe:
    """A tower on fixed inputs, as a function of its parameters alone."""

    def __init__(self, tower: Tower, inputs: Any) -> None:
        self.tower, self.inputs, self._random = tower, inputs, RandomState(_devices())
        owner = module_of(tower)
        self._modules = [] if owner is None else list(owner.modules())

    @contextlib.contextmanager
    def repeatable(self) -> Iterator[None]:
        """Eval mode, no autocast, and the same random numbers each time."""
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState(_devices()).restore)
            self._random.restore()
            for module in self._modules:
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            for kind in "cpu", "cuda", "mps", "xpu":
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def __call__(self) -> Tensor:
        with self.repeatable():
            out = self.tower(self.inputs)
        if not isinstance(out, Tensor) or not out.is_floating_point():
            got = out.dtype if isinstance(out, Tensor) else type(out).__name__
            raise TypeError(f"a tower must return a floating-point tensor; got {got}")
        if out.ndim < 2 or not out.numel():
            raise ValueError(f"a tower must return embeddings, [B, D]; got {list(out.shape)}")
        return out

    def rows(self) -> Tensor:
        """[B, D], copied, as a tower may return a view of its parameters."""
        with torch.no_grad():
            return self().flatten(0, -2).clone()


def lengths(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """0 where either row is zero."""
    product = lengths(a) * lengths(b)
    return (a * b).sum(1) / product.masked_fill(product == 0, 1)


def repeats(*views: Tensor) -> Tensor:
    """[B] for each row, the one row that stands for all those equal to it in every [B, D] view.

    Inputs can be anything, so a repeated input is known by its outputs. A matrix product may round
    them differently in different rows.
    """
    rows = torch.cat(views, 1).to(torch.promote_types(views[0].dtype, torch.float32))
    places = torch.arange(len(rows), device=rows.device)
    mix = torch.arange(1, rows.shape[1] + 1, device=rows.device, dtype=rows.dtype).square().sin()
    order = (rows * mix).sum(1).argsort(stable=True)  # not a product that autocast would round
    rows = rows.index_select(0, order)
    same = lengths(rows.diff(dim=0)) <= 16 * torch.finfo(rows.dtype).eps * lengths(rows[1:])
    starts = places.masked_fill(torch.cat([same.new_zeros(1), same]), 0).cummax(0).values
    return torch.empty_like(order).scatter_(0, order, order[starts])

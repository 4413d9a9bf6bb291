"""The scale of the logits: as an argument, and as a module's parameter."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor

from fpsloss.losses import checks


def _not_both(scale: object, temperature: object) -> None:
    if scale is not None and temperature is not None:
        raise ValueError(
            f"give scale or temperature, not both; got scale={scale} and temperature={temperature}"
        )


def default(normalize: bool) -> float:
    return 20.0 if normalize else 1.0


def resolve(
    scale: float | Tensor | None,
    temperature: float | Tensor | None,
    fallback: float,
    query: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The scale as a tensor of no dimensions. A number stays on the CPU."""
    if temperature is None:
        scale = fallback if scale is None else scale
        return checks.scalar("scale", scale, query, dtype)
    _not_both(scale, temperature)
    if isinstance(temperature, Tensor):
        temperature = checks.scalar("temperature", temperature, query, dtype)
        # A NaN passes, and makes the loss NaN like any other.
        checks.values("temperature", temperature, ~(temperature <= 0), "positive")
        return temperature.reciprocal()
    checks.positive("temperature", temperature)
    if torch.compiler.is_compiling():  # torch 2.11 recompiles for each value of a divided float
        return checks.scalar("temperature", temperature, query, dtype).reciprocal()
    return checks.scalar("temperature", 1 / temperature, query, dtype)


class _Capped(torch.autograd.Function):
    """min(x, cap). Past the cap, a gradient that leads back down still passes.

    A plain clamp has no gradient there, so a scale that once overshot would stay at its cap.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(x > cap)
        return x.clamp(max=cap)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (past,) = ctx.saved_tensors
        return torch.where(past, upstream.clamp(min=0), upstream), None


class ScaledLoss(torch.nn.Module):
    """A loss that holds its scale, fixed or as the parameter `log_scale`."""

    def __init__(
        self,
        scale: float | None,
        temperature: float | None,
        learnable_scale: bool,
        max_scale: float | None,
        normalize: bool,
        reduction: str,
    ) -> None:
        super().__init__()
        _not_both(scale, temperature)
        checks.flag("normalize", normalize)
        checks.reduction(reduction)
        checks.flag("learnable_scale", learnable_scale)
        if temperature is not None:
            checks.positive("temperature", temperature)
            scale = 1 / temperature
        scale = default(normalize) if scale is None else scale
        checks.finite("scale", scale)
        if max_scale is not None:
            checks.positive("max_scale", max_scale)
        self.initial_scale = float(scale)
        self.max_scale = max_scale
        self.normalize, self.reduction = normalize, reduction
        self.log_scale: torch.nn.Parameter | None = None
        if learnable_scale:
            checks.positive("a learnable scale", self.initial_scale)
            if max_scale is not None and self.initial_scale > max_scale:
                raise ValueError(
                    f"a learnable scale must start at or below max_scale, {max_scale}; "
                    f"got {self.initial_scale}"
                )
            self.log_scale = torch.nn.Parameter(torch.tensor(math.log(self.initial_scale)))

    @property
    def scale(self) -> float | Tensor:
        """The scale that the next call will use."""
        if self.log_scale is None:
            return self.initial_scale
        log_scale = self.log_scale.to(torch.promote_types(self.log_scale.dtype, torch.float32))
        if self.max_scale is None:
            return log_scale.exp()
        return torch.exp(_Capped.apply(log_scale, math.log(self.max_scale)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the process group, which cannot be copied."""
        if (group := getattr(self, "group", None)) is not None:
            memo[id(group)] = group
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def extra_repr(self) -> str:
        return (
            f"scale={self.initial_scale:g}, learnable_scale={self.log_scale is not None}, "
            f"normalize={self.normalize}, reduction={self.reduction!r}"
        )

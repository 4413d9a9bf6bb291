"""The contract's two entries under autograd: what a loss calls."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fpsloss import backends
from fpsloss.backends.contract import Mode, Problem, Reduction, Scores
from fpsloss.library import NEEDS, TENSOR_FIELDS, flatten, needs_bits

_DIFFERENTIABLE_FIELDS = Problem._fields.index("targets")
_PLAIN = Tensor, torch.nn.Parameter
_PLACES = [[k for k, need in enumerate(needs) if need] for needs in NEEDS]


def _spread(needed: Sequence[Tensor], bits: int) -> list[Tensor | None]:
    """An op's list of gradients, with None for each that was not needed."""
    spread: list[Tensor | None] = [None] * len(NEEDS[bits])
    for k, place in enumerate(_PLACES[bits]):
        spread[place] = needed[k]
    return spread


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it raises.

    torch's `once_differentiable` would leave it a constant, and a gradient penalty silently zero.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise RuntimeError(
            "fpsloss has no second derivative: received a backward pass through a gradient "
            "that was taken with create_graph=True"
        )


def first_order(gradients: Sequence[Any], *sources: Tensor | None) -> list[Any]:
    """Ends a hand-written backward, so that differentiating it raises."""
    if not torch.is_grad_enabled():
        return list(gradients)
    return [g if g is None else _FirstOrderOnly.apply(g, *sources) for g in gradients]


def _scaled(gradients: Sequence[Tensor], factor: Tensor, dtypes: list[torch.dtype]) -> list[Tensor]:
    """Scales first and rounds second, or an fp16 gradient underflows before its loss scale acts."""
    factor = factor.detach()
    pairs = zip(gradients, dtypes, strict=True)
    return [torch.mul(g, factor, out=torch.empty_like(g, dtype=dtype)) for g, dtype in pairs]


def _may_hand_over(factor: Tensor) -> bool:
    """Whether the factor is known to be 1, and no later backward will read the saved gradients."""
    if torch.compiler.is_compiling() or type(factor) is not Tensor or not factor.is_cpu:
        return False
    return not torch._C._autograd._get_current_graph_task_keep_graph() and factor.item() == 1


# Both functions take the op's other arguments as one tuple, then the inputs in the order of Needs.
# Autograd rounds each gradient that they return to its input's dtype.


class _General(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        args = (*inputs[:_DIFFERENTIABLE_FIELDS], *rest)
        outputs = torch.ops.fpsloss.scores.default(*args)
        carry = outputs[3] if len(outputs) > 3 else None
        ctx.options = args[TENSOR_FIELDS:]
        ctx.save_for_backward(*args[:TENSOR_FIELDS], *outputs[:3], carry)
        return tuple(outputs[:3])

    @staticmethod
    def backward(ctx: Any, g_pos: Tensor, g_neg: Tensor, g_col: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        inputs, upstream = saved[:TENSOR_FIELDS], (g_pos, g_neg, g_col)
        with torch.no_grad():
            needed = torch.ops.fpsloss.gradients.default(
                *inputs, *ctx.options, *upstream, *saved[TENSOR_FIELDS:]
            )
        needed = first_order(needed, *inputs, *upstream)
        return None, *_spread(needed, ctx.options[-1])


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *inputs: Any) -> Tensor:
        outputs: list[Tensor] = torch.ops.fpsloss.reduced.default(*inputs[:-1], *rest, inputs[-1])
        ctx.needs = needs = rest[-3]
        ctx.save_for_backward(*outputs[1:], *[inputs[k] for k in _PLACES[needs]])
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        needed, inputs = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if not _may_hand_over(upstream):
            needed = _scaled(needed, upstream, [x.dtype for x in inputs])
        needed = first_order(needed, *inputs, upstream)
        return None, *_spread(needed, ctx.needs)


class _DirectReduced(_Reduced):
    """Straight to the backend. At a small batch, the op's dispatch is a tenth of the step."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *inputs: Any) -> Tensor:
        problem, reduction, name, ctx.needs = rest
        needs = NEEDS[ctx.needs]
        loss, gradients = backends.select(name, problem).reduced(problem, reduction, needs)
        ctx.save_for_backward(
            *itertools.compress(gradients, needs), *itertools.compress(inputs, needs)
        )
        return loss


def are_plain(*tensors: Any) -> bool:
    """Whether nothing traces the call, and a kernel can read each tensor, or None, as it is."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or x.is_neg() or not x.is_contiguous()):
            return False
    return not tensors[0].is_meta


def _apply(function: Any, problem: Problem, backend: str, outside: Tensor | None, *own: Any) -> Any:
    query, doc, scale, bias = problem[:_DIFFERENTIABLE_FIELDS]
    if doc is query:  # Dynamo refuses one tensor passed twice
        doc = problem.doc.view_as(problem.doc)
    args = flatten(problem, backend, needs_bits(problem, outside))
    rest = *args[_DIFFERENTIABLE_FIELDS:], *own
    return function.apply(rest, query, doc, scale, bias, outside)


def _check_mode(problem: Problem, outside: Tensor | None) -> None:
    if problem.mode is not Mode.SOFTMAX and (problem.columns or outside is not None):
        raise ValueError(f"{problem.mode} has neither columns nor outside negatives")


def scores(problem: Problem, backend: str) -> Scores:
    """The general entry: differentiable scores, for any loss built from them."""
    _check_mode(problem, None)
    if problem.mode == Mode.COUNT:
        with torch.no_grad():
            return Scores(*_apply(_General, problem, backend, None))
    return Scores(*_apply(_General, problem, backend, None))


def reduced(problem: Problem, reduction: Reduction, backend: str) -> Tensor:
    """The reduced entry, which saves a pass. Its weights have no gradient."""
    if problem.mode == Mode.COUNT:
        raise ValueError("Mode.COUNT has no reduced entry")
    weights, outside, mean = reduction
    _check_mode(problem, outside)
    loss: Tensor
    if are_plain(*problem[:TENSOR_FIELDS], weights, outside):
        rest = problem, reduction, backend, needs_bits(problem, outside)
        loss = _DirectReduced.apply(rest, *problem[:_DIFFERENTIABLE_FIELDS], outside)
    else:
        loss = _apply(_Reduced, problem, backend, outside, mean, weights)
    return loss

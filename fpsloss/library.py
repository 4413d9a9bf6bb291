"""The contract's two entries as torch.library ops, which a compiler can trace.

An op takes a `Problem` field by field, then the backend's name and `Needs` as bits, then its own
tensors. It returns a list of just the tensors that were needed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpsloss import backends
from fpsloss.backends.contract import Gradients, Mode, Needs, Problem, Reduction, Scores

_PROBLEM = (
    "Tensor query, Tensor doc, Tensor scale, Tensor? bias, Tensor? targets, "
    "Tensor? row_doc_ids, Tensor? col_doc_ids, Tensor? row_query_ids, Tensor? col_query_ids, "
    "Tensor? ceiling, bool normalize, SymInt columns, ScalarType? autocast, int mode, "
    "bool may_keep_logits, str backend, int needs"
)
_FIELDS = len(Problem._fields)
TENSOR_FIELDS = Problem._fields.index("normalize")
_MODE = Problem._fields.index("mode")
_MODES = list(Mode)
NEEDS = [Needs(*(bool(bits >> k & 1) for k in range(5))) for bits in range(32)]


def needs_bits(problem: Problem, outside: Tensor | None = None) -> int:
    """The gradients that autograd will ask for, as an index of NEEDS."""
    bits = 0
    if torch.is_grad_enabled():
        inputs = problem.query, problem.doc, problem.scale, problem.bias, outside
        for k, tensor in enumerate(inputs):
            if tensor is not None and tensor.requires_grad:
                bits |= 1 << k
    return bits


def _dense(vectors: Sequence[Any]) -> list[Any]:
    return [x if x is None else x.contiguous() for x in vectors]


def flatten(problem: Problem, backend: str, needs: int) -> tuple[Any, ...]:
    """The arguments that every op starts with, which `_parse` reads back."""
    return *problem[:_MODE], problem.mode.value, *problem[_MODE + 1 :], backend, needs


def _parse(args: Sequence[Any]) -> tuple[Problem, str, Needs, Sequence[Any]]:
    tensors, options = (*args[:3], *_dense(args[3:TENSOR_FIELDS])), args[TENSOR_FIELDS:_MODE]
    problem = Problem._make((*tensors, *options, _MODES[args[_MODE]], *args[_MODE + 1 : _FIELDS]))
    if needs_bits(problem):  # the autograd functions of ops.py call with gradients switched off
        raise RuntimeError(
            "fpsloss's ops have no gradient when called bare, as a torch.export graph calls them; "
            "evaluate under torch.no_grad(), and train eagerly or with torch.compile"
        )
    return problem, args[_FIELDS], NEEDS[args[_FIELDS + 1]], args[_FIELDS + 2 :]


def _needed(gradients: Gradients, needs: Needs) -> list[Any]:
    return list(itertools.compress(gradients, needs))


def _new_carry(problem: Problem, name: str, needs: Needs) -> list[Tensor]:
    shape = backends.select(name, problem).carry_shape(problem, needs)
    return [] if shape is None else [problem.empty(*shape)]


def _scores(*args: Any) -> list[Tensor]:
    problem, name, needs, _ = _parse(args)
    carry = _new_carry(problem, name, needs)
    backend = backends.select(name, problem)
    return [*backend.scores(problem, carry[0] if carry else None), *carry]


def _fake_scores(*args: Any) -> list[Tensor]:
    problem, name, needs, _ = _parse(args)
    return [*Scores.empty(problem), *_new_carry(problem, name, needs)]


def _gradients(*args: Any) -> list[Tensor]:
    problem, name, needs, own = _parse(args)
    backend = backends.select(name, problem)
    own = _dense(own)
    upstream, scores, carry = Scores(*own[:3]), Scores(*own[3:6]), own[6]
    return _needed(backend.gradients(problem, scores, carry, upstream, needs), needs)


def _fake_gradients(*args: Any) -> list[Tensor]:
    problem, _, needs, _ = _parse(args)
    return _needed(Gradients.empty(problem, needs), needs)


def _reduced(*args: Any) -> list[Tensor]:
    problem, name, needs, own = _parse(args)
    backend = backends.select(name, problem)
    loss, gradients = backend.reduced(problem, Reduction._make((*_dense(own[1:]), own[0])), needs)
    return [loss, *_needed(gradients, needs)]


def _fake_reduced(*args: Any) -> list[Tensor]:
    problem, name, needs, _ = _parse(args)
    narrow = backends.select(name, problem).narrows
    return [problem.empty(), *_needed(Gradients.empty(problem, needs, narrow), needs)]


_library = torch.library.Library("fpsloss", "DEF")


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fpsloss::{name}", fake, lib=_library)


_register(f"scores({_PROBLEM}) -> Tensor[]", _scores, _fake_scores)
_register(
    f"gradients({_PROBLEM}, Tensor g_pos, Tensor g_neg, Tensor g_col, "
    "Tensor pos, Tensor neg, Tensor col_neg, Tensor? carry) -> Tensor[]",
    _gradients,
    _fake_gradients,
)
_register(
    f"reduced({_PROBLEM}, bool mean, Tensor? weights, Tensor? outside) -> Tensor[]",
    _reduced,
    _fake_reduced,
)

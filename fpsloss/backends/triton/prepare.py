"""The prologue: both towers' rows, normalized and rounded to the format, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpsloss.backends.contract import Problem
from fpsloss.backends.triton.config import ROW_ALIGN, row_tile
from fpsloss.backends.triton.device import NORM_EPS, UNIT_GAIN, operand_at, split
from fpsloss.backends.triton.formats import Format


class Inputs(NamedTuple):
    """What the kernels read of a problem. An absent option is None, and compiles away."""

    query: Tensor  # [rows up to a multiple of ROW_ALIGN, planes, width], padded with zeros
    doc: Tensor
    scale: Tensor
    bias: Tensor | None
    targets: Tensor | None
    row_ids: Tensor | None
    col_ids: Tensor | None
    more_row_ids: Tensor | None
    more_col_ids: Tensor | None


class Prepared(NamedTuple):
    problem: Problem
    format: Format
    inputs: Inputs
    sizes: tuple[int, int, int, int]  # M, N, and the columns that have each kind of id
    norms: tuple[Tensor, Tensor] | tuple[None, None]
    gain: float  # the operands are the rows times this


@triton.jit
def load_rows(
    x: tl.tensor, strides: tl.tuple, rows: tl.tensor, k: tl.tensor, count: tl.int32, D: tl.constexpr
) -> tl.tensor:
    at = x + rows.to(tl.int64)[:, None] * strides[0] + k.to(tl.int64)[None, :] * strides[1]
    return tl.load(at, (rows < count)[:, None] & (k < D)[None, :], 0.0)


@triton.jit
def divisor(norm: tl.tensor) -> tl.tensor:
    eps = tl.full(norm.shape, NORM_EPS, norm.dtype)
    return tl.where(norm == 0, 1.0, tl.where(norm < eps, eps, norm))


@triton.jit
def _prepare_rows(
    x: tl.tensor,
    strides: tl.tuple,
    operand: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    count: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    GAIN: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = operand.dtype.element_ty
    ACC: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    k = tl.arange(0, CHUNK)
    if norms is not None:
        squares = tl.zeros([rows.shape[0], CHUNK], ACC)
        for first in range(0, WIDTH, CHUNK):
            chunk = load_rows(x, strides, rows, first + k, count, D).to(ACC)
            squares += chunk * chunk
        # The plain fp32 root and quotient are approximate, and a scale of 100 would show it.
        total = tl.sum(squares, 1)
        norm = tl.sqrt(total) if ACC == tl.float64 else tl.sqrt_rn(total)
        tl.store(norms + rows, norm, rows < count)
        length = divisor(norm)[:, None] * (1.0 / GAIN)
    for first in range(0, WIDTH, CHUNK):
        chunk = load_rows(x, strides, rows, first + k, count, D).to(ACC)
        if norms is not None:
            if ACC == tl.float64:
                chunk = chunk / length
            else:
                chunk = tl.div_rn(chunk, tl.broadcast_to(length, chunk.shape))
        planes = split(chunk, DTYPE, PLANES)
        at = operand_at(operand, rows, first + k, WIDTH, PLANES)
        for plane in tl.static_range(PLANES):
            tl.store(at + plane * WIDTH, planes[plane])


@triton.jit(do_not_specialize=["m", "n", "query_blocks"])
def _prepare(
    query: tl.tuple,
    doc: tl.tuple,
    m: tl.int32,
    n: tl.int32,
    query_blocks: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    GAIN: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if block < query_blocks:
        rows = block * ROWS + tl.arange(0, ROWS)
        _prepare_rows(*query, rows, m, D, WIDTH, PLANES, GAIN, CHUNK)
    else:
        rows = (block - query_blocks) * ROWS + tl.arange(0, ROWS)
        _prepare_rows(*doc, rows, n, D, WIDTH, PLANES, GAIN, CHUNK)


def padded(rows: int) -> int:
    return -(-rows // ROW_ALIGN) * ROW_ALIGN


def prepare(p: Problem, fmt: Format) -> Prepared:
    (m, d), n = p.query.shape, p.doc.shape[0]
    query = p.query.new_empty((padded(m), fmt.planes, fmt.width), dtype=fmt.dtype)
    doc = query.new_empty((padded(n), fmt.planes, fmt.width))
    norms = (p.empty(m), p.empty(n)) if p.normalize else (None, None)
    gain = UNIT_GAIN.value if p.normalize and fmt.dtype == torch.float16 else 1.0
    rows, chunk = row_tile(fmt)
    _prepare[((padded(m) + padded(n)) // rows,)](
        (p.query, p.query.stride(), query, norms[0]),
        (p.doc, p.doc.stride(), doc, norms[1]),
        *(m, n, padded(m) // rows),
        *(d, fmt.width, fmt.planes, gain, rows, chunk),
    )
    first, second, *_ = *p.id_pairs, (None, None), (None, None)
    id_counts = [0 if cols is None else cols.shape[0] for _, cols in (first, second)]
    inputs = Inputs(query, doc, p.scale, p.bias, p.targets, *first, *second)
    return Prepared(p, fmt, inputs, (m, n, id_counts[0], id_counts[1]), norms, gain)

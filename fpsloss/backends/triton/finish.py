"""The epilogue: from pulls to both towers' gradients, through the normalization, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fpsloss.backends.contract import Gradients, Needs
from fpsloss.backends.triton.config import launch, row_tile
from fpsloss.backends.triton.device import (
    NORM_EPS,
    load_joined,
    load_targets,
    operand_at,
    panel_gain,
)
from fpsloss.backends.triton.prepare import Prepared, inverse_norm, load_rows
from fpsloss.backends.triton.settle import merge_pulls, merge_sums


class Pull(NamedTuple):
    """Where one side finds sum_j G_ij * other_j, with G the gradient at the logits."""

    sums: Tensor | None = None  # a sweep's Partials,
    pulls: Tensor | None = None
    rows: Tensor | None = None  # or [rows, D], which may be the gradient's own memory,
    coefficient: Tensor | None = None  # times this
    g_pos: Tensor | None = None  # [M], if the positives are not in it yet


class _Side(NamedTuple):
    x: Tensor
    row_stride: int  # Triton 3.6 cannot pass on a tuple within a tuple
    col_stride: int
    norms: Tensor | None
    gradient: Tensor | None  # the outputs
    d_scale: Tensor | None  # by row
    d_bias: Tensor | None


@triton.jit
def _load_pull(
    pull: tl.tuple,
    partners: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    count: tl.int32,
    splits: tl.int32,
    factor: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    GAIN: tl.constexpr,
) -> tl.tensor:
    if pull.rows is None:
        g = merge_pulls(pull.sums, pull.pulls, rows, rows < count, splits, 0.0, WIDTH)
    else:
        g = load_rows(pull.rows, (D, 1), rows, k, count, D) * factor
    if pull.coefficient is not None:
        g *= tl.load(pull.coefficient + rows, rows < count, 0.0)[:, None]
    if pull.g_pos is not None:
        operand, partner, g_pos = partners
        at = operand_at(operand, tl.maximum(partner, 0), k, WIDTH, PLANES)
        other = load_joined(at, WIDTH, PLANES, g.dtype)
        g += tl.where(partner[:, None] >= 0, g_pos[:, None] * other, 0.0)
    return g * (1.0 / GAIN)


@triton.jit
def _finish_rows(
    side: tl.tuple,
    pull: tl.tuple,
    other_operand: tl.tensor,
    partner: tl.tensor,
    rows: tl.tensor,
    count: tl.int32,
    splits: tl.int32,
    scale: tl.tensor,
    factor: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    GAIN: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    live = rows < count
    g_pos = tl.zeros(rows.shape, scale.dtype)
    if pull.g_pos is not None:
        g_pos = tl.load(pull.g_pos + rows, partner >= 0, 0.0)
    if side.d_bias is not None:
        if pull.sums is None:  # the panel driver left the column sums here
            d_bias = tl.load(side.d_bias + rows, live, 0.0) * factor
            tl.debug_barrier()
        else:
            shift, total = merge_sums(pull.sums, rows, live, splits)
            d_bias = total * tl.exp(shift)
        tl.store(side.d_bias + rows, d_bias + g_pos, live)

    if side.gradient is not None or side.d_scale is not None:
        partners, strides = (other_operand, partner, g_pos), (side.row_stride, side.col_stride)
        inverse = tl.full(rows.shape, 1.0, scale.dtype)
        if side.norms is not None:
            norm = tl.load(side.norms + rows, live, 1.0)
            inverse = inverse_norm(norm)

        # The gradient's part along the unit row is also that row's part of the scale's gradient.
        g = tl.zeros([rows.shape[0], CHUNK], scale.dtype)
        unit, products = g, g
        for first in range(0, WIDTH, CHUNK):
            k = first + tl.arange(0, CHUNK)
            g = _load_pull(pull, partners, rows, k, count, splits, factor, D, WIDTH, PLANES, GAIN)
            unit = load_rows(side.x, strides, rows, k, count, D).to(g.dtype) * inverse[:, None]
            products += g * unit
        along = tl.sum(products, 1)
        if side.d_scale is not None:
            tl.store(side.d_scale + rows, along, live)

        if side.gradient is not None:
            for first in range(0, WIDTH, CHUNK):
                k = first + tl.arange(0, CHUNK)
                if CHUNK < WIDTH:
                    g = _load_pull(
                        pull, partners, rows, k, count, splits, factor, D, WIDTH, PLANES, GAIN
                    )
                    unit = load_rows(side.x, strides, rows, k, count, D).to(g.dtype)
                    unit *= inverse[:, None]
                out = g
                if side.norms is not None:
                    held = norm >= tl.full(norm.shape, NORM_EPS, norm.dtype)  # at length 1
                    out -= unit * tl.where(held, along, 0.0)[:, None]
                tl.debug_barrier()  # the gradient may replace the pull that was just read
                at = side.gradient + rows.to(tl.int64)[:, None] * D + k[None, :]
                tl.store(at, out * (scale * inverse)[:, None], live[:, None] & (k < D)[None, :])


@triton.jit(do_not_specialize=["m", "n", "query_blocks", "query_splits", "doc_splits"])
def _finish(
    inputs: tl.tuple,
    query: tl.tuple,
    query_pull: tl.tuple,
    doc: tl.tuple,
    doc_pull: tl.tuple,
    bound: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    query_blocks: tl.int32,
    query_splits: tl.int32,
    doc_splits: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    GAIN: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    scale = tl.load(inputs.scale)
    factor = tl.full([], 1.0, scale.dtype)
    if bound is not None:
        factor /= panel_gain(bound)
    block = tl.program_id(0)
    if block < query_blocks:
        rows = block * ROWS + tl.arange(0, ROWS)
        partner = load_targets(inputs.targets, rows, m, n)
        _finish_rows(
            query,
            query_pull,
            inputs.doc,
            partner,
            rows,
            m,
            query_splits,
            scale,
            factor,
            D,
            WIDTH,
            PLANES,
            GAIN,
            CHUNK,
        )
    else:
        rows = (block - query_blocks) * ROWS + tl.arange(0, ROWS)
        partner = load_targets(None, rows, n, m)  # with targets, the sweep has added the positives
        _finish_rows(
            doc,
            doc_pull,
            inputs.query,
            partner,
            rows,
            n,
            doc_splits,
            scale,
            factor,
            D,
            WIDTH,
            PLANES,
            GAIN,
            CHUNK,
        )


def finish(
    prepared: Prepared,
    query: Pull,
    doc: Pull,
    out: Gradients,
    needs: Needs,
    bound: Tensor | None = None,
) -> Gradients:
    """Fills `out`'s query, doc and bias, and adds the scale."""
    p, fmt, inputs, (m, n, *_), norms, gain = prepared
    d_scale = p.empty(m if needs.query_side else n) if needs.scale else None
    by_query, by_doc = (d_scale, None) if needs.query_side else (None, d_scale)
    rows, chunk = row_tile(fmt)
    query_blocks = -(-m // rows) if needs.query_side else 0
    doc_blocks = -(-n // rows) if needs.doc or needs.bias else 0
    splits = [0 if pull.sums is None else pull.sums.shape[1] for pull in (query, doc)]
    launch(
        _finish,
        (query_blocks + doc_blocks,),
        inputs,
        *(
            _Side(
                p.query, p.query.stride(0), p.query.stride(1), norms[0], out.query, by_query, None
            ),
            query,
        ),
        *(_Side(p.doc, p.doc.stride(0), p.doc.stride(1), norms[1], out.doc, by_doc, out.bias), doc),
        *(bound, m, n, query_blocks, *splits),
        *(p.query.shape[1], fmt.width, fmt.planes, gain, rows, chunk),
    )
    return out._replace(scale=None if d_scale is None else d_scale.sum())

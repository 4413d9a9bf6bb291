"""How a problem's rows and probability tiles are held on the tensor cores."""

from typing import NamedTuple

import torch

from fpsloss.backends.contract import Problem

_HALVES = (torch.float16, torch.bfloat16)
_STREAM_WIDTH = {1: 256, 2: 128, 3: 128}  # by planes: the widest accumulator that fits registers
_STREAM_WIDTH_FP64 = 32


class Format(NamedTuple):
    dtype: torch.dtype
    planes: int  # an fp32 number is the sum of this many halves, each the rest of those before
    width: int  # D, padded with zeros
    stream: bool  # the strategy: stream, or panel
    tf32: bool = False  # whether fp32 operands, which only the panel has, may be rounded to TF32


def choose_format(problem: Problem) -> Format:
    dtype, planes = _operand(problem)
    d = problem.query.shape[1]
    if d <= (_STREAM_WIDTH_FP64 if dtype == torch.float64 else _STREAM_WIDTH[planes]):
        return Format(dtype, planes, max(32, 1 << (d - 1).bit_length()), stream=True)
    # Vendor GEMMs take no planes, and follow torch's fp32 precision by themselves.
    dtype = dtype if planes == 1 else torch.float32
    return Format(dtype, 1, -(-d // 64) * 64, stream=False, tf32=_allows_tf32())


def _allows_tf32() -> bool:
    # This mirrors torch.get_float32_matmul_precision(), which raises once the newer switch is used.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _operand(problem: Problem) -> tuple[torch.dtype, int]:
    dtype = torch.promote_types(problem.query.dtype, problem.doc.dtype)
    if dtype == torch.float64:
        return dtype, 1
    if dtype == torch.float32 and problem.autocast in _HALVES:
        dtype = problem.autocast
    if problem.normalize:
        # Unit rows fit fp16, which has TF32's 11 bits; two planes of it have fp32's.
        return torch.float16, 1 if dtype in _HALVES or _allows_tf32() else 2
    if dtype in _HALVES:
        return dtype, 1
    return torch.bfloat16, 2 if _allows_tf32() else 3
